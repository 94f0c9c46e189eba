"""Ways to cut a loop into pieces, for tasks or for caches."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from tensorkiln.backends.kernels.index_maps import split
from tensorkiln.loops import Builder
from tensorkiln.symbolic import Dim, Shape, ceil_div, maximum, minimum, product

# Elements in a task of simple work: a microsecond or two, beside which claiming it costs little.
GRAIN = 8192
# With this many, it hardly matters that one thread gets a task more than another.
MANY_TASKS_PER_THREAD = 8

# `Builder.let`, which computes a size once. A test that gives numbers needs no builder.
Let = Callable[[str, Dim], Dim]


class Piece(NamedTuple):
    start: Dim
    length: Dim

    @property
    def stop(self) -> Dim:
        return self.start + self.length


@dataclass(frozen=True)
class Partition:
    """`total` elements in `count` nearly equal pieces, each starting on a multiple of `unit`.

    No piece is longer than `capacity`, so that is what a piece's scratch memory must hold.
    """

    total: Dim
    count: Dim
    capacity: Dim
    unit: int = 1

    def piece(self, let: Let, number: Dim) -> Piece:
        if self.count == 1:
            return Piece(0, self.total)
        units = ceil_div(self.total, self.unit)
        first = let("first", number * units // self.count)
        length = let("length", (number + 1) * units // self.count - first)
        if self.unit == 1:
            return Piece(first, length)
        start = first * self.unit
        return Piece(start, minimum(start + length * self.unit, self.total) - start)


def rows_per_task(row_size: Dim) -> Dim:
    return maximum(GRAIN // maximum(row_size, 1), 1)


def count_tasks(shape: Sequence[Dim], row_size: Dim) -> Dim:
    return ceil_div(product(shape), rows_per_task(row_size))


@contextmanager
def rows_of_task(b: Builder, task: Dim, shape: Sequence[Dim], row_size: Dim) -> Iterator[Shape]:
    """Loop over the indices of `shape` that fall to a task. Each stands for `row_size` elements.

    The last axis gets a loop of its own, so that only its first index takes a division.
    """
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    if not axes:
        yield (0,) * len(shape)
        return
    last, length = axes[-1], shape[axes[-1]]
    first = b.let("first", task * rows_per_task(row_size))
    end = b.let("end", minimum(first + rows_per_task(row_size), product(shape)))
    lines = (first // length, ceil_div(end, length)) if len(axes) > 1 else (0, 1)
    with b.range(lines[1], start=lines[0], name="line") as line:
        outer = split(b, line, shape[:last])
        start, stop = maximum(first - line * length, 0), minimum(end - line * length, length)
        with b.range(stop, start=start, name="row") as row:
            yield (*outer, b.let("row", row, limit=length), *[0] * (len(shape) - last - 1))


def evened(parts: Dim, others: Dim, threads: Dim) -> Dim:
    """At least `parts`, so that `parts * others` tasks divide among the threads if they are few."""
    are_few = 1 - minimum(parts * others // (MANY_TASKS_PER_THREAD * threads), 1)
    are_uneven = minimum(others % threads, 1)
    return parts + are_few * are_uneven * (-parts % threads)
