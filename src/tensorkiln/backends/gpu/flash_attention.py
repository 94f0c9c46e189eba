"""The attention template. Scores exist for one tile at a time, in registers and shared memory.

A group takes some queries of one head, and goes through the keys with a running maximum and sum
for each. If the model does anything to the softmax's result, the sums have to be known first, and
the scores are made twice.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce

from tensorkiln import dtypes
from tensorkiln.backends.gpu.block_reduce import Teams
from tensorkiln.backends.gpu.shared_tiles import SIDE, Operand, Tile
from tensorkiln.backends.gpu.tile_sizes import Corner, TileChoice, clamped
from tensorkiln.backends.kernels import math
from tensorkiln.backends.kernels.context import Context
from tensorkiln.backends.kernels.kernel import Schedule
from tensorkiln.graph import Region
from tensorkiln.loops import Value
from tensorkiln.symbolic import Dim, minimum, product

ROW_TEAMS = Teams(SIDE)  # the threads that hold one row of a tile


def attention(k: Context) -> Schedule:
    node = k.anchor
    *batch, length, width = node.shape
    depth, kv_length = node.inputs[1].shape[-2:]
    # The weights of a large tile only fit in shared memory if they are narrow.
    sizes = [64] if node.dtype.itemsize == 4 else []
    board = k.b.shared(node.dtype, max([SIDE, *sizes]) ** 2)
    tiling = TileChoice(k, tuple(batch), length, width, sizes)
    tiling.emit(lambda tile, corner: _Queries(k, tile, corner, board).attend())
    return Schedule(tiling.tasks, flops=2 * product(batch) * length * kv_length * (depth + width))


class _Queries:
    def __init__(self, k: Context, tile: Tile, corner: Corner, board: Value) -> None:
        self.k, self.b, self.tile, self.corner, self.board = k, k.b, tile, corner, board
        self.node, self.kv_length = k.anchor, k.anchor.inputs[1].shape[-1]
        self.lowest = k.b.constant(dtypes.lowest(self.node.dtype), self.node.dtype)
        self.peaks = [k.b.variable(self.lowest) for _ in range(tile.cells)]
        self.totals = [k.b.variable(k.b.constant(0, self.node.dtype)) for _ in range(tile.cells)]
        self.results = tile.new_sums(self.node.dtype)

    def attend(self) -> None:
        weight: Region = self.node.attrs["weight"]
        if weight.is_identity:
            self._in_one_pass()
        else:
            self._in_two_passes(weight)
        self.corner.finish(self.tile, self.results, lambda *place: (*self.corner.item, *place))

    def _in_one_pass(self) -> None:
        with self._each_block() as (first, scores):
            for cell, row in enumerate(scores):
                powers, shrinkage = self._take_in(cell, row)
                for result in self.results[cell]:
                    result.set(result.get() * shrinkage)
                self._post(cell, powers)
            self._add_values(first)
        with self.b.when(self.b.below(0, self.kv_length)):
            for results, scale in zip(self.results, self._scales(), strict=True):
                for result in results:
                    result.set(result.get() * scale)

    def _in_two_passes(self, weight: Region) -> None:
        with self._each_block() as (_, scores):
            for cell, row in enumerate(scores):
                self._take_in(cell, row)
        scales = self._scales()
        with self._each_block() as (first, scores):
            for cell, row in enumerate(scores):
                shares = [x * scales[cell] for x in self._powers(row, self.peaks[cell].get())]
                self._post(cell, self._applied(weight, shares, cell, first))
            self._add_values(first)

    @contextmanager
    def _each_block(self) -> Iterator[tuple[Dim, list[list[Value]]]]:
        """Loop over blocks of keys. Gives the first key, and this thread's scores by row."""
        k, b, tile, head = self.k, self.b, self.tile, self.corner.item
        queries, keys = self.node.inputs[:2]
        with b.range(self.kv_length, step=tile.size, name="key") as first:
            products = tile.new_sums(self.node.dtype)
            tile.multiply(
                Operand(lambda i, n: k.load(queries, (*head, self.corner.row(i), n)), True),
                Operand(lambda j, n: k.load(keys, (*head, n, self._key(first + j))), True),
                queries.shape[-1],
                products,
            )
            exist = [b.below(first + tile.column(n), self.kv_length) for n in range(tile.cells)]
            scores = []
            for cell, vectors in enumerate(products):
                raw = tile.scalars([vector.get() for vector in vectors])
                row = self._applied(self.node.attrs["score"], raw, cell, first)
                scores.append(
                    [b.select(*pair, self.lowest) for pair in zip(exist, row, strict=True)]
                )
            yield first, scores

    def _key(self, number: Dim) -> Dim:
        return clamped(self.k, number, self.kv_length)

    def _applied(self, region: Region, row: list[Value], cell: int, first: Dim) -> list[Value]:
        query, extras = (
            (*self.corner.item, self.corner.row(self.tile.row(cell))),
            self.node.inputs[3:],
        )
        keys = (self._key(first + self.tile.column(n)) for n in range(len(row)))
        return [
            self.k.elements().apply(region, value, extras, (*query, key))
            for value, key in zip(row, keys, strict=True)
        ]

    def _powers(self, scores: list[Value], peak: Value) -> list[Value]:
        """A row may have been masked so far, and must then not take -inf from -inf."""
        shift = self.b.select(peak.equals(self.lowest), 0, peak)
        return [math.exp_of_negative(score - shift) for score in scores]

    def _take_in(self, cell: int, scores: list[Value]) -> tuple[list[Value], Value]:
        """Update a row's maximum and sum. Gives the scores' powers, and how the old ones shrink."""

        def higher(a: Value, c: Value) -> Value:
            return self.b.apply("max", a, c)  # it drops a NaN in `a`, which still reaches the sum

        old = self.peaks[cell].get()
        mine = reduce(lambda peak, score: higher(score, peak), scores, old)
        peak = ROW_TEAMS.total(mine, higher, self.tile.thread, self.k.target.wave)
        shrinkage, *powers = self._powers([old, *scores], peak)
        self.peaks[cell].set(peak)
        self.totals[cell].set(sum(powers, self.totals[cell].get() * shrinkage))
        return powers, shrinkage

    def _scales(self) -> list[Value]:
        thread, wave = self.tile.thread, self.k.target.wave
        return [1 / ROW_TEAMS.total(x.get(), Value.__add__, thread, wave) for x in self.totals]

    def _post(self, cell: int, weights: list[Value]) -> None:
        for n, weight in enumerate(weights):
            self.b.store(
                self.board, self.tile.row(cell) * self.tile.size + self.tile.column(n), weight
            )

    def _add_values(self, first: Dim) -> None:
        k, b, corner, values = self.k, self.b, self.corner, self.node.inputs[2]
        b.barrier()
        self.tile.multiply(
            Operand(lambda i, n: b.load(self.board, i * self.tile.size + n), True),
            Operand(
                lambda j, n: k.load(values, (*corner.item, first + n, corner.column(j))), False
            ),
            b.let("count", minimum(self.kv_length - first, self.tile.size)),
            self.results,
        )
