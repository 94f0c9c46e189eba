"""Attention as it is in optimized encoders and in older decoders."""

from collections.abc import Sequence
from typing import Any, Literal

from tensorkiln import ops
from tensorkiln.errors import UnsupportedError
from tensorkiln.frontend.onnx.operators.attention import merge_heads, split_heads
from tensorkiln.frontend.onnx.operators.common import along, as_scalar, check_rank
from tensorkiln.frontend.onnx.operators.microsoft.fused import biased
from tensorkiln.frontend.onnx.operators.microsoft.quantized import matmul_to_float
from tensorkiln.frontend.onnx.operators.registry import Ints, converts, forwards_attributes
from tensorkiln.graph import Node
from tensorkiln.ops.nn.attention import Attended, Visibility, as_bias, attend
from tensorkiln.ops.type_rules import check
from tensorkiln.symbolic import Dim, Shape

USUAL_PENALTY = -10000.0  # for a key that the mask hides


def features(x: Node, sizes: Sequence[Dim]) -> list[Node]:
    """The last axis, cut into pieces of these sizes."""
    check_rank(x, at_least=1)
    x = ops.reshape(x, (*x.shape[:-1], sum(sizes)))
    return [ops.narrow(x, -1, sum(sizes[:n]), size) for n, size in enumerate(sizes)]


def _unstacked(x: Node, axis: int, count: int) -> list[Node]:
    x = ops.reshape(x, ops.with_size(x.shape, axis, count))
    return [ops.squeeze(ops.narrow(x, axis, n, 1), [axis]) for n in range(count)]


def _is_kept(mask: Node, shape: Shape) -> Node:
    """Which keys a mask in any of its forms leaves, to broadcast against scores of `shape`."""
    batch, _, length, total = shape
    if mask.rank == 1:
        # Where each sequence ends. If there are twice as many numbers, the rest are the starts.
        ends = along(ops.narrow(mask, 0, 0, batch), 0, 4)
        rest = along(ops.narrow(ops.pad(mask, [(0, batch)]), 0, batch, batch), 0, 4)
        starts = ops.where(ops.equal(ops.dims(mask.size), ops.dims(2 * batch)), rest, 0)
        key = ops.cast(ops.positions(shape, 3), mask.dtype)
        return ops.bit_and(ops.less_equal(starts, key), ops.less(key, ends))
    check(2 <= mask.rank <= 4, f"a mask can't have {mask.rank} dimensions")
    if mask.rank == 4:  # a square for the longest sequence
        return ops.less(0, ops.narrow(ops.narrow(mask, 2, total - length, length), 3, 0, total))
    return ops.less(0, ops.unsqueeze(mask, [1, 2] if mask.rank == 2 else [1]))


def _attended(
    queries: Node,
    keys: Node,
    values: Node,
    mask: Node | None,
    bias: Node | None,
    causal_from: Dim | None,
    penalty: float,
    scale: float,
) -> Attended:
    shape, dtype = (*queries.shape[:3], keys.shape[2]), queries.dtype
    biases, visibility = [bias] if bias else [], Visibility()
    if mask is not None:
        biases.append(ops.where(_is_kept(mask, shape), ops.constant(0, dtype), penalty))
    if causal_from is not None:
        visibility = Visibility(causal=True, starts=causal_from)
        if shape[3] != causal_from + shape[2]:  # even then, the last query sees every key
            is_last = ops.equal(ops.positions(shape, 2), ops.dims(shape[2] - 1))
            biases.append(as_bias(ops.bit_or(visibility.mask(shape), is_last), dtype))
            visibility = Visibility()
    return attend(queries, keys, values, visibility, scale=scale or None, biases=biases)


def _self_attention(
    projections: Sequence[Node],
    mask: Node | None,
    past: Node | None,
    bias: Node | None,
    *,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = USUAL_PENALTY,
    num_heads: int,
    past_present_share_buffer: Literal[0] = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Sequence[Node]:
    queries, keys, values = (split_heads(x, num_heads) for x in projections)
    seen: Dim = 0
    if past is not None:
        check(past.rank == 5, f"the past must have 5 dimensions, not {past.rank}")
        past_keys, past_values = _unstacked(past, 0, 2)
        keys, values = ops.concat([past_keys, keys], 2), ops.concat([past_values, values], 2)
        seen = past.shape[3]
    causal_from = seen if unidirectional else None
    attended = _attended(queries, keys, values, mask, bias, causal_from, mask_filter_value, scale)
    if keys.shape != values.shape:
        return [merge_heads(attended.result)]
    present = ops.concat([ops.unsqueeze(keys, [0]), ops.unsqueeze(values, [0])], 0)
    return merge_heads(attended.result), present


@converts("com.microsoft.Attention")
@forwards_attributes(_self_attention)
def attention(
    x: Node,
    weights: Node,
    bias: Node | None = None,
    mask: Node | None = None,
    past: Node | None = None,
    score_bias: Node | None = None,
    past_length: Node | None = None,
    *,
    qkv_hidden_sizes: Ints = (),
    rotary_embedding_dim: int = 0,
    **attributes: Any,
) -> Sequence[Node]:
    if past_length is not None:
        raise UnsupportedError("Attention with past_sequence_length")
    check(weights.rank == 2, "the weights must be a matrix")
    check(len(qkv_hidden_sizes) in (0, 3), "qkv_hidden_sizes must have three sizes")
    sizes = qkv_hidden_sizes or (weights.shape[1] // 3,) * 3
    projections = features(biased(ops.matmul(x, weights), bias), sizes)
    return _self_attention(projections, mask, past, score_bias, **attributes)


@converts("com.microsoft.QAttention")
@forwards_attributes(_self_attention)
def quantized_attention(
    x: Node,
    weights: Node,
    bias: Node,
    x_scale: Node,
    weight_scale: Node,
    mask: Node | None = None,
    x_zero: Node | None = None,
    weight_zero: Node | None = None,
    past: Node | None = None,
    **attributes: Any,
) -> Sequence[Node]:
    """Only the projection is quantized."""
    check(weights.rank == 2, "the weights must be a matrix")
    joined = matmul_to_float(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    projections = features(joined, (weights.shape[1] // 3,) * 3)
    return _self_attention(projections, mask, past, None, **attributes)


def _heads_of(
    queries: Node, keys: Node | None, values: Node | None, bias: Node | None, heads: int
) -> list[Node]:
    """Queries, keys and values, each (batch, heads, length, size), however they were packed."""
    if keys is None:
        check(queries.rank == 5, "without keys, the first input must hold all three")
        parts = [ops.transpose(x, (0, 2, 1, 3)) for x in _unstacked(queries, 3, 3)]
    elif values is None:
        check(keys.rank == 5, "without values, the second input must hold them too")
        parts = [queries, *(ops.transpose(x, (0, 2, 1, 3)) for x in _unstacked(keys, 3, 2))]
    else:
        parts = [queries, keys, values]
    parts = [split_heads(x, heads) for x in parts]
    if bias is None:
        return parts
    shifts = features(bias, [x.shape[1] * x.shape[3] for x in parts])
    # Keys and values that come split into heads are from a cache, and have their bias already.
    count = 1 if keys is not None and keys.rank == 4 else 3
    pairs = zip(parts[:count], shifts, strict=False)
    shifted = [x + ops.reshape(shift, (x.shape[1], 1, x.shape[3])) for x, shift in pairs]
    return shifted + parts[count:]


@converts("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    queries: Node,
    keys: Node | None = None,
    values: Node | None = None,
    bias: Node | None = None,
    mask: Node | None = None,
    score_bias: Node | None = None,
    past_keys: Node | None = None,
    past_values: Node | None = None,
    past_length: Node | None = None,
    beam_of_key: Node | None = None,
    *,
    mask_filter_value: float = USUAL_PENALTY,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Sequence[Node]:
    """With `past_length`, the past has room to spare, and the present has the same length."""
    check((past_keys is None) == (past_values is None), "past keys and values must come together")
    if beam_of_key is not None:
        raise UnsupportedError("MultiHeadAttention with cache_indirection")
    queries, keys, values = _heads_of(queries, keys, values, bias, num_heads)
    present = [keys, values]
    seen: Dim = 0
    if past_keys is not None and past_values is not None:
        seen = room = split_heads(past_keys, 0).shape[2]
        if past_length is not None:
            [seen] = ops.measure(as_scalar(past_length), low=0, origin="past_sequence_length")
        keys = ops.concat([ops.narrow(past_keys, 2, 0, seen), keys], 2)
        values = ops.concat([ops.narrow(past_values, 2, 0, seen), values], 2)
        present, used = [keys, values], keys.shape[2]
        if past_length is not None:
            spares = (ops.narrow(x, 2, used, room - used) for x in (past_keys, past_values))
            present = [ops.concat(pair, 2) for pair in zip(present, spares, strict=True)]
    causal_from = seen if unidirectional else None
    attended = _attended(
        queries, keys, values, mask, score_bias, causal_from, mask_filter_value, scale
    )
    return merge_heads(attended.result), *present, attended.scores
