"""The gradients of operators that move elements: each moves them back."""

from tensorkiln import dtypes, ops
from tensorkiln.graph import Node
from tensorkiln.ops.gradients.reductions import is_zero, through_products, without_zeros
from tensorkiln.ops.gradients.reverse import differentiates
from tensorkiln.ops.reductions import Combiner
from tensorkiln.symbolic import Dim, maximum, may_stretch


@differentiates(ops.RESHAPE, ops.COPY, ops.REQUIRE, ops.DETACH, ops.ROUND_BLOCKS)
def same_elements(node: Node, g: Node, position: int) -> Node:
    return g


@differentiates(ops.ROWWISE)
def rowwise(node: Node, g: Node, position: int) -> Node:
    return ops.full(node.inputs[1].shape, 0, g.dtype) if position else g


@differentiates(ops.TRANSPOSE)
def transpose(node: Node, g: Node, position: int) -> Node:
    return ops.transpose(g, map(node.attrs["order"].index, range(node.rank)))


@differentiates(ops.BROADCAST)
def broadcast(node: Node, g: Node, position: int) -> Node:
    """A size that may turn out to be 1 is split into its number of copies, and itself."""
    shape: list[Dim] = []
    copies = []
    for size, target in zip(node.inputs[0].shape, node.shape, strict=True):
        if size == target or (size != 1 and not may_stretch(size, target)):
            shape.append(target)
        else:
            copies.append(len(shape))
            shape += [target] if size == 1 else [target // maximum(size, 1), size]
    return ops.reduce(ops.reshape(g, shape), "add", copies)


def spaced(x: Node, axis: int, step: int) -> Node:
    """Each element along the axis is followed by `step - 1` zeros."""
    if step == 1:
        return x
    column = ops.unsqueeze(x, [axis + 1])
    padded = ops.pad(column, [(0, step - 1 if a == axis + 1 else 0) for a in range(column.rank)])
    return ops.reshape(padded, ops.with_size(x.shape, axis, x.shape[axis] * step))


@differentiates(ops.SLICE)
def strided_slice(node: Node, g: Node, position: int) -> Node:
    margins = []
    for axis, size in enumerate(node.inputs[0].shape):
        first, step, count = node.attrs["starts"][axis], node.attrs["steps"][axis], node.shape[axis]
        if step < 0:
            g, first = ops.flip(g, axis), first + (count - 1) * step
        g = g if count == 1 else spaced(g, axis, abs(step))
        margins.append((first, size - first - g.shape[axis]))
    return ops.pad_or_crop(g, margins)


@differentiates(ops.PAD)
def pad(node: Node, g: Node, position: int) -> Node:
    for axis, (before, _) in enumerate(node.attrs["pads"]):
        g = ops.narrow(g, axis, before, node.inputs[0].shape[axis])
    return g


@differentiates(ops.CONCAT)
def concat(node: Node, g: Node, position: int) -> Node:
    axis = node.attrs["axis"]
    start = sum(piece.shape[axis] for piece in node.inputs[:position])
    return ops.narrow(g, axis, start, node.inputs[position].shape[axis])


@differentiates(ops.MAY_ALIAS)
def may_alias(node: Node, g: Node, position: int) -> Node:
    return ops.full(node.inputs[1].shape, 0, g.dtype) if position else g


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
