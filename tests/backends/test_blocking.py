"""The pieces of every blocking cover the whole exactly once, and fit their scratch memory.

Each case is worked out twice: from numbers, as for a model of fixed sizes, and from the formulas
that symbolic sizes give.
"""

import random
from dataclasses import replace
from functools import cache

import native
import numpy as np
import pytest

from tensorkiln import dtypes, targets
from tensorkiln.abi import MAX_POOL_THREADS
from tensorkiln.backends.cpu import blocking
from tensorkiln.backends.cpu.microkernels import PAIRS, TILE_ROWS, find_microkernel
from tensorkiln.backends.cpu.partitions import Partition, count_tasks, rows_of_task
from tensorkiln.backends.cpu.register_tiles import UNROLL, Tiling
from tensorkiln.backends.cpu.simd import sweep
from tensorkiln.loops import Builder, pointer_to
from tensorkiln.ops import Encoding
from tensorkiln.symbolic import Symbol, evaluate
from tensorkiln.targets import KIB

LARGEST = 2**20
CASES = 1500
FAMILIES = (targets.SSE, targets.AVX2, targets.AVX512, targets.NEON)
L1_KIB = (1, 32, 48, 64, 128)  # the first of each is as other tests shrink them
L2_KIB = (4, 256, 512, 1024, 1280, 2048, 3072, 4096, 12288, 16384)
BLOCK = 32
KINDS = [
    (dtypes.float32, dtypes.float32, Encoding("float32")),
    (dtypes.float32, dtypes.float32, Encoding("int8")),
    (dtypes.float64, dtypes.float64, Encoding("float64")),
    (dtypes.int32, dtypes.int16, Encoding("int16")),
    (dtypes.int32, dtypes.int16, Encoding("int8")),
    (dtypes.float32, dtypes.float32, Encoding("int4", block=BLOCK)),
]


def let(name, value):
    assert value >= 0, f"{name} is negative, and the builder is told that it never is"
    return value


class Draw(random.Random):
    def size(self, low=0):
        """Small and large alike, and often just beside a round number."""
        size = int(LARGEST ** self.random())
        if self.random() < 0.4:
            unit = self.choice([6, 16, 48, 64, 85, 512, 1024])
            size = size // unit * unit + self.choice([-1, 0, 1])
        return min(max(size, low), LARGEST)

    def threads(self):
        return self.choice([1, 2, 3, 4, 6, 8, 12, 64, self.randint(1, MAX_POOL_THREADS)])

    def tiling(self):
        caches = {"l1_bytes": self.choice(L1_KIB) * KIB, "l2_bytes": self.choice(L2_KIB) * KIB}
        dtype, left, encoding = self.choice(KINDS)
        target = replace(self.choice(FAMILIES), **caches)
        return Tiling(dtype, target, find_microkernel(target, left, encoding, dtype), encoding)


def assert_covers(pieces, total, capacity=LARGEST, unit=1, may_be_empty=False):
    """Among very many pieces, a sample must each end where the next begins."""
    count = pieces.count
    if count == 0:
        assert total == 0
        return
    assert pieces.piece(let, 0).start == 0
    assert pieces.piece(let, count - 1).stop == total
    sample = {*range(min(count, 20)), *range(max(count - 20, 0), count)}
    for number in sample | set(range(0, count, count // 20 + 1)):
        piece = pieces.piece(let, number)
        assert piece.start % unit == 0
        assert (not may_be_empty) <= piece.length <= capacity
        if number + 1 < count:
            assert pieces.piece(let, number + 1).start == piece.stop


def assert_partitions(plan, *fixed, **sizes):
    """`plan(*fixed, **sizes)` gives one partition or several."""
    values = {Symbol(name, low=name == "threads"): size for name, size in sizes.items()}
    for result in (plan(*fixed, **sizes), symbolic(plan, fixed, tuple(values))):
        for p in [result] if isinstance(result, Partition) else result:
            total, count, capacity = (evaluate(n, values) for n in (p.total, p.count, p.capacity))
            assert_covers(Partition(total, count, capacity, p.unit), total, capacity, p.unit)


@cache
def symbolic(plan, fixed, symbols):
    return plan(*fixed, **{symbol.name: symbol for symbol in symbols})


@pytest.fixture
def draw():
    return Draw(0)


def test_passes_over_a_long_sum(draw):
    for _ in range(4 * CASES):
        tiling = draw.tiling()
        is_blocked = tiling.microkernel.is_blocked
        taps = draw.size(1) if is_blocked else draw.choice([1, 1, 3, 9, 49, draw.size(1)])
        depth = BLOCK if is_blocked else draw.size()
        for longest in (tiling.pass_depth, max(taps * depth, 1)):
            tap_passes, parts = blocking.sum_passes(let, taps, depth, longest)
            assert_covers(tap_passes, taps)
            assert_covers(parts, depth, longest + UNROLL, UNROLL, may_be_empty=depth == 0)
            assert parts.count == 1 or (tap_passes.step == 1 and not is_blocked)


def test_every_sum_up_to_a_language_models_on_avx512():
    longest = Tiling.plain(dtypes.float32, targets.AVX512).pass_depth
    for depth in range(1, 20_000):
        _, parts = blocking.sum_passes(let, 1, depth, longest)
        last = parts.piece(let, parts.count - 1)
        assert last.length > 0 and last.stop == depth


def test_register_tiles(draw):
    for rows in [*range(100), *(draw.size() for _ in range(CASES))]:
        assert_covers(blocking.RowTiles.of(let, rows, TILE_ROWS), rows, TILE_ROWS)


def matmul_blocks(tiling, taps, **sizes):
    return blocking.matmul_blocks(tiling, taps=taps, **sizes)


def test_matmul_blocks(draw):
    for _ in range(CASES // 20):
        tiling, taps = draw.tiling(), draw.choice([1, 1, 9, 49])
        if tiling.encoding.element == "float32" and draw.random() < 0.5:
            tiling = replace(tiling, microkernel=PAIRS)
        for _ in range(20):
            sizes = {name: draw.size(1) for name in ("rows", "columns", "depth")}
            batch = draw.choice([1, 1, 2, 3, 12, draw.size()])
            assert_partitions(
                matmul_blocks, tiling, taps, batch=batch, threads=draw.threads(), **sizes
            )


@pytest.mark.parametrize(("rows", "columns"), [(196, 64), (49, 160), (784, 32), (1, 576)])
def test_two_threads_get_even_shares_of_a_small_product(rows, columns):
    tiling = Tiling.plain(dtypes.float32, targets.AVX512)
    blocks = blocking.matmul_blocks(tiling, 1, rows, columns, 1, 384, 2)
    heights, widths = ([x.piece(let, n).length for n in range(x.count)] for x in blocks)
    sizes = [height * width for height in heights for width in widths]
    assert sum(sizes[: len(sizes) // 2]) == pytest.approx(rows * columns / 2, rel=0.03)


def packing_blocks(tiling, depth, axis, **sizes):
    return blocking.packing_blocks(tiling, depth=depth, **sizes)[axis]


def test_packing_blocks(draw):
    for _ in range(CASES // 30):
        fixed = draw.tiling(), draw.size()
        for axis in (0, 1) * 5:
            sizes = {name: draw.size() for name in ("batch", "rows", "columns")}
            assert_partitions(packing_blocks, *fixed, axis, threads=draw.threads(), **sizes)


def gemv_columns(unit, **sizes):
    return blocking.gemv_columns(unit=unit, **sizes)


def test_gemv_columns(draw):
    for _ in range(CASES):
        unit = draw.tiling().width
        assert_partitions(gemv_columns, unit, columns=draw.size(), threads=draw.threads())


def test_attention_queries(draw):
    for _ in range(CASES):
        heads, queries = draw.choice([1, 2, 12, draw.size()]), draw.size()
        assert_partitions(
            blocking.attention_tasks, heads=heads, queries=queries, threads=draw.threads()
        )
        blocks = blocking.attention_blocks(let, queries)
        assert_covers(blocks, queries, blocks.capacity)


def winograd_blocks(tiling, tile_bytes, chunks, **sizes):
    return blocking.winograd_blocks(tiling, tile_bytes=tile_bytes, chunks=chunks, **sizes)


def test_winograd_blocks(draw):
    for _ in range(CASES // 10):
        fixed = draw.tiling(), 144 * draw.randint(32, 4096), draw.randint(1, 40)
        for _ in range(10):
            assert_partitions(winograd_blocks, *fixed, tiles=draw.size(), threads=draw.threads())


def band_rows(tiling, stride, extent, **sizes):
    return blocking.band_rows(tiling, stride=stride, extent=extent, **sizes)


def test_bands(draw):
    for _ in range(CASES // 10):
        tiling, channels = draw.tiling(), draw.size(1)
        assert_covers(blocking.band_channels(tiling, channels), channels, unit=tiling.width)
        fixed = tiling, draw.randint(1, 4), draw.randint(1, 15)
        for _ in range(10):
            sizes = {name: draw.size() for name in ("height", "row_size", "others")}
            assert_partitions(band_rows, *fixed, threads=draw.threads(), **sizes)


def planar_bands(target, halos, planes, axis, height, width):
    return blocking.planar_bands(target, (height, width), halos, planes, 32)[axis]


def test_planar_bands(draw):
    for _ in range(CASES // 30):
        fixed = draw.tiling().target, (draw.randint(0, 40), draw.randint(0, 900)), draw.size(1)
        for axis in (0, 1) * 5:
            assert_partitions(planar_bands, *fixed, axis, height=draw.size(), width=draw.size())


@pytest.mark.parametrize(("lanes", "unroll"), [(2, 2), (4, 4), (8, 1), (16, 2), (16, 4)])
def test_a_sweep_visits_each_element_once(draw, lanes, unroll):
    b = Builder("visit")
    visits, size = b.parameter("visits", pointer_to(dtypes.int32)), b.size_parameter("size")
    for step in sweep(b, size, lanes, unroll):
        b.store(visits, step.position, b.load(visits, step.position) + 1)
    visit = native.build(b.function)
    for size in [*range(140), *(draw.size() for _ in range(60))]:
        visits = np.zeros(size + 64, np.int32)
        visit(visits, size)
        assert (visits[:size] == 1).all() and not visits[size:].any()


def test_tasks_visit_each_row_once(draw):
    b = Builder("visit")
    visits = b.parameter("visits", pointer_to(dtypes.int32))
    lines, length, row_size = map(b.size_parameter, ("lines", "length", "row_size"))
    shape = (lines, length)
    with (
        b.range(count_tasks(shape, row_size)) as task,
        rows_of_task(b, task, shape, row_size) as (line, row),
    ):
        b.store(visits, line * length + row, b.load(visits, line * length + row) + 1)
    visit = native.build(b.function)
    for _ in range(200):
        lines = draw.size()
        length = draw.size() % (LARGEST // max(lines, 1) + 1)
        visits = np.zeros(lines * length + 64, np.int32)
        visit(visits, lines, length, draw.size())
        assert (visits[:-64] == 1).all() and not visits[-64:].any()
