"""The template that writes updates into a tensor, in place."""

from tensorkiln.backends.cpu.context import CpuContext
from tensorkiln.backends.cpu.elementwise import Walk
from tensorkiln.backends.kernels.context import Schedule
from tensorkiln.backends.kernels.index_maps import counted_axis
from tensorkiln.backends.kernels.row_operations import scatter_all
from tensorkiln.symbolic import product


def scatter(k: CpuContext) -> Schedule:
    """Tasks divide the axes that aren't indexed. Each takes all the indices, in order."""
    node = k.anchor
    _, updates, *indices = node.inputs
    first = node.attrs["axis"]
    # Updates at different places along an axis that an index only counts can't meet either.
    counted = set(map(counted_axis, indices))
    picked = [first + axis for axis in range(indices[0].rank) if axis not in counted]
    free = [axis for axis, size in enumerate(updates.shape) if axis not in picked and size != 1]
    vector = [axis for axis in free[-1:] if axis > max(picked, default=first - 1)]
    lanes, depth = k.target.lanes(node.dtype), product(updates.shape[axis] for axis in picked)
    walk = Walk(updates.shape, free[: len(free) - len(vector)], vector, lanes, depth)
    for positions in walk.steps(k):
        scatter_all(k, positions)
    return Schedule(walk.tasks, cost=product(updates.shape) * len(k.group.nodes))
