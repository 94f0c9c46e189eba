"""The template for sorts and top-k: a merge sort in which each entry finds its own place.

Stage 0 sorts tiles in shared memory, and each later stage merges pairs of runs in scratch. A run
keeps only its first `count` entries, so the work is O(n log^2 count).
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tensorkiln import dtypes
from tensorkiln.backends.gpu.grid import (
    GROUP,
    STAGE,
    TWO_TO_THE_STAGE,
    GpuContext,
    axes_of,
    index_at,
    thread_of,
)
from tensorkiln.backends.kernels.context import Schedule
from tensorkiln.backends.kernels.index_maps import as_index
from tensorkiln.backends.kernels.row_operations import Entry, sort_entry
from tensorkiln.loops import Builder, Value
from tensorkiln.symbolic import Dim, ceil_div, clamp, minimum, product

TILE = 1024  # entries. Two copies take 24 KiB, so that a few groups share a core


@dataclass(frozen=True)
class _Entries:
    keys: Value
    positions: Value
    start: Dim = 0

    def at(self, start: Dim) -> "_Entries":
        return _Entries(self.keys, self.positions, self.keys.builder.let("start", start))

    def key(self, i: Dim) -> Value:
        return self.keys.builder.load(self.keys, self.start + i)

    def get(self, i: Dim) -> Entry:
        b = self.keys.builder
        return self.key(i), b.convert(b.load(self.positions, self.start + i), dtypes.int64)

    def put(self, i: Dim, entry: Entry) -> None:
        b = self.keys.builder
        b.store(self.keys, self.start + i, entry[0])
        b.store(self.positions, self.start + i, b.convert(entry[1], self.positions.dtype))


@dataclass(frozen=True)
class _Runs:
    """Each `width` of `length` elements, sorted and cut to `count`. The runs lie end to end."""

    length: Dim
    width: Dim
    count: Dim

    @property
    def entries(self) -> Dim:
        whole = self.length // self.width * minimum(self.width, self.count)
        return whole + minimum(self.length % self.width, self.count)

    def merge(self, b: Builder, source: _Entries, i: Dim) -> tuple[Dim, Entry, Value]:
        """Where entry `i` goes when runs merge in pairs, the entry, and whether it is kept."""
        kept = b.let("kept", minimum(self.width, self.count))
        run, entry = b.let("run", i // kept), source.get(i)
        other = b.let("other", b.index(run) ^ 1)
        low = b.variable(b.index(0))
        high = b.variable(b.index(minimum(self.length - other * self.width, kept)))
        with b.repeat():
            b.break_if(low.get() >= high.get())
            middle = b.let("middle", (low.get() + high.get()) >> 1)
            key = source.key(other * kept + middle)
            # Of equal keys the earlier run's go first, which makes the sort stable.
            is_ahead = (key < entry[0]) | (key.equals(entry[0]) & b.below(other, run))
            low.set(b.select(is_ahead, middle + 1, low.get()))
            high.set(b.select(is_ahead, high.get(), middle))
        rank = b.let("rank", low.get() + (i - run * kept))
        place = run // 2 * minimum(2 * self.width, self.count) + rank
        return place, entry, b.below(rank, self.count)


def argsort(k: GpuContext) -> Schedule:
    b, (x,), axis, count = k.b, k.anchor.inputs, k.anchor.attrs["axis"], k.anchor.attrs["count"]
    outer = [other for other in axes_of(k, x.shape) if other != axis]
    length, rows = x.shape[axis], product(x.shape[other] for other in outer)
    tiles = ceil_div(length, TILE)
    tile_groups = ceil_div(rows, _rows_in_tile(length)) * tiles

    def row_at(row: Dim) -> dict[int, Dim]:
        return index_at(b.let("row", row, limit=rows), x.shape, outer)

    def finish(row: Dim, place: Dim, entry: Entry) -> None:
        place = b.let("place", place, limit=count)
        k.finish(as_index(x.rank, row_at(row) | {axis: place}), entry[1])

    if (split := clamp(length - TILE, 0, 1)) == 0:
        with _sorted_tile(k, rows, row_at) as (row, place, entry):
            finish(row, place, entry)
        return Schedule(tile_groups)

    # A stage reads one half of the scratch, and writes the other.
    room = _Runs(length, TILE, count).entries
    size = split * 2 * rows * room
    scratch = _Entries(k.scratch(dtypes.int64, size), k.scratch(dtypes.int64, size))
    runs = _Runs(length, TILE // 2 * TWO_TO_THE_STAGE, count)  # those that a stage merges
    stage, room = k.argument("stage", STAGE), k.argument("room", room)
    width, entries = k.argument("width", runs.width), k.argument("entries", runs.entries)

    def store(row: Dim, place: Dim, entry: Entry) -> None:
        with b.when(b.below(2 * width, length)):
            scratch.at((stage % 2 * rows + row) * room).put(place, entry)
        with b.otherwise():
            finish(row, place, entry)

    with b.when(b.below(stage, 1)), _sorted_tile(k, rows, row_at) as (row, place, entry):
        store(row, place, entry)
    number = k.task * GROUP + thread_of(b)
    with b.when(b.below(0, stage)), b.when(b.below(number, rows * entries)):
        row = b.let("row", number // entries)
        source = scratch.at(((stage + 1) % 2 * rows + row) * room)
        i = b.let("i", number - row * entries)
        place, entry, is_kept = _Runs(length, width, count).merge(b, source, i)
        with b.when(is_kept):
            store(row, place, entry)
    merging = minimum(STAGE, 1)
    groups = (1 - merging) * tile_groups + merging * ceil_div(rows * runs.entries, GROUP)
    return k.in_stages(groups, remaining=tiles - TWO_TO_THE_STAGE)


def _rows_in_tile(length: Dim) -> Dim:
    return TILE // clamp(length, 1, TILE)


@contextmanager
def _sorted_tile(
    k: GpuContext, rows: Dim, row_at: Callable[[Dim], dict[int, Dim]]
) -> Iterator[tuple[Dim, Dim, Entry]]:
    """The group sorts several short rows, or a tile of a long one.

    Then this loops over the entries that are kept, each with its row and its place in the row.
    """
    b, thread, (x,), attrs = k.b, thread_of(k.b), k.anchor.inputs, k.anchor.attrs
    whole, count = x.shape[attrs["axis"]], attrs["count"]
    tiles, together = ceil_div(whole, TILE), _rows_in_tile(whole)
    tile, first_row = b.let("tile", k.task % tiles), b.let("row", k.task // tiles * together)
    height = b.let("height", minimum(rows - first_row, together))
    length = whole if tiles == 1 else b.let("length", minimum(whole - tile * TILE, TILE))
    shared = _Entries(b.shared(dtypes.int64, 2 * TILE), b.shared(dtypes.int32, 2 * TILE))
    is_strided = axes_of(k, x.shape)[-1:] != [attrs["axis"]]

    @contextmanager
    def each(entries: Dim, *, across_rows: bool = False) -> Iterator[tuple[Dim, Dim]]:
        with b.range(height * entries, start=thread, step=GROUP) as number:
            number, inner = b.let("number", number), height if across_rows else entries
            slow = b.let("slow", number // inner)
            fast = b.let("fast", number - slow * inner)
            yield (fast, slow) if across_rows else (slow, fast)

    with each(length, across_rows=is_strided) as (row, i):
        position = b.let("position", tile * TILE + i, limit=whole)
        key, _ = sort_entry(k, row_at(first_row + row), position)
        shared.at(row * length).put(i, (key, b.index(i)))
    run_width, side = b.variable(b.index(1)), b.variable(b.index(0))
    with b.repeat():
        b.barrier()
        runs = _Runs(length, b.let("width", run_width.get(), low=1), count)
        b.break_if(~b.below(runs.width, length))
        half = b.let("half", side.get())
        with each(b.let("entries", runs.entries)) as (row, i):
            place, entry, is_kept = runs.merge(b, shared.at(half + row * length), i)
            with b.when(is_kept):
                shared.at(TILE - half + row * length).put(place, entry)
        run_width.set(2 * runs.width)
        side.set(TILE - half)
    half = b.let("half", side.get())
    with each(minimum(length, count), across_rows=is_strided) as (row, i):
        key, offset = shared.at(half + row * length).get(i)
        yield (first_row + row, tile * minimum(TILE, count) + i, (key, offset + tile * TILE))
