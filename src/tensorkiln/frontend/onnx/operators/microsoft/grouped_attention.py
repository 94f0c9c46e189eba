"""Attention and rotary embeddings as they are in exported language models."""

import functools
import math
from collections.abc import Sequence
from typing import Literal

from tensorkiln import dtypes, ops
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontend.onnx.operators.attention import (
    merge_heads,
    rotary_embedding,
    rotated,
    scaled_products,
    share_heads,
    split_heads,
    visible,
)
from tensorkiln.frontend.onnx.operators.common import along, as_scalar
from tensorkiln.frontend.onnx.operators.microsoft.attention import features
from tensorkiln.frontend.onnx.operators.microsoft.fused import biased
from tensorkiln.frontend.onnx.operators.registry import converts
from tensorkiln.graph import Node
from tensorkiln.ops.rules import check
from tensorkiln.symbolic import Dim, maximum


@converts("com.microsoft.RotaryEmbedding")
def rotary(
    x: Node,
    positions: Node,
    cos: Node,
    sin: Node,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Node:
    """A lone position is that of the first token. ONNX Runtime makes no use of `scale`."""
    check(x.rank in (3, 4) and cos.rank == 2, "it needs 3 or 4 dimensions, and tables with 2")
    if positions.rank < 2:
        steps = ops.unsqueeze(ops.iota(x.shape[-2]), [0])
        positions = ops.cast(as_scalar(positions), dtypes.int64) + steps
    if x.rank == 3 and not num_heads:
        size = 2 * cos.shape[1]
        heads = ops.reshape(x, (*x.shape[:2], x.shape[2] // maximum(size, 1), size))
        heads = ops.transpose(heads, (0, 2, 1, 3))
        return merge_heads(rotary(heads, positions, cos, sin, interleaved=interleaved))
    return rotary_embedding(
        x,
        cos,
        sin,
        positions,
        interleaved=interleaved,
        num_heads=num_heads,
        rotary_embedding_dim=rotary_embedding_dim,
    )


def _appended(past: Node | None, new: Node, starts: Node, total: Dim) -> Node:
    """A cache with `new` at each sequence's start, and zeros after it. It grows only if it must."""
    batch, heads, length, size = new.shape
    room = total if past is None else maximum(split_heads(past, 0).shape[2], total)
    shape = (batch, heads, room, size)
    offset = ops.positions(shape, 2) - starts
    index = ops.reshape(ops.clip(offset, 0, ops.dims(length - 1)), (batch, room))
    rows = ops.gather(ops.transpose(new, (0, 2, 1, 3)), [ops.positions(index.shape, 0), index])
    y = ops.where(ops.less(offset, ops.dims(length)), ops.transpose(rows, (0, 2, 1, 3)), 0)
    if past is None:
        return ops.where(ops.less(offset, 0), 0, y)
    old = ops.pad(past, [(0, 0), (0, 0), (0, room - past.shape[2]), (0, 0)])
    return ops.where(ops.less(offset, 0), ops.broadcast_to(old, shape), y)


def _positions(given: Node | None, starts: Node, length: Dim, total: Dim) -> Node:
    """Of the new tokens. In a first prompt, they count up from the first that is given."""
    steps = ops.iota(length)
    if given is None:
        return ops.minimum(starts + steps, ops.dims(total - 1))  # padding must stay in the table
    first = ops.narrow(ops.reshape(given, [given.size]), 0, 0, 1)
    return ops.where(ops.equal(ops.dims(length), ops.dims(total)), first + steps, given)


def _one_more(x: Node, axis: int) -> Node:
    return ops.pad(x, [(0, int(each == axis)) for each in range(x.rank)])


@converts("com.microsoft.GroupQueryAttention")
def group_query_attention(
    queries: Node,
    keys: Node | None,
    values: Node | None,
    past_keys: Node | None,
    past_values: Node | None,
    last_positions: Node,
    total_length: Node,
    cos: Node | None = None,
    sin: Node | None = None,
    positions: Node | None = None,
    bias: Node | None = None,
    sinks: Node | None = None,
    key_scale: Node | None = None,
    value_scale: Node | None = None,
    query_norm: Node | None = None,
    key_norm: Node | None = None,
    query_counts: Node | None = None,
    *,
    causal: Literal[0, 1] = 1,
    do_rotary: int = 0,
    k_quant_type: Literal["NONE"] = "NONE",
    kv_cache_bit_width: Literal[0] = 0,
    kv_num_heads: int,
    local_window_size: int = -1,
    num_heads: int,
    qk_norm_epsilon: float = 1e-6,
    qk_output: Literal[0, 1, 2] = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: Literal[0] = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: Literal["NONE"] = "NONE",
) -> Sequence[Node]:
    """Sequences are padded on the right, so each has its own place for the new tokens."""
    if key_scale or value_scale or query_norm or key_norm:
        raise UnsupportedError("GroupQueryAttention with a quantized cache or normalized heads")
    check(queries.rank == 3, f"the queries must have 3 dimensions, not {queries.rank}")
    check(min(num_heads, kv_num_heads) > 0, "the numbers of heads must be positive")
    check((keys is None) == (values is None), "keys and values must come together")
    check((past_keys is None) == (past_values is None), "past keys and values must come together")
    if keys is None or values is None:
        size = queries.shape[2] // (num_heads + 2 * kv_num_heads)
        sizes = [heads * size for heads in (num_heads, kv_num_heads, kv_num_heads)]
        queries, keys, values = features(queries, sizes)
    queries = split_heads(queries, num_heads)
    keys, values = split_heads(keys, kv_num_heads), split_heads(values, kv_num_heads)
    batch, _, length, _ = queries.shape

    def per_sequence(x: Node) -> Node:
        return ops.reshape(ops.cast(x, dtypes.int64), (batch, 1, 1, 1))

    [total] = ops.measure(as_scalar(total_length), low=0, origin="total_sequence_length")
    counts = per_sequence(last_positions) + 1
    added = ops.dims(length) if query_counts is None else per_sequence(query_counts)
    starts = ops.maximum(counts - added, 0)

    if do_rotary:
        if cos is None or sin is None:
            raise ModelError("do_rotary needs the tables of cosines and sines")
        check(cos.rank == 2, "the table of cosines must be a matrix")
        positions = _positions(positions, ops.reshape(starts, (batch, 1)), length, total)
        queries, keys = (
            rotated(x, cos, sin, positions, rotary_interleaved, 2 * cos.shape[1])
            for x in (queries, keys)
        )

    present = (
        _appended(past_keys, keys, starts, total),
        _appended(past_values, values, starts, total),
    )
    keys, values = (ops.narrow(cache, 2, 0, total) for cache in present)
    bias = bias and ops.narrow(bias, -1, 0, total)
    if sinks is None and smooth_softmax == 1:
        sinks = ops.constant([0], queries.dtype)
    if sinks is not None:
        # A sink is the score of one more key, whose value is zero.
        keys, values, bias = _one_more(keys, 2), _one_more(values, 2), bias and _one_more(bias, 3)

    scores = scaled_products(queries, share_heads(keys, num_heads), scale or None)
    scores = biased(softcap * ops.tanh(scores / softcap) if softcap > 0 else scores, bias)
    reach = (local_window_size - 1, 0 if causal else -1)
    is_seen = functools.reduce(ops.bit_and, visible(scores.shape, starts, reach, counts))
    hidden = ops.constant(-math.inf, scores.dtype)
    if sinks is not None:
        is_key = ops.less(ops.positions(scores.shape, 3), ops.dims(total))
        hidden = ops.where(is_key, hidden, along(sinks, 1, 4))
    weights = ops.softmax(ops.where(is_seen, scores, hidden), -1)
    y = merge_heads(ops.matmul(weights, share_heads(values, num_heads)))
    stage = weights if qk_output == 2 else ops.where(is_seen, scores, 0)
    return y, *present, ops.narrow(stage, 3, 0, total)
