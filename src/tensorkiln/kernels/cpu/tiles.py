"""The heart of matmul, convolution and attention: multiplying a block, a register tile at a time.

It is emitted once for a whole model, and every kernel calls it. The left operand is read where it
lies, through a table of row addresses. Each row has one or more *taps*, runs of `depth` elements:
a matmul has one, and a convolution has one for each position of its window. The right operand is
in panels, [panel][tap][depth][width].

Every sum is one chain of multiply-adds from the first element to the last, whichever tile or block
it falls in. A row's result therefore depends on neither its neighbours nor the thread count.
"""

from dataclasses import dataclass
from functools import cache

from tensorkiln import dtypes
from tensorkiln.dtypes import DType
from tensorkiln.loops import Builder, Function, Value, Variable, pointer_to
from tensorkiln.symbolic import Dim, ceil_div, maximum, minimum
from tensorkiln.targets import CACHE_LINE, Target

# Six rows of two vectors fill 12 of 16 registers. More rows would need more address registers than
# x86-64 has, so machines with 32 vector registers take more panels instead.
TILE_ROWS = 6
MOST_TILE_PANELS = 4
UNROLL = 4


@dataclass(frozen=True)
class Tiling:
    dtype: DType
    target: Target

    @property
    def lanes(self) -> int:
        return self.target.lanes(self.dtype)

    @property
    def width(self) -> int:
        return self.target.panel_width(self.dtype)

    def panels_at_once(self, rows: int = TILE_ROWS) -> int:
        """As many as let the sums fill three quarters of the registers, as a power of two."""
        fitting = self.target.vector_registers * 3 // 4 // (rows * self.width // self.lanes)
        return min(1 << fitting.bit_length() - 1, MOST_TILE_PANELS)

    @property
    def pass_depth(self) -> int:
        """How much of a long sum is done in one pass. A tile's panels then fill an eighth of L2."""
        step = self.panels_at_once() * self.width * self.dtype.itemsize
        return self.target.l2_bytes // 8 // step

    def multiply(
        self,
        b: Builder,
        *,
        table: Value,
        rows: Dim,
        taps: Dim,
        depth: Dim,
        right: Value,
        panel_stride: Dim,
        panels: Dim,
        sums: Value,
        row_stride: Dim,
    ) -> None:
        """Set `sums[row][column]`. `table[tap * rows + row]` is the address of a run."""
        operands = (table, rows, taps, depth, right, panel_stride, panels, sums, row_stride)
        b.call(_block_function(self), *operands)


@cache
def _block_function(tiling: Tiling) -> Function:
    b = Builder(f"multiply_block_{tiling.dtype}")
    table = b.parameter("table", pointer_to(dtypes.int64))
    rows, taps, depth = map(b.size_parameter, ("rows", "taps", "depth"))
    right = b.parameter("right", pointer_to(tiling.dtype))
    panel_stride, panels = map(b.size_parameter, ("panel_stride", "panels"))
    sums = b.parameter("sums", pointer_to(tiling.dtype))
    row_stride = b.size_parameter("row_stride")

    # Tiles differ by one row at most, because a last tile of one row would wait on its own sums.
    tiles = b.let("tiles", ceil_div(rows, TILE_ROWS))
    short, taller = b.let("short", rows // tiles), b.let("taller", rows % tiles)
    at_once = b.index(tiling.panels_at_once())
    for few in reversed(range(1, TILE_ROWS)):
        at_once = b.select(b.index(rows) <= few, tiling.panels_at_once(few), at_once)
    group = b.let("group", at_once)

    # A pass takes several whole taps, or else a part of one.
    tap_passes = maximum(ceil_div(taps, maximum(tiling.pass_depth // maximum(depth, 1), 1)), 1)
    pass_taps = b.let("pass_taps", ceil_div(taps, b.let("tap_passes", tap_passes)))
    parts = b.let("parts", maximum(ceil_div(depth, tiling.pass_depth), 1))
    part_depth = b.let("part_depth", ceil_div(depth, parts * UNROLL) * UNROLL)
    # While the tiles work on one panel, each fetches its share of the next from memory.
    pace = b.let("pace", tiling.width * tiling.dtype.itemsize // maximum(tiles, 2))

    with b.range(ceil_div(taps, pass_taps), name="tap_pass") as tap_pass, b.range(parts) as part:
        tap, skipped = b.let("tap", tap_pass * pass_taps), b.let("skipped", part * part_depth)
        count, length = minimum(pass_taps, taps - tap), minimum(part_depth, depth - skipped)
        done = b.let("done", tap * depth + skipped)
        steps = b.let("steps", count * length)
        is_last_pass = b.index(done + steps) >= taps * depth
        with b.range(ceil_div(panels, group), name="group") as number:
            panel = b.let("panel", number * group)
            here = b.offset(right, panel * panel_stride + done * tiling.width)
            next_block = b.index(panels * panel_stride)
            next_pass = b.select(is_last_pass, next_block, (done + steps) * tiling.width)
            next_group = (panel + group) * panel_stride + done * tiling.width
            upcoming = b.let(
                "upcoming", b.select(b.below(panel + group, panels), next_group, next_pass)
            )
            with b.range(tiles, name="tile") as tile:
                row = b.let("row", tile * short + minimum(tile, taller))
                height = b.select(b.below(tile, taller), short + 1, short)
                function = b.address_of(_tile_function(tiling, TILE_ROWS))
                for few in range(1, TILE_ROWS):
                    smaller = b.address_of(_tile_function(tiling, few))
                    function = b.select(height.equals(few), smaller, function)
                ahead = b.address(b.offset(right, upcoming)) + tile * pace * steps
                b.call(
                    function,
                    *(b.offset(table, tap * rows + row), rows, count, skipped, length),
                    *(here, panel_stride, minimum(group, panels - panel)),
                    *(b.offset(sums, row * row_stride + panel * tiling.width), row_stride, done),
                    *(ahead, pace),
                )
    return b.function


@cache
def _tile_function(tiling: Tiling, rows: int) -> Function:
    """Continues the sums of `rows` rows, of which `done` steps are behind, over some panels."""
    b = Builder(f"multiply_{rows}_rows_{tiling.dtype}")
    dtype, lanes, width = tiling.dtype, tiling.lanes, tiling.width
    table = b.parameter("table", pointer_to(dtypes.int64))
    table_stride, taps, skipped, length = map(
        b.size_parameter, ("table_stride", "taps", "skipped", "length")
    )
    right = b.parameter("right", pointer_to(dtype))
    panel_stride, panels = map(b.size_parameter, ("panel_stride", "panels"))
    sums = b.parameter("sums", pointer_to(dtype))
    row_stride, done = map(b.size_parameter, ("row_stride", "done"))
    ahead = b.pointer(b.parameter("ahead"), dtypes.uint8)
    pace = b.size_parameter("pace")

    def tile(first_panel: Dim, count: int) -> None:
        columns = [(first_panel + p, c) for p in range(count) for c in range(0, width, lanes)]
        places = {
            (row, column): b.lanes(row * row_stride + column[0] * width + column[1], lanes)
            for row in range(rows)
            for column in columns
        }
        totals = {key: b.variable(b.constant(0, dtype, lanes)) for key in places}
        with b.when(b.index(done) > 0):
            for key, place in places.items():
                totals[key].set(b.load(sums, place))

        def step(runs: list[Value], tap: Dim, i: Dim) -> None:
            position = (tap * length + i) * width
            loaded: dict[object, Value] = {}
            # Whichever operand is smaller stays in registers while the other streams past.
            for row, (p, c) in sorted(
                totals, key=lambda key: (rows < len(columns)) * columns.index(key[1])
            ):
                if row not in loaded:
                    loaded[row] = b.load(runs[row], i)
                if (p, c) not in loaded:
                    loaded[p, c] = b.load(right, b.lanes(p * panel_stride + position + c, lanes))
                total: Variable = totals[row, (p, c)]
                total.set(b.fma(loaded[row], loaded[p, c], total.get()))

        unroll = max(UNROLL // count, 1)
        with b.range(taps, name="tap") as tap:
            addresses = [b.load(table, tap * table_stride + row) for row in range(rows)]
            runs = [b.offset(b.pointer(address, dtype), skipped) for address in addresses]
            with b.range(length // unroll, name="k") as k:
                for i in range(unroll):
                    step(runs, tap, unroll * k + i)
                if count == tiling.panels_at_once():
                    lines = max(unroll * width * dtype.itemsize // CACHE_LINE // 2, 1)
                    for p in range(count):
                        start = (
                            p * panel_stride * dtype.itemsize + (tap * length + unroll * k) * pace
                        )
                        for line in range(lines):
                            b.prefetch(ahead, start + line * CACHE_LINE)
            if unroll > 1:
                with b.range(length, start=length // unroll * unroll, name="k") as k:
                    step(runs, tap, k)
        for key, place in places.items():
            b.store(sums, place, totals[key].get())

    wide = tiling.panels_at_once(rows)
    with b.range(panels // wide, name="group") as group:
        tile(group * wide, wide)
    if wide > 1:
        with b.range(panels, start=panels // wide * wide, name="panel") as panel:
            tile(panel, 1)
    return b.function
