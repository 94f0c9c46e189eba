"""The template for attention over a paged key/value cache, which it reads where it lies.

A task takes a register tile of queries: a few neighbouring tokens, in heads that share their keys.
A score is one chain of multiply-adds along the features, and a result one along the positions, so
a token has the same bits in a prompt as when it is decoded alone.
"""

from collections.abc import Sequence
from functools import partial

from tensorkiln import dtypes
from tensorkiln.backends.cpu.blocking import paged_tile
from tensorkiln.backends.cpu.context import CpuContext
from tensorkiln.backends.cpu.simd import Total, VectorStep, sweep
from tensorkiln.backends.kernels import math
from tensorkiln.backends.kernels.context import Schedule
from tensorkiln.backends.kernels.decoding import widened
from tensorkiln.backends.kernels.index_maps import split
from tensorkiln.graph import Node
from tensorkiln.loops import Value
from tensorkiln.ops import PAGE_TOKENS
from tensorkiln.symbolic import Dim, ceil_div, hint, minimum

FLOAT = dtypes.float32
MAX_VECTORS = 4  # across a tile
PAGES_AHEAD = 4  # the processor can't foresee which page is next


def paged_attention(k: CpuContext) -> Schedule:
    b, (keys, _, queries, page_table, sequences, *_) = k.b, k.anchor.inputs
    tokens, heads, depth = queries.shape
    shape = paged_tile(k.target, hint(heads // keys.shape[1]), PAGE_TOKENS)
    grid = heads // shape.heads, ceil_div(tokens, shape.tokens)
    head_tile, token_tile = split(b, k.task, grid)
    first, memory = token_tile * shape.tokens, _Scratch(k, shape.tokens * shape.heads)
    tile_heads = [head_tile * shape.heads + n for n in range(shape.heads)]
    mode = b.swap_float_mode("flush")

    is_whole = b.constant(False, dtypes.bool_)
    if shape.tokens > 1:
        members = [minimum(first + n, tokens - 1) for n in range(shape.tokens)]
        leader, *others = (k.load(sequences, (b.let("token", x, limit=tokens),)) for x in members)
        is_whole = b.below(first + shape.tokens - 1, tokens)
        for other in others:
            is_whole &= other.equals(leader)
        with b.when(is_whole):
            together = [b.let("token", first + n, limit=tokens) for n in range(shape.tokens)]
            _Tile(k, memory, together, tile_heads, shape.sums).attend()
    with b.when(~is_whole), b.range(minimum(first + shape.tokens, tokens), start=first) as token:
        _Tile(k, memory, [b.let("token", token, limit=tokens)], tile_heads, shape.sums).attend()

    b.swap_float_mode(mode)
    flops = 4 * queries.size * page_table.shape[1] * PAGE_TOKENS  # at most
    return Schedule(grid[0] * grid[1], cost=flops // 4 + 64 * tokens * heads * depth, flops=flops)


class _Scratch:
    def __init__(self, k: CpuContext, rows: int) -> None:
        depth, pages = k.anchor.shape[2], k.anchor.inputs[3].shape[1] + MAX_VECTORS
        self.stride = pages * PAGE_TOKENS
        self.queries = k.scratch(FLOAT, rows * depth)
        self.results = k.scratch(FLOAT, rows * depth)
        self.scores = k.scratch(FLOAT, rows * self.stride)
        self.pages = k.scratch(dtypes.int64, pages + PAGES_AHEAD)


class _Tile:
    """Its rows are each head of each token. Positions count from the first page that it reads."""

    def __init__(
        self,
        k: CpuContext,
        memory: _Scratch,
        tokens: Sequence[Dim],
        heads: Sequence[Dim],
        sums: int,
    ) -> None:
        self.k, self.b, self.memory, self.tokens, self.heads = k, k.b, memory, tokens, heads
        self.keys, self.values, self.queries, self.table, *self.spans = k.anchor.inputs
        self.rows, self.depth = len(tokens) * len(heads), hint(k.anchor.shape[2])
        self.vectors = min(sums // self.rows, MAX_VECTORS)
        self.group = heads[0] // hint(k.anchor.shape[1] // self.keys.shape[1])

    def attend(self) -> None:
        k, b, memory, lanes = self.k, self.b, self.memory, self.k.target.lanes(FLOAT)
        starts, stops = (self._positions(x) for x in self.spans[1:])
        low, high = starts[0], stops[0]
        for start, stop in zip(starts[1:], stops[1:], strict=True):
            low, high = b.apply("min", low, start), b.apply("max", high, stop)
        high = b.apply("max", high, low)
        skipped = b.let("skipped", low / PAGE_TOKENS)
        origin = b.index(skipped * PAGE_TOKENS)
        span = b.let("low", low - origin), b.let("high", high - origin)
        pages = b.let("pages", b.select(high > low, ceil_div(span[1], PAGE_TOKENS), 0))
        self._find_pages(skipped, pages)

        with b.range(len(self.tokens)) as token, b.range(len(self.heads)) as head:
            for step in sweep(b, self.depth, lanes):
                element = k.load(self.queries, (*self._index(token, head), step.position))
                b.store(
                    memory.queries, self._row(token, head) * self.depth + step.position, element
                )
        self._score(pages)
        shares = [
            self._softmax(number, pages, start - origin, stop - origin)
            for number, (start, stop) in enumerate(zip(starts, stops, strict=True))
        ]
        self._mix(pages, span, [share for of_token in shares for share in of_token])
        with b.range(len(self.tokens)) as token, b.range(len(self.heads)) as head:
            for step in sweep(b, self.depth, lanes):
                result = b.load(memory.results, self._row(token, head) * self.depth + step.position)
                k.finish((*self._index(token, head), step.position), result)

    def _row(self, token: Dim, head: Dim) -> Dim:
        return token * len(self.heads) + head

    def _index(self, token: Dim, head: Dim) -> tuple[Dim, Dim]:
        limit = self.queries.shape[0]
        return self.b.let("token", self.tokens[0] + token, limit=limit), self.heads[0] + head

    def _positions(self, bounds: Node) -> list[Value]:
        b, most = self.b, self.table.shape[1] * PAGE_TOKENS
        given = (b.convert(self.k.load(bounds, (token,)), dtypes.int64) for token in self.tokens)
        return [b.apply("min", b.apply("max", x, 0), most) for x in given]

    def _find_pages(self, skipped: Dim, pages: Dim) -> None:
        """The last page also stands in for those that a tile or a prefetch reaches beyond it."""
        k, b, (sequences, width) = self.k, self.b, self.table.shape
        row = k.elements().checked(k.anchor, k.load(self.spans[0], self.tokens[:1]), sequences)
        with b.when(b.below(0, pages)), b.range(pages + MAX_VECTORS + PAGES_AHEAD) as number:
            column = b.let("column", skipped + minimum(number, pages - 1), limit=width)
            wanted = k.load(self.table, (row, column))
            page = k.elements().checked(k.anchor, wanted, self.keys.shape[0])
            b.store(self.memory.pages, number, b.index(page))

    def _page(self, pool: Node, number: Dim) -> Value:
        page = self.b.let("page", self.b.load(self.memory.pages, number), limit=pool.shape[0])
        return self.k.locate(pool, (page, self.group, 0, 0))

    def _read(self, page: Value, start: Dim, count: int) -> Value:
        stored = self.b.load(page, self.b.lanes(start, count))
        return stored if stored.dtype == FLOAT else widened(stored, "float16", FLOAT)

    def _scores_at(self, row: Dim, page: Dim) -> Dim:
        return row * self.memory.stride + self.b.lanes(page * PAGE_TOKENS, PAGE_TOKENS)

    def _score(self, pages: Dim) -> None:
        b, memory, across = self.b, self.memory, range(self.vectors)
        with b.range(pages, step=self.vectors, name="page") as first:
            starts = [self._page(self.keys, first + n) for n in across]
            upcoming = [self._page(self.keys, first + n + PAGES_AHEAD) for n in across]
            zero = b.constant(0, FLOAT, PAGE_TOKENS)
            totals = [[b.variable(zero) for _ in across] for _ in range(self.rows)]
            with b.range(self.depth, name="feature") as feature:
                lines = [self._read(x, feature * PAGE_TOKENS, PAGE_TOKENS) for x in starts]
                for start in upcoming if len(self.tokens) == 1 else ():
                    b.prefetch(start, feature * PAGE_TOKENS)
                for row, mine in enumerate(totals):
                    factor = b.load(memory.queries, row * self.depth + feature)
                    for total, line in zip(mine, lines, strict=True):
                        total.set(b.fma(factor, line, total.get()))
            for row, mine in enumerate(totals):
                for n, total in enumerate(mine):
                    b.store(memory.scores, self._scores_at(row, first + n), total.get())

    def _softmax(self, token: int, pages: Dim, start: Value, stop: Value) -> list[Value]:
        """Leaves each score's power in its place, and gives the factor for each head's."""
        b, scores, attrs = self.b, self.memory.scores, self.k.anchor.attrs
        rows = [self._row(token, head) for head in range(len(self.heads))]
        lowest, whole = b.constant(dtypes.lowest(FLOAT), FLOAT), VectorStep(0, PAGE_TOKENS)
        slots = b.constant(tuple(range(PAGE_TOKENS)), dtypes.int32, PAGE_TOKENS)

        peaks = [Total(partial(b.apply, "max"), lowest, [PAGE_TOKENS]) for _ in rows]
        with b.range(pages, name="page") as page:
            place = slots + b.convert(b.index(page * PAGE_TOKENS), dtypes.int32)
            is_seen = (place >= b.convert(start, dtypes.int32)) & (
                place < b.convert(stop, dtypes.int32)
            )
            for row, peak in zip(rows, peaks, strict=True):
                score = b.load(scores, self._scores_at(row, page)) * attrs["scale"]
                if cap := attrs["softcap"]:
                    score = math.tanh(score / cap) * cap
                score = b.select(is_seen, score, lowest)
                b.store(scores, self._scores_at(row, page), score)
                peak.add(whole, score)

        highest = [b.select(start < stop, peak.result(), 0) for peak in peaks]
        totals = [Total(Value.__add__, b.constant(0, FLOAT), [PAGE_TOKENS]) for _ in rows]
        with b.range(pages, name="page") as page:
            for row, top, total in zip(rows, highest, totals, strict=True):
                power = math.exp_of_negative(b.load(scores, self._scores_at(row, page)) - top)
                b.store(scores, self._scores_at(row, page), power)
                total.add(whole, power)
        return [b.select(start < stop, 1 / total.result(), 0) for total in totals]

    def _mix(self, pages: Dim, span: tuple[Dim, Dim], shares: Sequence[Value]) -> None:
        step = self.vectors * PAGE_TOKENS
        if self.depth >= step:
            with self.b.range(self.depth // step * step, step=step, name="feature") as first:
                self._mix_features(pages, span, shares, first, step)
        if rest := self.depth % step:
            self._mix_features(pages, span, shares, self.depth - rest, rest)

    def _mix_features(
        self, pages: Dim, span: tuple[Dim, Dim], shares: Sequence[Value], first: Dim, count: int
    ) -> None:
        b, memory = self.b, self.memory
        pieces = [(n, min(PAGE_TOKENS, count - n)) for n in range(0, count, PAGE_TOKENS)]
        totals = [[b.variable(b.constant(0, FLOAT, n)) for _, n in pieces] for _ in shares]
        with b.range(pages, name="page") as page:
            start, upcoming = (self._page(self.values, page + n) for n in (0, PAGES_AHEAD // 2))
            before = page * PAGE_TOKENS
            low = b.let("slot", b.apply("max", span[0] - before, 0))
            slots = b.let("slots", b.apply("min", span[1] - before, PAGE_TOKENS) - low)
            weights = [
                b.offset(memory.scores, n * memory.stride + before) for n in range(self.rows)
            ]
            with b.range(low + slots, start=low, name="slot") as slot:
                line = slot * self.depth + first
                vectors = [self._read(start, line + n, lanes) for n, lanes in pieces]
                for n, _ in pieces[:: 4 // start.dtype.itemsize] if len(self.tokens) == 1 else ():
                    b.prefetch(upcoming, line + n)
                for own, mine in zip(weights, totals, strict=True):
                    weight = b.load(own, slot)
                    for total, vector in zip(mine, vectors, strict=True):
                        total.set(b.fma(weight, vector, total.get()))
        for row, (mine, share) in enumerate(zip(totals, shares, strict=True)):
            for total, (n, lanes) in zip(mine, pieces, strict=True):
                place = b.lanes(row * self.depth + first + n, lanes)
                b.store(memory.results, place, total.get() * share)
