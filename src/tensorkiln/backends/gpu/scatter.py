"""The template that writes updates into a tensor. Those for one place take effect in order."""

from collections.abc import Sequence

from tensorkiln import dtypes
from tensorkiln.backends.gpu.grid import GROUP, groups_for, index_at, positions_of_thread, thread_of
from tensorkiln.backends.kernels.context import Context, Schedule
from tensorkiln.backends.kernels.row_operations import scatter_all, update_at
from tensorkiln.backends.kernels.scalar_functions import SCALARS
from tensorkiln.graph import unflatten
from tensorkiln.symbolic import minimum, product, prove_at_most

# An index that picks no more elements than this can't keep even one wave busy.
NARROW = 16


def scatter(k: Context) -> Schedule:
    """Threads divide the axes that aren't indexed. Each takes all the indices, in order."""
    _, updates, index, *_ = k.anchor.inputs
    first = k.anchor.attrs["axis"]
    free = [*range(first), *range(first + index.rank, updates.rank)]
    width = product(updates.shape[axis] for axis in free)
    if prove_at_most(width, NARROW) and not prove_at_most(index.size, NARROW):
        _in_batches(k, free)
        return Schedule(width)
    with positions_of_thread(k, updates.shape, free) as positions:
        scatter_all(k, positions)
    return Schedule(groups_for(updates.shape, free))


def _in_batches(k: Context, free: Sequence[int]) -> None:
    """Groups divide the `free` axes, and take the indices a batch at a time, one for each thread.

    Of a batch's threads that have the same place, the first makes the updates of them all.
    """
    b, thread, output, combine = k.b, thread_of(k.b), k.output.pointer, k.anchor.attrs["combine"]
    _, updates, index, *_ = k.anchor.inputs
    positions = index_at(k.task, updates.shape, free)
    places, values = b.shared(dtypes.int64, GROUP), b.shared(output.dtype, GROUP)
    with b.range(index.size, step=GROUP, name="batch") as first:
        count = b.let("count", minimum(index.size - first, GROUP))
        with b.when(b.below(thread, count)):
            number = b.let("number", first + thread, limit=index.size)
            place, value = update_at(k, positions, unflatten(number, index.shape))
            b.store(places, thread, b.index(place))
            b.store(values, thread, value)
        b.barrier()
        with b.when(b.below(thread, count)):
            mine, is_first = b.load(places, thread), b.variable(b.constant(True, dtypes.bool_))
            with b.range(thread, name="earlier") as other:
                is_first.set(is_first.get() & b.load(places, other).differs(mine))
            with b.when(is_first.get()):
                place = b.let("place", mine)
                result = b.variable(b.load(output, place) if combine else b.load(values, thread))
                with (
                    b.range(count, start=thread, name="later") as other,
                    b.when(b.load(places, other).equals(mine)),
                ):
                    value = b.load(values, other)
                    result.set(SCALARS[combine](result.get(), value) if combine else value)
                b.store(output, place, result.get())
        b.barrier()
