"""Ways to share a loop nest out among tasks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tensorkiln.abi import THREADS
from tensorkiln.kernels.indexing import split
from tensorkiln.loops import Builder
from tensorkiln.symbolic import Dim, Shape, ceil_div, maximum, minimum, product

# Elements in a task of simple work: a microsecond or two, beside which claiming it costs little.
GRAIN = 8192
# With this many, it hardly matters that one thread gets a task more than another.
MANY_TASKS_PER_THREAD = 8


def share(b: Builder, total: Dim, parts: Dim, part: Dim) -> tuple[Dim, Dim]:
    """The start and the length of one of `parts` nearly equal pieces."""
    if parts == 1:
        return 0, total
    start = b.let("start", part * total // parts)
    return start, b.let("length", (part + 1) * total // parts - start)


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


def evened(parts: Dim, others: Dim) -> Dim:
    """At least `parts`, so that `parts * others` tasks divide among the threads if they are few."""
    are_few = 1 - minimum(parts * others // (MANY_TASKS_PER_THREAD * THREADS), 1)
    are_uneven = minimum(others % THREADS, 1)
    return parts + are_few * are_uneven * (-parts % THREADS)
