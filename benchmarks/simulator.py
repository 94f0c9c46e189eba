"""Time GPU code on the host: models on the simulator, and kernels at full speed on the CPU."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import tensorkiln as kiln
from benchmarks import zoo
from benchmarks.speed import workloads_of
from tensorkiln import lang

TILE, GROUP = 16, 256


@lang.kernel
def add(x: Any, y: Any, out: Any) -> None:
    i = lang.global_id(0)
    if i < len(out):
        out[i] = x[i] + y[i]


@lang.kernel
def total(x: Any, out: Any) -> None:
    sums, t = lang.shared((GROUP,), "float32"), lang.local_id(0)
    sums[t] = x[lang.global_id(0)]
    half = GROUP // 2
    while half:
        lang.barrier()
        if t < half:
            sums[t] += sums[t + half]
        half //= 2
    if t == 0:
        lang.atomic_add(out, 0, sums[0])


@lang.kernel
def matmul(a: Any, b: Any, out: Any) -> None:
    left, right = lang.shared((TILE, TILE), "float32"), lang.shared((TILE, TILE), "float32")
    x, y, column, row = lang.local_id(0), lang.local_id(1), lang.global_id(0), lang.global_id(1)
    result = np.float32(0)
    for start in range(0, a.shape[1], TILE):
        left[y, x], right[y, x] = a[row, start + x], b[start + y, column]
        lang.barrier()
        for k in range(TILE):
            result += left[y, k] * right[k, x]
        lang.barrier()
    out[row, column] = result


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def print_kernels(side: int, rounds: int) -> None:
    square = np.random.default_rng(0).random((side, side), np.float32)
    x, product = square.ravel(), np.empty_like(square)
    line, tiles = (x.size // GROUP, GROUP), ((side // TILE,) * 2, (TILE, TILE))
    cases = {
        "add": (partial(add[line], x, x, product.ravel()), lambda: np.add(x, x, product.ravel())),
        "sum": (partial(total[line], x, np.zeros(1, np.float32)), x.sum),
        "matmul": (partial(matmul[tiles], square, square, product), lambda: square @ square),
    }
    print(f"{'milliseconds':28}{'cpu':>10}{'sim':>10}{'NumPy':>10}")
    for name, (launch, peer) in cases.items():
        runs = partial(launch, target="cpu"), partial(launch, target="sim"), peer
        best = (min(seconds(run) for _ in range(rounds + 1)) for run in runs)
        print(f"{name:28}" + "".join(f"{1e3 * x:10.3f}" for x in best))


def print_models(models: list[str]) -> None:
    print(f"\n{'seconds on sim':28}{'compile':>10}{'run':>10}")
    for model in models:
        start = time.perf_counter()
        executable = kiln.compile(zoo.path_of(model), target="sim")
        compiling, (label, feeds) = time.perf_counter() - start, next(workloads_of(model))
        running = seconds(partial(executable.run, feeds))
        print(f"{f'{model}, {label}':28}{compiling:10.1f}{running:10.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", default=["minilm", "mobilenetv2"])
    parser.add_argument("--side", type=int, default=512, help="of the arrays: a multiple of 16")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print_kernels(arguments.side, arguments.rounds)
    print_models(list(zoo.chosen_models(parser, arguments.models)))


if __name__ == "__main__":
    main()
