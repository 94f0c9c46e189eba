"""A custom ONNX operator. Each group counts in shared memory, and then adds its counts in."""

import sys

import numpy as np

import tensorkiln as kiln
from tensorkiln import lang

BINS = 256


@lang.kernel
def count(values, totals):
    counts, mine = lang.shared(BINS, "int32"), lang.local_id(0)
    counts[mine] = 0
    lang.barrier()
    for i in range(lang.global_id(0), len(values), lang.global_size(0)):
        lang.atomic_add(counts, values[i], 1)
    lang.barrier()
    lang.atomic_add(totals, mine, counts[mine])


@lang.operator("com.example.Histogram")
def histogram(values):
    totals = lang.zeros(BINS, "int64")
    count[values.size // 8192 + 1, BINS](values, totals)
    return totals


def main(target="cpu"):
    b = kiln.Builder()
    text = b.input("text", "uint8", ("length",))
    commonest = b.op.ArgMax(b.domain("com.example").Histogram(text), keepdims=0)
    executable = kiln.compile(b.finish({"commonest": commonest}), target=target)

    (byte,) = executable.run({"text": b"abracadabra" * 2000})
    print(f"The commonest letter is {chr(np.asarray(byte))}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
