"""What one small operation, jitted call and kernel launch cost, and what a changing size compiles.

python -m benchmarks.tensor_overhead [--against OTHER_TREE/src] [--calls 2000]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.tensors import Compiles
from tensorkiln import Tensor, jit, lang

ROOT = Path(__file__).parents[1]
ROUNDS = 3  # each tree's processes alternate, so that both meet the same disturbances
LENGTHS = range(2, 22)


@lang.kernel
def double(x, y):
    i = lang.global_id(0)
    y[i] = 2 * x[i]


def microseconds(call, calls):
    """The median of twenty batches."""
    call()
    count, batches = max(calls // 20, 1), []
    for _ in range(20):
        start = time.perf_counter()
        for _ in range(count):
            call()
        batches.append((time.perf_counter() - start) / count)
    return statistics.median(batches) * 1e6


def costs(calls):
    arrays = np.random.default_rng(0).random((2, 64), np.float32)
    a, b = map(Tensor, arrays)
    jitted = jit(lambda x, y: (x * y + 1).relu())
    cases = {
        "eager a + b": lambda: (a + b).realize(),
        "eager a * 2, read": lambda: (a * 2).numpy(),
        "eager relu": lambda: a.relu().realize(),
        "eager sum": lambda: a.sum().realize(),
        "jitted call": lambda: jitted(a, b),
        "lang launch": lambda: double[1, 64](*arrays),
    }
    return {f"{name}, us": microseconds(call, calls) for name, call in cases.items()}


def late_compiles():
    """How many graphs are compiled after a size has had its second value."""
    grown = [Tensor.ones(1, 8)]
    normalized = jit(lambda x: (x @ x.T).softmax(-1) @ x / x.shape[0])

    def grow(_):
        grown[0] = grown[0].cat(Tensor.ones(1, 8)).realize()

    cases = {
        "a growing cat": grow,
        "new lengths under jit": lambda n: normalized(Tensor.ones(n, 8)),
    }
    counts = {}
    for name, step in cases.items():
        for length in LENGTHS[:2]:
            step(length)
        with Compiles() as compiles:
            for length in LENGTHS[2:]:
                step(length)
        counts[f"{name}, compiles in {len(LENGTHS) - 2} steps"] = compiles.count
    return counts


def measured_in(source, calls):
    command = [sys.executable, "-m", __spec__.name, "--worker", f"--calls={calls}"]
    environment = os.environ | {"PYTHONPATH": str(source)}
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=environment))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, help="the src folder of another version")
    parser.add_argument("--calls", type=int, default=2000, help="of each kind, in each round")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return print(json.dumps(costs(options.calls) | late_compiles()))
    if options.against and not (options.against / "tensorkiln").is_dir():
        parser.error(f"{options.against} has no tensorkiln folder")
    sources = [ROOT / "src", *([options.against.resolve()] if options.against else [])]
    rounds = [[measured_in(x, options.calls) for x in sources] for _ in range(options.rounds)]
    print(f"{'':44}{'this':>8}" + (f"{'other':>8}{'ratio':>8}" if options.against else ""))
    for name in rounds[0][0]:
        row = [statistics.median(x[name] for x in each) for each in zip(*rounds, strict=True)]
        ratio = f"{row[0] / row[1]:8.2f}" if row[1:] and row[1] else ""
        print(f"{name:44}" + "".join(f"{x:8.1f}" for x in row) + ratio)
    return None


if __name__ == "__main__":
    main()
