"""Normalizations, joined with the sums that come before them."""

from collections.abc import Sequence
from typing import Literal

from tensorkiln import dtypes, ops
from tensorkiln.frontend.onnx.element_types import dtype_of
from tensorkiln.frontend.onnx.operators import activations, norms
from tensorkiln.frontend.onnx.operators.common import check_float, check_rank
from tensorkiln.frontend.onnx.operators.microsoft.fused import biased
from tensorkiln.frontend.onnx.operators.registry import converts
from tensorkiln.frontend.onnx.operators.widening import narrowed, widened
from tensorkiln.graph import Node
from tensorkiln.ops.nn.norms import affine, inverse_rms
from tensorkiln.ops.type_rules import check


@converts("SimplifiedLayerNormalization")  # ONNX Runtime puts it in the default domain
def simplified_layer_norm(
    x: Node, scale: Node, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Node, Node]:
    check_float(x)
    axes = range(ops.normalize_axis(axis, x.rank), x.rank)
    factor = inverse_rms(x, axes, epsilon)
    y = affine(ops.cast(x * factor, scale.dtype), scale)
    return y, ops.cast(factor, dtype_of(stash_type or 1))


@converts("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    x: Node,
    skip: Node,
    scale: Node,
    shift: Node | None = None,
    bias: Node | None = None,
    *,
    epsilon: float = 1e-12,
) -> Sequence[Node]:
    total = biased(biased(x, bias), skip)
    return *norms.layer_norm(total, scale, shift, epsilon=epsilon), total


@converts("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_simplified_layer_norm(
    x: Node, skip: Node, scale: Node, bias: Node | None = None, *, epsilon: float = 1e-12
) -> Sequence[Node]:
    """Nothing is subtracted, so the mean that it reports is 0."""
    total = biased(biased(x, bias), skip)
    y, factor = simplified_layer_norm(total, scale, epsilon=epsilon)
    return y, ops.full(factor.shape, 0, factor.dtype), factor, total


@converts("com.microsoft.EmbedLayerNormalization")
def embed_layer_norm(
    ids: Node,
    segments: Node | None,
    word_table: Node,
    position_table: Node,
    segment_table: Node | None,
    scale: Node,
    shift: Node,
    mask: Node | None = None,
    positions: Node | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> Sequence[Node]:
    """Also gives the length of each sequence, and the sum. Only the rows it picks are widened."""
    check(ids.rank == 2, f"the ids must have 2 dimensions, not {ids.rank}")
    check((segments is None) == (segment_table is None), "segments and their table come together")
    total = widened(ops.gather(word_table, [ids]))
    for table, index in (
        (position_table, positions or ops.iota(ids.shape[1])),
        (segment_table, segments),
    ):
        if table is not None and index is not None:
            total = biased(total, widened(ops.gather(table, [index])))
    y = norms.layer_norm(total, widened(scale), widened(shift), epsilon=epsilon)[0]
    is_kept = ops.full(ids.shape, False, dtypes.bool_) if mask is None else ops.equal(mask, 1)
    lengths = ops.reduce(ops.cast(is_kept, dtypes.int32), "add", [1], keepdims=False)
    return narrowed(y, word_table.dtype), lengths, narrowed(total, word_table.dtype)


@converts("com.microsoft.GroupNorm")
def group_norm(
    x: Node,
    scale: Node,
    shift: Node,
    *,
    activation: Literal[0, 1],
    channels_last: int = 1,
    epsilon: float = 1e-5,
    groups: int,
) -> Node:
    x = channels_to_front(x) if channels_last else x
    y = norms.group_norm(x, scale, shift, num_groups=groups, epsilon=epsilon)
    y = activations.swish(y) if activation else y
    return channels_to_back(y) if channels_last else y


def channels_to_front(x: Node) -> Node:
    check_rank(x, at_least=2)
    return ops.transpose(x, (0, x.rank - 1, *range(1, x.rank - 1)))


def channels_to_back(x: Node) -> Node:
    return ops.transpose(x, (0, *range(2, x.rank), 1))
