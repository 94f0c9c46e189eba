"""The gradients of gather and scatter."""

from tensorkiln import dtypes, ops
from tensorkiln.graph import Node
from tensorkiln.ops.gradients.reductions import is_zero, through_products, without_zeros
from tensorkiln.ops.gradients.reverse import differentiates
from tensorkiln.ops.reductions import Combiner


@differentiates(ops.GATHER)
def gather(node: Node, g: Node, position: int) -> Node:
    data, *indices = node.inputs
    return ops.scatter(ops.full(data.shape, 0, g.dtype), indices, g, node.attrs["axis"], "add")


@differentiates(ops.SCATTER)
def scatter(node: Node, g: Node, position: int) -> Node:
    """An element that is overwritten gets no gradient, whether it was there or is an update."""
    data, updates, *indices = node.inputs
    axis, combine = node.attrs["axis"], node.attrs["combine"]

    def picked(values: Node) -> Node:
        return ops.gather(values, indices, axis)

    def spread(values: Node) -> Node:
        return picked(values) if position else values

    def combined(a: Node, b: Node, combine: Combiner | None) -> Node:
        return ops.scatter(a, indices, b, axis, combine)

    if combine is None and position == 0:
        return combined(g, ops.constant(0, g.dtype), None)
    if combine is None:
        return picked(g) if indices[0].size == 1 else ops.where(_is_last_write(node), picked(g), 0)
    if combine == "add":
        return spread(g)
    if combine == "mul":
        products = combined(without_zeros(data), without_zeros(updates), "mul")
        zeros = combined(is_zero(data), is_zero(updates), "add")
        return through_products(node.inputs[position], g, products, zeros, spread)
    ties = [ops.cast(ops.equal(*pair), g.dtype) for pair in ((data, node), (updates, picked(node)))]
    return ties[position] * spread(g / combined(ties[0], ties[1], "add"))


def _is_last_write(node: Node) -> Node:
    """Each write puts its own number in its place, and then looks whether that is still there."""
    data, updates, *indices = node.inputs
    axis, shape = node.attrs["axis"], indices[0].shape
    numbers = ops.reshape(ops.iota(indices[0].size), shape)
    places = ops.full(data.shape[axis : axis + len(indices)], 0, dtypes.int64)
    is_last = ops.equal(ops.gather(ops.scatter(places, indices, numbers), indices), numbers)
    return ops.reshape(is_last, shape + (1,) * (updates.rank - axis - len(shape)))
