"""How each template cuts its work into blocks, to suit the caches and the number of threads.

This is only arithmetic. It takes numbers as well as symbols, so it is tested apart from the
kernels, at every size and for every processor.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensorkiln.backends.cpu.microkernels import TILE_ROWS
from tensorkiln.backends.cpu.partitions import Let, Partition, Piece, evened
from tensorkiln.backends.cpu.register_tiles import UNROLL, Tiling
from tensorkiln.symbolic import Dim, ceil_div, hint, maximum, minimum, round_up
from tensorkiln.targets import Target

# A block's rows are read again for each block of columns, so that has many, and several tiles.
BLOCK_COLUMNS, MIN_BLOCK_UNITS = 128, 3
# With several tasks each, threads that fall behind can be helped out by the others.
TASKS_PER_THREAD = 4
MAX_ODD_UNITS = 15
MIN_SHARED_ROWS = 2 * TILE_ROWS  # a task with fewer would wait on its weights
# A lone tile of rows only streams its weights, which goes best in fewer and wider blocks.
LONE_TASKS_PER_THREAD, LONE_WIDENING = 2, 4
# With paired weights, each task copies its rows. So they are wide and few, and some rows are lone.
PAIRED_COLUMNS, PAIRED_TASKS_PER_THREAD, FEW_PAIRED_ROWS = 1024, 2, 20

MAX_GEMV_COLUMNS = 1024  # in a task, whose sums then stay in L1

# Packing a head costs as much as a dozen queries, so a task takes many if there are heads to spare.
MAX_TASK_QUERIES = 512
BLOCK_QUERIES = 8 * TILE_ROWS
MAX_PAGED_ROWS = 8

# Each of Winograd's weights is used once for every tile of a block. Fewer would wait on them.
MIN_WINOGRAD_TILES = 3 * TILE_ROWS

MAX_PLANAR_PLACES = 2048  # a band of one plane, and its results, then stay in L1
STACKED_ROWS, STACKED_TAPS = 4, range(3, 33)  # a stack's code is unrolled for the taps down

MAX_BAND_CHANNELS = 64  # so that the rows which a window spans stay in L1


class Blocks(NamedTuple):
    rows: Partition
    columns: Partition


def matmul_blocks(
    tiling: Tiling, batch: Dim, rows: Dim, columns: Dim, taps: int, depth: Dim, threads: Dim
) -> Blocks:
    """A task multiplies a block of rows by a block of columns, and finishes it in the cache."""
    unit = tiling.panels_at_once() * tiling.width  # columns are shared out in whole tiles
    units = ceil_div(columns, unit)
    if tiling.is_paired:  # the rows' sums fill a quarter of L2
        max_units, few_rows = minimum(units, ceil_div(PAIRED_COLUMNS, unit)), FEW_PAIRED_ROWS
        row_bytes = PAIRED_COLUMNS * tiling.dtype.itemsize
        max_rows = max(tiling.target.l2_bytes // 4 // row_bytes, TILE_ROWS)
    else:
        max_units, few_rows = minimum(units, max(BLOCK_COLUMNS // unit, MIN_BLOCK_UNITS)), TILE_ROWS
        max_rows = max_block_rows(tiling, taps, max(hint(depth), 1), hint(max_units) * unit)
    is_lone = 1 - minimum(rows // (few_rows + 1), 1)
    max_units = minimum(units, max_units * (1 + is_lone * (LONE_WIDENING - 1)))
    usual = PAIRED_TASKS_PER_THREAD if tiling.is_paired else TASKS_PER_THREAD
    per_thread = usual + is_lone * (LONE_TASKS_PER_THREAD - usual)

    # Threads share out the rows, and not the columns, if those are too few to go round evenly, or
    # if the left operand is about the larger one. Each then reads the rows that it wrote before.
    is_narrow = 1 - minimum(units // (2 * threads), 1)
    is_tall = minimum(2 * rows // maximum(columns, 1), 1)
    fewest = ceil_div(rows, max_rows)
    shared = minimum(evened(fewest, maximum(batch, 1), threads), rows // MIN_SHARED_ROWS)
    row_blocks = maximum(fewest, shared * maximum(is_narrow, is_tall))
    others = maximum(batch * row_blocks, 1)
    wanted = maximum(ceil_div(units, max_units), ceil_div(per_thread * (threads - 1), others))
    column_blocks = minimum(units, evened(wanted, others, threads))
    # An odd few whole tiles would leave one thread with much more, so those go by the panel.
    step = tiling.width if units in range(1, MAX_ODD_UNITS + 1, 2) else unit
    return Blocks(
        Partition(rows, row_blocks, minimum(rows, max_rows)),
        Partition(columns, column_blocks, max_units * unit, step),
    )


def packing_blocks(
    tiling: Tiling, batch: Dim, rows: Dim, columns: Dim, depth: Dim, threads: Dim
) -> Blocks:
    """A task's panels fill half of L2. Rows are only shared out if threads would be idle."""
    unit = tiling.panels_at_once() * tiling.width
    fitting = tiling.target.l2_bytes // 2 // (unit * tiling.dtype.itemsize * max(hint(depth), 1))
    units, max_units = ceil_div(columns, unit), max(min(fitting, 4 * BLOCK_COLUMNS // unit), 1)
    count = minimum(units, evened(ceil_div(units, max_units), maximum(batch, 1), threads))
    wanted = ceil_div(TASKS_PER_THREAD * (threads - 1), maximum(batch * count, 1))
    chunks = minimum(maximum(minimum(wanted, rows // BLOCK_QUERIES), 1), rows)
    return Blocks(
        Partition(rows, chunks, rows),
        Partition(columns, count, minimum(units, max_units) * unit, unit),
    )


def max_block_rows(tiling: Tiling, taps: int, depth: int, columns: int) -> int:
    """A pass over the rows must fit in half of L2. Short sums should also still be in L1 after."""
    target, size, word = tiling.target, tiling.dtype.itemsize, tiling.left_word.itemsize
    distinct = depth * (taps if tiling.microkernel.is_blocked else min(taps, 3))  # windows overlap
    left_fits = target.l2_bytes // 2 // (word * max(min(distinct, tiling.pass_depth), 1))
    # The longer the sums, the less it costs to fetch them back from L2.
    sum_bytes = min(max(256 * depth * taps, target.l1_bytes // 2), 2 * target.l1_bytes)
    return max(min(left_fits, sum_bytes // (size * max(columns, 1))) // TILE_ROWS, 1) * TILE_ROWS


@dataclass(frozen=True)
class Strides:
    """`total` elements in `count` pieces of `step`, of which the last may be short."""

    total: Dim
    count: Dim
    step: Dim

    def piece(self, let: Let, number: Dim) -> Piece:
        start = let("start", number * self.step)
        return Piece(start, let("length", minimum(self.step, self.total - start)))


def sum_passes(let: Let, taps: Dim, depth: Dim, longest: Dim) -> tuple[Strides, Strides]:
    """A pass takes several whole taps, or else a part of one, of about `longest` elements in all.

    Even an empty sum has a pass, which writes its zeros.
    """

    def cut(total: Dim, length: Dim, multiple: int) -> Strides:
        fewest = let("fewest", maximum(ceil_div(total, length), 1))
        step = let("step", round_up(maximum(ceil_div(total, fewest), 1), multiple))
        # Rounding the step up may leave nothing for the last pieces, so they are counted again.
        return Strides(total, let("passes", maximum(ceil_div(total, step), 1)), step)

    return cut(taps, maximum(longest // maximum(depth, 1), 1), 1), cut(depth, longest, UNROLL)


@dataclass(frozen=True)
class RowTiles:
    """They differ by one row at most, because a last tile of one row would wait on its own sums."""

    count: Dim
    short: Dim
    taller: Dim  # how many come first with a row more

    @staticmethod
    def of(let: Let, rows: Dim, tallest: int) -> "RowTiles":
        count = let("tiles", ceil_div(rows, tallest))
        divisor = maximum(count, 1)
        return RowTiles(count, let("short", rows // divisor), let("taller", rows % divisor))

    def piece(self, let: Let, number: Dim) -> Piece:
        start = let("row", number * self.short + minimum(number, self.taller))
        return Piece(start, self.short + minimum(maximum(self.taller - number, 0), 1))


def gemv_columns(columns: Dim, unit: int, threads: Dim) -> Partition:
    count = ceil_div(columns, MAX_GEMV_COLUMNS * threads) * threads
    return Partition(columns, minimum(count, ceil_div(columns, unit)), MAX_GEMV_COLUMNS, unit)


def attention_tasks(heads: Dim, queries: Dim, threads: Dim) -> Partition:
    """Each head's queries, in enough chunks to keep the threads busy."""
    wanted = ceil_div(2 * threads - 1, maximum(heads, 1))
    count = maximum(ceil_div(queries, MAX_TASK_QUERIES), minimum(wanted, queries // BLOCK_QUERIES))
    return Partition(queries, count, MAX_TASK_QUERIES)


def attention_blocks(let: Let, queries: Dim) -> Partition:
    return Partition(queries, let("blocks", ceil_div(queries, BLOCK_QUERIES)), BLOCK_QUERIES)


class PagedTile(NamedTuple):
    tokens: int
    heads: int
    sums: int  # how many the registers hold, each as wide as a page


def paged_tile(target: Target, sharing: int, page: int) -> PagedTile:
    """The `sharing` heads that read the same keys come first, since decoding has only one token."""
    sums = target.vector_registers * 3 // 4 * target.vector_bytes // (4 * page)
    heads = max(n for n in range(1, min(sums, MAX_PAGED_ROWS) + 1) if sharing % n == 0)
    return PagedTile(max(min(sums, TILE_ROWS) // heads, 1), heads, sums)


def winograd_blocks(
    tiling: Tiling, tiles: Dim, tile_bytes: int, chunks: Dim, threads: Dim
) -> Blocks:
    """Sharing out chunks of channels repeats the input's transform, so it only evens threads."""
    fitting = tiling.target.l2_bytes // 2 // tile_bytes
    max_tiles = max(fitting // TILE_ROWS * TILE_ROWS, MIN_WINOGRAD_TILES)
    count = ceil_div(tiles, max_tiles)
    parts = minimum(chunks, evened(1, count, threads))
    return Blocks(Partition(tiles, count, max_tiles), Partition(chunks, parts, chunks))


class PlanarTile(NamedTuple):
    outputs: int
    vectors: int
    rows: int = 1


def planar_tile(target: Target, outputs: int) -> PlanarTile:
    """Three vectors at least share each weight, and the last tile of channels is nearly full."""
    sums = target.vector_registers * 3 // 4
    height = -(-outputs // -(-outputs // min(sums // 3, TILE_ROWS)))
    return PlanarTile(height, min(sums // height, (target.vector_registers - 2) // (height + 1), 8))


def stacked_tile(target: Target, lanes: int, taps: int, width: int) -> PlanarTile | None:
    """For a window of so many `taps` down, unless that is too few, or rows are too short."""
    across = -(-width // lanes)
    if taps not in STACKED_TAPS or across < 2:
        return None
    fitting = target.vector_registers // 2 // STACKED_ROWS
    vectors = min(range(2, max(fitting, 2) + 1), key=lambda n: (-across % n, -n))
    return PlanarTile(1, vectors, STACKED_ROWS)


def planar_bands(
    target: Target, sizes: Sequence[Dim], halos: Sequence[int], planes: int, unit: int
) -> Blocks:
    """The planes that a band stages fill an eighth of L2, unless they would be mostly halo."""
    (height, width), places = sizes, target.l2_bytes // 32 // planes
    places = max(min(places, MAX_PLANAR_PLACES), 8 * unit, 2 * halos[1])
    widest = round_up(places if height == 1 else max(places // 4, halos[1]), unit)
    columns = Partition(
        width, ceil_div(width, widest), minimum(round_up(width, unit), widest), unit
    )
    tallest = maximum(places // maximum(minimum(width, widest), 1), 2 * halos[0] + 1)
    return Blocks(Partition(height, ceil_div(height, tallest), minimum(height, tallest)), columns)


def band_channels(tiling: Tiling, channels: Dim) -> Strides:
    step = hint(round_up(ceil_div(channels, ceil_div(channels, MAX_BAND_CHANNELS)), tiling.width))
    return Strides(channels, ceil_div(channels, step), step)


def band_rows(
    tiling: Tiling, height: Dim, row_size: Dim, stride: int, extent: int, others: Dim, threads: Dim
) -> Partition:
    """The rows that a band's windows read fill a quarter of L2, at `row_size` elements each."""
    fitting = tiling.target.l2_bytes // 4 // tiling.dtype.itemsize // maximum(row_size, 1)
    tallest = maximum((fitting - extent) // stride + 1, extent)
    count = minimum(evened(ceil_div(height, tallest), others, threads), height)
    return Partition(height, count, tallest)
