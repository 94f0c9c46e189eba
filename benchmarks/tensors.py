"""What writes to tensors cost, and a jitted chain of elementwise operators against NumPy.

python -m benchmarks.tensors [--scale 0.01]
"""

import argparse
import statistics
import time

import numpy as np

from tensorkiln import Tensor, compiler, jit


class Compiles:
    """Counts the graphs that are compiled inside it."""

    def __enter__(self):
        self.count, self._original = 0, compiler.compile_graph
        compiler.compile_graph = self._counted
        return self

    def _counted(self, *args, **options):
        self.count += 1
        return self._original(*args, **options)

    def __exit__(self, *_):
        compiler.compile_graph = self._original


def seconds(function, *args):
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def small_writes(scale):
    """Each should cost the same in both tensors."""
    generator, width = np.random.default_rng(0), 10_000
    row, values = Tensor.rand(width).realize(), Tensor.rand(256).realize()
    for rows in (100, max(int(10_000 * scale), 100)):
        t = Tensor.zeros(rows, width).realize()

        def write_row(t=t):
            t[int(generator.integers(len(t)))] = row
            t.realize()

        def write_scattered(t=t):
            t[generator.integers(len(t), size=256), generator.integers(width, size=256)] = values
            t.realize()

        for name, write in [("one row", write_row), ("256 scattered", write_scattered)]:
            median = statistics.median(seconds(write) for _ in range(101))
            print(f"{name} of {t.numel():,} elements: {median * 1e6:.0f} us")


def loops(scale):
    def loop(count):
        t = Tensor.zeros(10_000, 100).realize()
        for i in range(count):
            t[i] = i
        assert t[count - 1, 0].item() == count - 1

    for count in (max(int(n * scale), 2) for n in (1000, 10_000)):
        with Compiles() as compiles:
            elapsed = seconds(loop, count)
        print(f"{count:,} writes in a loop: {elapsed:.2f} s, {compiles.count} compiles")


def advanced_write(scale):
    side = max(int(600 * scale**0.5), 2)
    t = Tensor.zeros(5 * side, 20 * side // 3).realize()

    def write():
        steps = Tensor.arange(side)
        t[steps[:, None] * 5, steps * 6] = Tensor.rand(side, side)
        t.realize()

    print(f"{side * side:,} elements into {t.numel():,}, compile included: {seconds(write):.3f} s")


def chain(scale):
    def ours(x, y):
        return (((x * y + 1).tanh() * 0.5 + x) * (x - y).abs().sqrt()).sum(1)

    def theirs(x, y):
        return ((np.tanh(x * y + 1) * 0.5 + x) * np.sqrt(np.abs(x - y))).sum(1)

    arrays = np.random.default_rng(0).random((2, max(int(4096 * scale), 1), 1024), np.float32)
    jitted, tensors = jit(ours), [Tensor(x) for x in arrays]
    np.testing.assert_allclose(jitted(*tensors).numpy(), theirs(*arrays), rtol=1e-4)
    pairs = [(seconds(jitted, *tensors), seconds(theirs, *arrays)) for _ in range(21)]
    mine, numpys = map(statistics.median, zip(*pairs, strict=True))
    print(f"chain: {mine * 1e3:.2f} ms, NumPy {numpys * 1e3:.2f} ms, {numpys / mine:.1f}x as fast")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="shrinks every size and count")
    scale = parser.parse_args().scale
    for benchmark in (advanced_write, small_writes, loops, chain):
        benchmark(scale)


if __name__ == "__main__":
    main()
