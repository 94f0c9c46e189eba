"""Normalizations."""

from collections.abc import Sequence
from typing import Any, Literal

from tensorkiln import dtypes, ops
from tensorkiln.dtypes import DType
from tensorkiln.frontend.onnx.element_types import dtype_of
from tensorkiln.frontend.onnx.operators.common import check_float, check_rank
from tensorkiln.frontend.onnx.operators.registry import Ints, converts, forwards_attributes
from tensorkiln.graph import Node
from tensorkiln.ops.nn import norms
from tensorkiln.ops.type_rules import check
from tensorkiln.symbolic import product


def _stash_dtype(stash_type: int) -> DType:
    """Some exporters write 0 for "no special precision"."""
    return dtype_of(stash_type) if stash_type else dtypes.float32


def _stashed(x: Node, stash_type: int) -> Node:
    """`stash_type` is the least precision for the statistics. More is never given up."""
    check_float(x)
    return ops.cast(x, dtypes.float64) if _stash_dtype(stash_type) == dtypes.float64 else x


def _batch_norm(
    x: Node,
    operands: Sequence[Node],
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Sequence[Node]:
    """Without `spatial`, which opset 9 dropped, every position has statistics of its own.

    Training also gives the running statistics, and the batch's mean and reciprocal deviation.
    """
    check_rank(x, at_least=1)
    shape, (mean, variance) = x.shape, operands[2:]
    x = ops.unsqueeze(x, [1]) if x.rank == 1 else x  # a vector has one channel
    gain, shift, center, spread = (
        norms.per_channel(each, x) if spatial else ops.reshape(each, x.shape[1:])
        for each in (ops.cast(values, x.dtype) for values in operands)
    )
    if not training_mode:
        # With constant statistics both terms fold, which leaves one multiply-add.
        factor = gain / ops.sqrt(spread + epsilon)
        return [ops.reshape(x * factor + (shift - center * factor), shape)]

    def typed_like(running: Node, current: Node) -> Node:
        return ops.cast(ops.reshape(current, running.shape), running.dtype)

    def updated(running: Node, current: Node) -> Node:
        return running * momentum + typed_like(running, current) * (1 - momentum)

    axes = norms.batch_axes(x) if spatial else (0,)
    normal, center, reciprocal = norms.standardize(x, axes, epsilon)
    spread = ops.mean((x - center) * (x - center), axes)
    return (
        ops.reshape(normal * gain + shift, shape),
        updated(mean, center),
        updated(variance, spread),
        typed_like(mean, center),
        typed_like(variance, reciprocal),
    )


@converts("BatchNormalization")
@forwards_attributes(_batch_norm)
def batch_norm_by_outputs(
    x: Node,
    scale: Node,
    bias: Node,
    mean: Node,
    variance: Node,
    *,
    output_count: int,
    **attributes: Any,
) -> Sequence[Node]:
    """Before opset 14, a node trains if it has outputs for the statistics."""
    if output_count > 1:
        attributes["training_mode"] = 1
    return _batch_norm(x, (scale, bias, mean, variance), **attributes)


@converts("BatchNormalization", since=14)
@forwards_attributes(_batch_norm)
def batch_norm(
    x: Node, scale: Node, bias: Node, mean: Node, variance: Node, **attributes: Any
) -> Sequence[Node]:
    return _batch_norm(x, (scale, bias, mean, variance), **attributes)[:3]


@converts("InstanceNormalization")
def instance_norm(x: Node, scale: Node, bias: Node, *, epsilon: float = 1e-5) -> Node:
    check_rank(x, at_least=3)
    normal, _, _ = norms.standardize(x, range(2, x.rank), epsilon)
    return norms.affine_by_channel(normal, scale, bias)


@converts("GroupNormalization")
def group_norm_scaling_groups(
    x: Node, scale: Node, bias: Node, *, num_groups: int, epsilon: float = 1e-5
) -> Node:
    normal = norms.standardize_groups(x, num_groups, epsilon)
    return ops.reshape(norms.affine_by_channel(normal, scale, bias), x.shape)


@converts("GroupNormalization", since=21)
def group_norm(
    x: Node, scale: Node, bias: Node, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Node:
    normal = norms.standardize_groups(_stashed(x, stash_type), num_groups, epsilon)
    normal = ops.cast(ops.reshape(normal, x.shape), x.dtype)
    return norms.affine_by_channel(normal, scale, bias)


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
    normal, *statistics = norms.standardize(_stashed(x, stash_type), axes, epsilon)
    y = norms.affine(ops.cast(normal, x.dtype), scale, bias)
    return y, *(ops.cast(each, _stash_dtype(stash_type)) for each in statistics)


@converts("RMSNormalization")
def rms_norm(
    x: Node, scale: Node, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Node:
    axes = range(ops.normalize_axis(axis, x.rank), x.rank)
    normal = norms.divide_by_rms(_stashed(x, stash_type), axes, epsilon)
    return norms.affine(ops.cast(normal, scale.dtype), scale)


@converts("MeanVarianceNormalization")
def mean_variance_norm_by_flags(
    x: Node, *, across_channels: int = 0, axes: Ints = (), normalize_variance: int = 1
) -> Node:
    """The experimental operator. As in ONNX Runtime, the statistics span the batch."""
    axes = axes or tuple(axis for axis in range(x.rank) if across_channels or axis != 1)
    return mean_variance_norm(x, axes=axes) if normalize_variance else x - ops.mean(x, axes)


@converts("MeanVarianceNormalization", since=9)
def mean_variance_norm(x: Node, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9) -> Node:
    """Unlike the other norms, this operator adds its epsilon after taking the root."""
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
