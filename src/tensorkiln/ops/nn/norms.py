"""Normalizations. Where channels matter, the input is (batch, channels, ...)."""

from collections.abc import Sequence

from tensorkiln.graph import Node
from tensorkiln.ops.composites import mean
from tensorkiln.ops.elementwise import sqrt
from tensorkiln.ops.markers import detach
from tensorkiln.ops.movement import broadcast_to, reshape, with_size
from tensorkiln.ops.reductions import reduce
from tensorkiln.ops.sources import dims
from tensorkiln.ops.type_rules import check
from tensorkiln.symbolic import maximum, product


def standardize(x: Node, axes: Sequence[int], epsilon: float) -> tuple[Node, Node, Node]:
    """The heart of every norm: `(x - mean) / deviation`, the mean, and `1 / deviation`.

    The variance is taken about the mean, so values far from zero lose no digits.
    """
    center = mean(x, axes)
    offset = x - center
    scale = 1 / sqrt(mean(offset * offset, axes) + epsilon)
    return offset * scale, center, scale


def inverse_rms(x: Node, axes: Sequence[int], epsilon: float) -> Node:
    return 1 / sqrt(mean(x * x, axes) + epsilon)


def divide_by_rms(x: Node, axes: Sequence[int], epsilon: float) -> Node:
    return x * inverse_rms(x, axes, epsilon)


def standardize_groups(x: Node, groups: int, epsilon: float) -> Node:
    """Group norm without its weights. The result is (batch, groups, everything else)."""
    check(x.rank >= 2 and groups > 0, f"{x.type} can't have {groups} groups")
    grouped = reshape(x, (x.shape[0], groups, x.shape[1] // groups * product(x.shape[2:])))
    return standardize(grouped, [2], epsilon)[0]


def per_channel(values: Node, x: Node, axis: int = 1) -> Node:
    """One value for each channel of `x`, shaped to broadcast against it."""
    return reshape(values, with_size((1,) * x.rank, axis, x.shape[axis]))


def affine(x: Node, weight: Node | None, bias: Node | None = None) -> Node:
    """`x * weight + bias`. Each may stretch to the shape of `x`, but must not stretch `x`."""
    x = x if weight is None else x * broadcast_to(weight, x.shape)
    return x if bias is None else x + broadcast_to(bias, x.shape)


def affine_by_channel(x: Node, weight: Node | None, bias: Node | None, axis: int = 1) -> Node:
    return affine(x, weight and per_channel(weight, x, axis), bias and per_channel(bias, x, axis))


def batch_axes(x: Node) -> tuple[int, ...]:
    """The axes that batch norm's statistics span: all but the channels."""
    check(x.rank >= 2, f"expected (batch, channels, ...), not {x.type}")
    return (0, *range(2, x.rank))


def training_batch_norm(x: Node, weight: Node | None, bias: Node | None, epsilon: float) -> Node:
    """`x` gets the gradient `gain * (g - mean(g) - normal * mean(g * normal))`.

    The stand-in says so with the very sums that the bias and the weight need, so they are shared.
    """
    axes = batch_axes(x)
    normal, _, gain = standardize(detach(x), axes, epsilon)
    y = affine_by_channel(normal, weight, bias)
    scaled = x * (gain if weight is None else gain * per_channel(detach(weight), x))
    share = -1 / dims(product(x.shape[axis] for axis in axes), x.dtype)
    along_ones, along_normal = (reduce(z, "add", axes) * share for z in (scaled, scaled * normal))
    return detach(y, y + scaled + along_ones + normal * along_normal)


def batch_mean(x: Node) -> Node:
    return mean(x, batch_axes(x))


def unbiased_batch_variance(x: Node) -> Node:
    offset, count = x - batch_mean(x), product(x.shape[axis] for axis in batch_axes(x))
    check(count != 1, "training needs more than one value for each channel")
    return reduce(offset * offset, "add", batch_axes(x)) / dims(maximum(count - 1, 1), x.dtype)
