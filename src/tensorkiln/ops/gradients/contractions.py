"""The gradients of convolution, matmul and attention, which are contractions again."""

from dataclasses import replace

from tensorkiln import ops
from tensorkiln.graph import Node
from tensorkiln.ops import Window
from tensorkiln.ops.gradients.reverse import differentiates, gradients
from tensorkiln.ops.nn.attention import weights_of
from tensorkiln.symbolic import Shape, product


@differentiates(ops.CONV)
def conv(node: Node, g: Node, position: int) -> Node:
    x, weights = node.inputs
    window = ops.window_of(node)
    if position == 0:
        return _by_input(x, weights, g, trimmed(window, x, g))
    if all(isinstance(size, int) for size in g.shape[2:]) and 0 not in g.shape[2:]:
        return _by_weights(x, weights.shape, g, window)
    return _by_weights_of_any_image(x, weights.shape, g, window)


def trimmed(window: Window, x: Node, y: Node) -> Window:
    """With the padding that the last window reaches, which is negative if it stops inside `x`."""
    last = window.source([n - 1 for n in y.shape[2:]], [n - 1 for n in window.sizes])
    axes = zip(window.pads, last, x.shape[2:], strict=True)
    return replace(window, pads=tuple((before, end + 1 - size) for (before, _), end, size in axes))


def seen_by(tap: Shape, padded: Node, window: Window, counts: Shape) -> Node:
    """What one tap reads of a padded input, at each of the output's positions."""
    for axis, (k, count) in enumerate(zip(tap, counts, strict=True)):
        start = k * window.dilations[axis]
        padded = ops.narrow(padded, 2 + axis, start, count, window.strides[axis])
    return padded


def _by_input(x: Node, weights: Node, g: Node, window: Window) -> Node:
    groups, outputs, *rest = weights.shape
    assert isinstance(groups, int)
    return ops.conv_transpose(g, ops.reshape(weights, (groups * outputs, *rest)), window, groups)


def _by_weights(x: Node, shape: Shape, g: Node, window: Window) -> Node:
    """The gradient slides over the input as a kernel, so strides and dilations change places.

    So do the batch and the channels, since it is the batch that is summed over.
    """
    groups, outputs, inputs, *kernel = shape
    batch, spatial = x.shape[0], range(3, x.rank + 1)

    def slide(image: Node, weights: Node) -> Node:
        y = ops.CONV(
            image, weights, strides=window.dilations, dilations=window.strides, pads=window.pads
        )
        for axis, size in enumerate(kernel, 2):
            y = ops.narrow(y, axis, 0, size)
        return y

    if (outputs, inputs) == (1, 1) and isinstance(batch, int) and batch:
        # Each image's channels stay apart, which keeps a depthwise convolution depthwise.
        image = ops.reshape(x, (1, batch * groups, *x.shape[2:]))
        each = slide(image, ops.reshape(g, (batch * groups, 1, 1, *g.shape[2:])))
        return ops.reduce(ops.reshape(each, (batch, groups, *kernel)), "add", [0])
    x = ops.transpose(ops.reshape(x, (batch, groups, inputs, *x.shape[2:])), (2, 1, 0, *spatial))
    g = ops.transpose(ops.reshape(g, (batch, groups, outputs, *g.shape[2:])), (1, 2, 0, *spatial))
    y = slide(ops.reshape(x, (inputs, groups * batch, *x.shape[3:])), g)
    return ops.transpose(y, (1, 0, *range(2, y.rank)))


def _by_weights_of_any_image(x: Node, shape: Shape, g: Node, window: Window) -> Node:
    """A kernel's size must be fixed. So here the patches are copied out, for a matmul."""
    groups, outputs, inputs, *kernel = shape
    batch, pixels, taps = x.shape[0], product(g.shape[2:]), product(kernel)
    padded = ops.pad(x, ((0, 0), (0, 0), *window.pads))
    views = (seen_by(tap, padded, window, g.shape[2:]) for tap in window.taps)
    patches = ops.concat([ops.reshape(v, (batch, groups, inputs, 1, pixels)) for v in views], 3)
    patches = ops.transpose(patches, (1, 0, 4, 2, 3))
    g = ops.transpose(ops.reshape(g, (batch, groups, outputs, pixels)), (1, 2, 0, 3))
    return ops.MATMUL(
        ops.reshape(g, (groups, outputs, batch * pixels)),
        ops.reshape(patches, (groups, batch * pixels, inputs * taps)),
    )


@differentiates(ops.MATMUL)
def matmul(node: Node, g: Node, position: int) -> Node:
    a, b = node.inputs
    if position == 0:
        return ops.MATMUL(g, ops.swap_last(b))
    if b.rank == 2:  # it served every row of the batch
        a, g = (ops.reshape(x, (product(x.shape[:-1]), x.shape[-1])) for x in (a, g))
    if b.op is ops.TRANSPOSE and b.attrs["order"][-1] != b.rank - 1:
        # A layer's weights come transposed. This way their gradient is made as they lie in memory.
        return ops.swap_last(ops.MATMUL(ops.swap_last(g), a))
    return ops.MATMUL(ops.swap_last(a), g)


@differentiates(ops.ATTENTION)
def attention(node: Node, g: Node, position: int) -> Node:
    """The scores are computed again. Simplifying merges what the operands' gradients share."""
    operands = [ops.detach(x) for x in node.inputs]
    spelled_out = ops.MATMUL(weights_of(node, operands), operands[2])
    (result,) = gradients([spelled_out], [g], [operands[position]])
    return result or ops.full(operands[position].shape, 0, g.dtype)
