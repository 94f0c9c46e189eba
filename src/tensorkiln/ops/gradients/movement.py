"""The gradients of operators that move elements: each moves them back."""

from tensorkiln import ops
from tensorkiln.graph import Node
from tensorkiln.ops.gradients.reverse import differentiates
from tensorkiln.symbolic import Dim, maximum, may_stretch


@differentiates(ops.RESHAPE, ops.COPY, ops.REQUIRE, ops.DETACH)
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
