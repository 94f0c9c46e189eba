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
from tensorkiln.backends.kernels.context import Context, Schedule
from tensorkiln.backends.kernels.row_operations import operands_of, visible_keys
from tensorkiln.graph import Node, Region
from tensorkiln.loops import Value
from tensorkiln.ops.attention import FARTHEST, reach_of
from tensorkiln.symbolic import Dim, maximum, minimum, product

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
        *_, self.extras, starts, lengths, sinks = operands_of(k)
        queries = (corner.row(tile.row(cell)) for cell in range(tile.cells))
        self.spans = [visible_keys(k, corner.item, query) for query in queries]
        self.first, self.stop = (
            self._keys_of_tile(starts, lengths) if starts and lengths else (0, self.kv_length)
        )
        if sinks:  # the first thread of each row's team counts it
            for peak, total in zip(self.peaks, self.totals, strict=True):
                peak.set(sink := k.load(sinks, corner.item))
                total.set(
                    k.b.select(k.b.below(tile.thread % SIDE, 1), self._powers([sink], sink)[0], 0)
                )

    def _keys_of_tile(self, starts: Node, lengths: Node) -> tuple[Dim, Dim]:
        """A range that holds all its queries' keys. Its blocks start where any other tile's do."""
        k, b, (back, ahead) = self.k, self.b, reach_of(**self.node.attrs)
        start = b.apply(
            "min", b.apply("max", k.load(starts, self.corner.item), -FARTHEST), FARTHEST
        )
        top = b.let("top", start + self.corner.top, low=-FARTHEST)
        stop = minimum(
            b.let("length", b.apply("max", k.load(lengths, self.corner.item), 0)), self.kv_length
        )
        stop = minimum(stop, maximum(top + self.tile.size + ahead, 0)) if ahead >= 0 else stop
        first = maximum(top - back, 0) // self.tile.size * self.tile.size if back >= 0 else 0
        return first, b.let("stop", stop, limit=self.kv_length + 1)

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
                self._post(cell, self._applied(weight, shares, cell, first, hidden=0))
            self._add_values(first)

    @contextmanager
    def _each_block(self) -> Iterator[tuple[Dim, list[list[Value]]]]:
        """Loop over blocks of keys. Gives the first key, and this thread's scores by row."""
        k, b, tile, head = self.k, self.b, self.tile, self.corner.item
        queries, keys = self.node.inputs[:2]
        with b.range(self.stop, start=self.first, step=tile.size, name="key") as first:
            products = tile.new_sums(self.node.dtype)
            tile.multiply(
                Operand(lambda i, n: k.load(queries, (*head, self.corner.row(i), n)), True),
                Operand(lambda j, n: k.load(keys, (*head, n, self._key(first + j))), True),
                queries.shape[-1],
                products,
            )
            rows = (tile.scalars([vector.get() for vector in vectors]) for vectors in products)
            score = self.node.attrs["score"]
            yield (
                first,
                [self._applied(score, x, n, first, self.lowest) for n, x in enumerate(rows)],
            )

    def _key(self, number: Dim) -> Dim:
        return clamped(self.k, number, self.kv_length)

    def _applied(
        self, region: Region, row: list[Value], cell: int, first: Dim, hidden: Value | int
    ) -> list[Value]:
        """A key that the query doesn't see gives `hidden`."""
        b, query, (low, high) = self.b, self.corner.row(self.tile.row(cell)), self.spans[cell]
        results = []
        for n, value in enumerate(row):
            key = first + self.tile.column(n)
            index = (*self.corner.item, query, self._key(key))
            is_seen = b.below(key, high) if low == 0 else b.below(key, high) & ~b.below(key, low)
            result = self.k.elements().apply(region, value, self.extras, index)
            results.append(b.select(is_seen, result, hidden))
        return results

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
        totals = (ROW_TEAMS.total(x.get(), Value.__add__, thread, wave) for x in self.totals)
        pairs = zip(totals, self.spans, strict=True)
        return [self.b.select(self.b.below(0, stop), 1 / total, 0) for total, (_, stop) in pairs]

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
            b.let("count", minimum(self.stop - first, self.tile.size)),
            self.results,
        )
