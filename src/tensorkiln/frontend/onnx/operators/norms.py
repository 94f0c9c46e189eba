"""Normalizations."""

from collections.abc import Sequence
from typing import Literal

from tensorkiln import dtypes, ops
from tensorkiln.frontend.onnx.element_types import dtype_of
from tensorkiln.frontend.onnx.operators.common import along, check_float, check_rank, like
from tensorkiln.frontend.onnx.operators.registry import Ints, converts
from tensorkiln.graph import Node
from tensorkiln.ops.rules import check
from tensorkiln.symbolic import product


def _per_channel(x: Node, values: Node) -> Node:
    return along(ops.reshape(values, [x.shape[1]]), 1, x.rank)


def _stashed(x: Node, stash_type: int) -> Node:
    """`stash_type` is the least precision for the statistics. More is never given up."""
    check_float(x)
    return ops.cast(x, dtypes.float64) if dtype_of(stash_type) == dtypes.float64 else x


@converts("BatchNormalization")
def batch_norm(
    x: Node,
    scale: Node,
    bias: Node,
    mean: Node,
    variance: Node,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Sequence[Node]:
    """Without `spatial`, which only opset 7 has, every position has statistics of its own."""
    check_rank(x, at_least=2)
    operands = (ops.cast(values, x.dtype) for values in (scale, bias, mean, variance))
    gain, shift, center, spread = (
        _per_channel(x, each) if spatial else ops.reshape(each, x.shape[1:]) for each in operands
    )
    if not training_mode:
        # With constant statistics both terms fold, and then merge into a convolution's weights.
        factor = gain / ops.sqrt(spread + epsilon)
        return [x * factor + (shift - center * factor)]

    def updated(running: Node, current: Node) -> Node:
        current = ops.cast(ops.reshape(current, running.shape), running.dtype)
        return running * momentum + current * (1 - momentum)

    axes = (0, *range(2, x.rank))
    normal, center, _ = ops.standardize(x, axes, epsilon)
    spread = ops.mean((x - center) * (x - center), axes)
    return normal * gain + shift, updated(mean, center), updated(variance, spread)


@converts("InstanceNormalization")
def instance_norm(x: Node, scale: Node, bias: Node, *, epsilon: float = 1e-5) -> Node:
    check_rank(x, at_least=3)
    normal, _, _ = ops.standardize(x, range(2, x.rank), epsilon)
    return normal * _per_channel(x, scale) + _per_channel(x, bias)


def _standardize_groups(x: Node, groups: int, epsilon: float) -> Node:
    """The result is (batch, groups, everything else)."""
    check_rank(x, at_least=2)
    check(groups > 0, f"there can't be {groups} groups")
    grouped = ops.reshape(x, (x.shape[0], groups, x.shape[1] // groups * product(x.shape[2:])))
    return ops.standardize(grouped, [2], epsilon)[0]


@converts("GroupNormalization")
def group_norm_scaling_groups(
    x: Node, scale: Node, bias: Node, *, num_groups: int, epsilon: float = 1e-5
) -> Node:
    normal = _standardize_groups(x, num_groups, epsilon)
    return ops.reshape(normal * _per_channel(normal, scale) + _per_channel(normal, bias), x.shape)


@converts("GroupNormalization", since=21)
def group_norm(
    x: Node, scale: Node, bias: Node, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Node:
    normal = _standardize_groups(_stashed(x, stash_type), num_groups, epsilon)
    normal = ops.cast(ops.reshape(normal, x.shape), x.dtype)
    return normal * _per_channel(x, scale) + _per_channel(x, bias)


@converts("LayerNormalization")
def layer_norm(
    x: Node,
    scale: Node,
    bias: Node | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Sequence[Node]:
    axes = range(ops.normalize_axis(axis, x.rank), x.rank)
    normal, *statistics = ops.standardize(_stashed(x, stash_type), axes, epsilon)
    y = ops.cast(normal, x.dtype) * like(x, scale)
    y = y if bias is None else y + like(x, bias)
    return y, *(ops.cast(each, dtype_of(stash_type)) for each in statistics)


@converts("RMSNormalization")
def rms_norm(
    x: Node, scale: Node, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Node:
    axes = range(ops.normalize_axis(axis, x.rank), x.rank)
    normal = ops.divide_by_rms(_stashed(x, stash_type), axes, epsilon)
    return ops.cast(normal, scale.dtype) * like(x, scale)


@converts("MeanVarianceNormalization")
def mean_variance_norm(x: Node, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9) -> Node:
    """Unlike the others, this one adds its epsilon after taking the root."""
    axes = axes or tuple(range(x.rank))
    offset = x - ops.mean(x, axes)
    return offset / (ops.sqrt(ops.mean(offset * offset, axes)) + epsilon)


@converts("LpNormalization")
def lp_norm(x: Node, *, axis: int = -1, p: Literal[1, 2] = 2) -> Node:
    check_float(x)
    total = ops.reduce(ops.absolute(x) if p == 1 else x * x, "add", [axis])
    norm = total if p == 1 else ops.sqrt(total)
    return ops.where(ops.equal(norm, 0), 0, x / norm)


@converts("LRN")
def local_response_norm(
    x: Node, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Node:
    check_float(x)
    check_rank(x, at_least=2)
    check(size > 0, f"its size can't be {size}")
    # Seen as the rows of a one-channel image, neighbouring channels can be pooled.
    squares = ops.reshape(x * x, (x.shape[0], 1, x.shape[1], product(x.shape[2:])))
    pads = (((size - 1) // 2, size // 2), (0, 0))
    sums = ops.pool(squares, "add", sizes=(size, 1), strides=(1, 1), dilations=(1, 1), pads=pads)
    return x * ops.power(bias + alpha / size * ops.reshape(sums, x.shape), -beta)
