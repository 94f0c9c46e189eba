"""The template that writes updates into a tensor, in place."""

from tensorkiln.backends.cpu.context import CpuContext
from tensorkiln.backends.cpu.elementwise import Walk
from tensorkiln.backends.kernels.context import Schedule
from tensorkiln.backends.kernels.row_operations import scatter_all
from tensorkiln.symbolic import product


def scatter(k: CpuContext) -> Schedule:
    """Tasks divide the axes that aren't indexed. Each takes all the indices, in order."""
    node = k.anchor
    _, updates, *indices = node.inputs
    first = node.attrs["axis"]
    picked = range(first, first + indices[0].rank)
    free = [axis for axis, size in enumerate(updates.shape) if axis not in picked and size != 1]
    vector = [axis for axis in free[-1:] if axis >= picked.stop]
    lanes = k.target.lanes(node.dtype)
    walk = Walk(updates.shape, free[: len(free) - len(vector)], vector, lanes, indices[0].size)
    for positions in walk.steps(k):
        scatter_all(k, positions)
    return Schedule(walk.tasks, cost=product(updates.shape) * len(k.group.nodes))
