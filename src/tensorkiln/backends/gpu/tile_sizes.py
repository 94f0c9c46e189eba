"""Cuts a batch of matrices into tiles, one for each group, of a size that suits each run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tensorkiln.backends.gpu.grid import pinned_here
from tensorkiln.backends.gpu.shared_tiles import SHARED_ELEMENTS, SIDE, Tile
from tensorkiln.backends.kernels.context import Context
from tensorkiln.backends.kernels.index_maps import split
from tensorkiln.loops import Value, Variable
from tensorkiln.symbolic import Dim, Shape, ceil_div, minimum, product

# A larger tile is more efficient, but only pays if there are this many to keep the GPU busy.
MIN_TILES = {128: 256, 64: 32}


class TileChoice:
    """A run takes the first of the `sizes` that suits it, or else the smallest tile."""

    def __init__(
        self, k: Context, batch: Shape, rows: Dim, columns: Dim, sizes: Sequence[int]
    ) -> None:
        self.k, self.batch, self.rows, self.columns = k, batch, rows, columns
        flags: dict[int, Dim] = {}  # each is 1 in a run that takes its size, and 0 in any other
        is_open: Dim = 1
        for size in sizes:
            are_enough = minimum(product(self._grid(size)) // MIN_TILES[size], 1)
            suits = minimum(are_enough, minimum(rows, columns) // (size // 2))
            flags[size], is_open = minimum(is_open, suits), minimum(is_open, 1 - suits)
        self._flags = {size: x for size, x in (flags | {SIDE: is_open}).items() if x != 0}

    def _grid(self, size: int) -> Shape:
        return (*self.batch, ceil_div(self.rows, size), ceil_div(self.columns, size))

    @property
    def tasks(self) -> Dim:
        return sum(flag * product(self._grid(size)) for size, flag in self._flags.items())

    def emit(self, work: Callable[[Tile, "Corner"], None]) -> None:
        b = self.k.b
        shared = b.shared(self.k.anchor.dtype, SHARED_ELEMENTS)
        for size, flag in self._flags.items():
            with b.when(b.below(0, flag)):
                task = b.let("task", pinned_here(b, b.index(self.k.task)))
                *item, row, column = split(b, task, self._grid(size))
                work(Tile(b, size, shared), Corner(self, tuple(item), row * size, column * size))


@dataclass(frozen=True)
class Corner:
    """Where a tile lies. Its lines beyond the matrix repeat the last one, and are thrown away."""

    tiling: TileChoice
    item: Shape
    top: Dim
    left: Dim

    def row(self, i: Dim) -> Dim:
        return clamped(self.tiling.k, self.top + i, self.tiling.rows)

    def column(self, j: Dim) -> Dim:
        return clamped(self.tiling.k, self.left + j, self.tiling.columns)

    def finish(
        self, tile: Tile, sums: list[list[Variable]], index: Callable[[Dim, Dim], Sequence[Dim]]
    ) -> None:
        """`index` gives the anchor's, for a row and a column."""
        k, rows, columns = self.tiling.k, self.tiling.rows, self.tiling.columns

        def finish(i: Dim, j: Dim, total: Value) -> None:
            with k.b.when(k.b.below(self.top + i, rows) & k.b.below(self.left + j, columns)):
                k.finish(index(self.row(i), self.column(j)), total)

        tile.drain(sums, finish)


def clamped(k: Context, position: Dim, limit: Dim) -> Dim:
    return k.b.let("line", minimum(position, limit - 1), limit=limit)
