"""The template that writes updates into a tensor, in place."""

from tensorkiln.kernels.context import Context
from tensorkiln.kernels.cpu.maps import Walk, as_index
from tensorkiln.kernels.cpu.tasks import nest
from tensorkiln.kernels.kernel import Schedule
from tensorkiln.kernels.scalars import SCALARS
from tensorkiln.symbolic import product


def scatter(k: Context) -> Schedule:
    """Tasks divide the axes that aren't indexed. Each takes all the indices, in order."""
    node, output = k.anchor, k.output
    _, updates, *indices = node.inputs
    first, combine = node.attrs["axis"], node.attrs["combine"]
    picked = range(first, first + indices[0].rank)
    free = [axis for axis, size in enumerate(updates.shape) if axis not in picked and size != 1]
    vector = [axis for axis in free[-1:] if axis >= picked.stop]
    lanes = k.target.lanes(node.dtype)
    walk = Walk(updates.shape, free[: len(free) - len(vector)], vector, lanes, indices[0].size)
    for positions in walk.steps(k):
        with nest(k.b, indices[0].shape) as pick:
            index = as_index(updates.rank, positions | dict(zip(picked, pick, strict=True)))
            elements = k.elements()
            place = output.offset(elements.picked(node, indices, index))
            value = elements.at(updates, index)
            if combine:
                value = SCALARS[combine](k.b.load(output.pointer, place), value)
            k.b.store(output.pointer, place, value)
    return Schedule(walk.tasks, cost=product(updates.shape) * len(k.group.nodes))
