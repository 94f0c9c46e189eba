"""Small programs that between them have everything that a file must keep."""

import numpy as np
from harness import graph_of, random, weight

import tensorkiln as kiln
from tensorkiln import dtypes, ops
from tensorkiln.formats import files
from tensorkiln.formats.document import Document

FORMATS = ("msgpack", "json")


def program_of(function, /, **inputs):
    return kiln.Program(graph_of(function, **inputs))


def dense(columns=20):
    return program_of(lambda x: ops.matmul(x, weight(12, columns)) + 1, x=("n", 12))


DENSE_INPUTS = {"x": random(3, 12)}


def everything():
    """Its arithmetic is exact, so every machine and release gives the same results."""

    def outputs(x, count, words):
        matrix = ops.constant((np.arange(160, dtype=np.float32).reshape(8, 20) % 7) - 3)
        y = ops.matmul(x, matrix)
        (trips,) = ops.measure(count, low=0, origin="the count")
        total, stack = ops.loop(lambda _, state: [state[0] + 1, state[0]], [y], limit=trips)
        (either,) = ops.branch(ops.less(count, 2), lambda: [-x], lambda: [ops.concat([x, x], 0)])
        halves = ops.constant(np.array([0.5, -2, 3], dtypes.named("bfloat16")))
        return {
            "total": total,
            "stack": stack,
            "either": either,
            "words": ops.concat([words, ops.constant(["glaze", "窯"], dtypes.string)], 0),
            "halves": ops.cast(halves, dtypes.float32) + ops.cast(count, dtypes.float32),
        }

    return program_of(outputs, x=("n", 8), count=(dtypes.int64,), words=(dtypes.string, "m"))


EVERYTHING_INPUTS = {
    "x": np.arange(16, dtype=np.float32).reshape(2, 8),
    "count": np.array(3),
    "words": np.array(["clay"], object),
}


def assert_gives_everything(executable):
    x = EVERYTHING_INPUTS["x"]
    y = x @ (np.arange(160).reshape(8, 20) % 7 - 3)
    assert {name: value.tolist() for name, value in executable.run(EVERYTHING_INPUTS).items()} == {
        "total": (y + 3).tolist(),
        "stack": [(y + trip).tolist() for trip in range(3)],
        "either": [*x.tolist(), *x.tolist()],
        "words": ["clay", "glaze", "窯"],
        "halves": [3.5, 1, 6],
    }


def odd_floats():
    """NaNs with payloads, quiet and signalling, a negative zero and a subnormal."""
    bits = [[0x7FC0_1234, 0xFFA0_0001], [0x8000_0000, 1]]
    return np.array(bits, np.uint32).view(np.float32)


def edited(data, edit, format="msgpack"):
    """A saved buffer with its content changed, and checksums that suit the change."""
    kind, content, blobs = files.read_buffer(data, "the sample")
    edit(content)
    return b"".join(files.encode(Document(kind, content, blobs), format))
