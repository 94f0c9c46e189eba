"""The template that writes updates into a tensor, in place."""

from tensorkiln.kernels.common import scatter_all
from tensorkiln.kernels.context import Context
from tensorkiln.kernels.cpu.maps import Walk
from tensorkiln.kernels.kernel import Schedule
from tensorkiln.symbolic import product


def scatter(k: Context) -> Schedule:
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
