"""The heart of matmul, convolution and attention: a group multiplies a square tile.

Its threads stand in a square, and each keeps a smaller square of sums in registers. Slabs of both
operands pass through shared memory, and the next pair is fetched while one is multiplied.

Every sum is one chain of multiply-adds from the first element to the last, so a row's result
doesn't depend on the size of the tile, and hence not on the batch.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tensorkiln.backends.gpu.grid import GROUP, only_if, thread_of
from tensorkiln.dtypes import DType
from tensorkiln.loops import Builder, Value, Variable
from tensorkiln.symbolic import Dim, ceil_div

SIDE = 16  # of the square of threads
SLAB = 4 * GROUP  # elements, so that each thread fetches four of each operand
VECTOR = 4  # elements in one access to shared memory
UNROLL = 8
# Two pairs of slabs. Their lines are padded, so that a column lies across the banks.
SHARED_ELEMENTS = 4 * (SLAB + 64)


class Operand(NamedTuple):
    """`element(i, k)` is what line `i` of the tile, a row or a column, has at depth `k`."""

    element: Callable[[Dim, Dim], Value]
    lies_along_depth: bool  # whether neighbours in memory differ in `k`


class Tile:
    def __init__(self, b: Builder, size: int, shared: Value) -> None:
        self.b, self.size, self._shared, self.thread = b, size, shared, thread_of(b)
        self.cells = size // SIDE
        self.lanes = min(self.cells, VECTOR)
        self._slab_depth, self._pitch = SLAB // size, size + self.lanes

    def _line(self, place: Dim, cell: Dim) -> Dim:
        """A thread's cells come in runs of a vector, so neighbours read neighbouring vectors."""
        return (cell // self.lanes * SIDE + place) * self.lanes + cell % self.lanes

    def row(self, cell: int) -> Dim:
        return self._line(self.thread // SIDE, cell)

    def column(self, cell: int) -> Dim:
        return self._line(self.thread % SIDE, cell)

    def new_sums(self, dtype: DType) -> list[list[Variable]]:
        """For each of this thread's rows, its vectors."""
        zero, cells = self.b.constant(0, dtype, self.lanes), range(self.cells)
        return [[self.b.variable(zero) for _ in cells[:: self.lanes]] for _ in cells]

    def scalars(self, vectors: Sequence[Value]) -> list[Value]:
        return [self.b.extract(vector, lane) for vector in vectors for lane in range(self.lanes)]

    def multiply(
        self, left: Operand, right: Operand, depth: Dim, sums: list[list[Variable]]
    ) -> None:
        b, steps = self.b, ceil_div(depth, self._slab_depth)
        zero = b.constant(0, self._shared.dtype)
        places = [
            (side, operand, *place)
            for side, operand in enumerate((left, right))
            for place in self._places(operand)
        ]
        with b.range(steps + 1, name="step") as step:
            fetched = []
            for _, operand, line, level in places:
                position = step * self._slab_depth + level

                def element(operand: Operand = operand, i: Dim = line, k: Dim = position) -> Value:
                    return operand.element(i, b.let("k", k, limit=depth))

                fetched.append(only_if(b.below(position, depth), element, zero))
            with b.when(b.below(0, step)):
                self._add_slabs(step + 1, sums)
            for (side, _, line, level), value in zip(places, fetched, strict=True):
                b.store(self._slab(step, side), level * self._pitch + line, value)
            b.barrier()

    def _places(self, operand: Operand) -> Iterator[tuple[Dim, Dim]]:
        """The lines and the levels in a slab that this thread fetches."""
        for turn in range(SLAB // GROUP):
            position = turn * GROUP + self.thread
            if operand.lies_along_depth:
                yield position // self._slab_depth, position % self._slab_depth
            else:
                yield position % self.size, position // self.size

    def _slab(self, step: Dim, side: int) -> Value:
        return self.b.offset(self._shared, (step % 2 * 2 + side) * self._slab_depth * self._pitch)

    def _add_slabs(self, step: Dim, sums: list[list[Variable]]) -> None:
        b = self.b

        def vectors(side: int, level: Dim, line: Callable[[int], Dim]) -> list[Value]:
            starts = (level * self._pitch + line(n) for n in range(0, self.cells, self.lanes))
            return [b.load(self._slab(step, side), b.lanes(x, self.lanes)) for x in starts]

        with b.range(self._slab_depth, step=UNROLL, name="level") as first:
            for level in (first + n for n in range(UNROLL)):
                lefts, rights = vectors(0, level, self.row), vectors(1, level, self.column)
                for left, totals in zip(self.scalars(lefts), sums, strict=True):
                    for right, total in zip(rights, totals, strict=True):
                        total.set(b.fma(left, right, total.get()))

    def drain(self, sums: list[list[Variable]], finish: Callable[[Dim, Dim, Value], None]) -> None:
        """Finish each sum, given its row and column.

        They pass through shared memory, so the epilogue is emitted once, and its stores coalesce.
        """
        b = self.b
        with b.range(self.cells, name="cell") as cell:
            for number, totals in enumerate(sums):
                with b.when(b.index(cell).equals(number)):
                    for n, total in enumerate(totals):
                        start = self.thread // SIDE * self.size + self.column(n * self.lanes)
                        b.store(self._shared, b.lanes(start, self.lanes), total.get())
            b.barrier()
            with b.range(self.cells, name="turn") as turn:
                position = turn * GROUP + self.thread
                row = self._line(position // self.size, cell)
                finish(row, position % self.size, b.load(self._shared, position))
            b.barrier()
