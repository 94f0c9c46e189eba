"""What this machine could do at best: multiply-adds in registers, and reading from memory."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

import tensorkiln as kiln
from benchmarks.zoo import Feeds
from tensorkiln import codegen, dtypes
from tensorkiln.loops import Builder, pointer_to
from tensorkiln.runtime import system
from tensorkiln.runtime.host_target import host_target
from tensorkiln.runtime.linker import Library

CHAINS = 12  # enough independent sums to fill any processor's pipelines
STREAMS = 8  # one core only reaches memory's speed while it reads several
BYTES_PER_THREAD = 1 << 28
TRIES = 10


class Limits(NamedTuple):
    flops: float  # in float32, each second
    bytes: float

    def share(self, work: "Work", seconds: float) -> float:
        return max(work.flops / self.flops, work.bytes / self.bytes) / seconds


class Work(NamedTuple):
    """For the plain algorithms. Winograd's, narrower weights and integers can beat the limits."""

    flops: int
    bytes: int


def work_of(executable: kiln.Executable, feeds: Feeds) -> Work:
    flops = sum(timing.flops for timing in executable._loaded().profile(feeds))
    return Work(flops, _bytes_read(executable, feeds))


def _bytes_read(executable: kiln.Executable, feeds: Feeds) -> int:
    """The inputs and the matrices, if they don't fit in the caches. A table is hardly read."""
    nodes = executable._program()._graph.nodes
    matrices = {x.inputs[1] for x in nodes if x.op.name in ("matmul", "conv")}
    size = sum(x.size * x.dtype.itemsize for x in matrices if isinstance(x.size, int))
    size += sum(array.nbytes for array in feeds.values())
    return size if size > (system.cache_bytes(3) or 0) else 0


def measure(threads: int) -> Limits:
    lanes = host_target().lanes(dtypes.float32)
    arrays = [np.ones(BYTES_PER_THREAD // 4, np.float32) for _ in range(threads)]
    trips = BYTES_PER_THREAD // 4 // lanes // STREAMS
    adding = _best_seconds(arrays, CHAINS, 8 * trips, reads=False)
    reading = _best_seconds(arrays, STREAMS, trips, reads=True)
    flops = 2 * lanes * CHAINS * 8 * trips
    return Limits(threads * flops / adding, threads * BYTES_PER_THREAD / reading)


def _best_seconds(arrays: list[np.ndarray], chains: int, trips: int, *, reads: bool) -> float:
    b, target = Builder("chains"), host_target()
    data, lanes = b.parameter("data", pointer_to(dtypes.float32)), target.lanes(dtypes.float32)
    totals = [b.variable(b.load(data, b.lanes(n * lanes, lanes))) for n in range(chains)]
    one = b.load(data, b.lanes(0, lanes))
    with b.range(trips) as i:
        for n, total in enumerate(totals):
            factor = b.load(data, b.lanes((n * trips + i) * lanes, lanes)) if reads else one
            total.set(b.fma(factor, one, total.get()))
    for n, total in enumerate(totals, 1):
        b.store(data, b.lanes(n * lanes, lanes), total.get())
    library = Library([codegen.object_code(codegen.llvm_module([b.function], target), target)])
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library.address("chains"))

    def seconds(pool: ThreadPoolExecutor) -> float:
        start = time.perf_counter()
        list(pool.map(function, [array.ctypes.data for array in arrays]))
        return time.perf_counter() - start

    with ThreadPoolExecutor(len(arrays)) as pool:
        return min(seconds(pool) for _ in range(TRIES))
