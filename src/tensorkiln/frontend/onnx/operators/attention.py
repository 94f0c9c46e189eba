"""Attention and rotary embeddings."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from tensorkiln import dtypes, ops
from tensorkiln.frontend.onnx.element_types import code_of
from tensorkiln.frontend.onnx.operators.common import along, check_float, check_rank, like
from tensorkiln.frontend.onnx.operators.registry import converts
from tensorkiln.graph import Node
from tensorkiln.ops.nn.attention import Attended, Visibility, as_bias, attend, share_heads
from tensorkiln.ops.type_rules import check
from tensorkiln.symbolic import Dim


def split_heads(x: Node, heads: int) -> Node:
    """To (batch, heads, length, head size), from that or from (batch, length, features)."""
    if x.rank == 4:
        return x
    check(x.rank == 3 and heads > 0, "it needs 4 dimensions, or 3 and a number of heads")
    return ops.transpose(ops.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))


def merge_heads(x: Node) -> Node:
    batch, heads, length, size = x.shape
    return ops.reshape(ops.transpose(x, (0, 2, 1, 3)), (batch, length, heads * size))


def attend_by_heads(
    queries: Node, keys: Node, values: Node, *others: Any, **options: Any
) -> Attended:
    keys, values = (share_heads(x, queries.shape[1]) for x in (keys, values))
    return attend(queries, keys, values, *others, **options)


@converts("Attention")
def attention(
    queries: Node,
    keys: Node,
    values: Node,
    mask: Node | None = None,
    past_keys: Node | None = None,
    past_values: Node | None = None,
    key_counts: Node | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
) -> Sequence[Node]:
    check_float(queries)
    check((past_keys is None) == (past_values is None), "past keys and values must come together")
    is_merged, dtype = queries.rank == 3, queries.dtype
    queries = split_heads(queries, q_num_heads)
    keys, values = split_heads(keys, kv_num_heads), split_heads(values, kv_num_heads)
    starts: Node | Dim = 0
    if key_counts is not None:
        key_counts = along(key_counts, 0, 2)
        starts = key_counts - ops.dims(queries.shape[2])
    if past_keys is not None and past_values is not None:
        starts = split_heads(past_keys, 0).shape[2]
        keys, values = ops.concat([past_keys, keys], 2), ops.concat([past_values, values], 2)

    # The precision that is asked for is a minimum.
    precision = dtypes.float64 if softmax_precision == code_of(dtypes.float64) else dtype
    precision = np.result_type(precision, values.dtype)
    biases = []
    if mask is not None:
        check_rank(mask, at_least=1)
        # A mask that stops short hides the keys after it.
        missing = [(0, 0)] * (mask.rank - 1) + [(0, keys.shape[2] - mask.shape[-1])]
        biases.append(ops.pad(as_bias(mask, precision), missing, -math.inf))
    attended = attend_by_heads(
        ops.cast(queries, precision),
        ops.cast(keys, precision),
        ops.cast(values, precision),
        Visibility(bool(is_causal), (left_window_size, right_window_size), starts, key_counts),
        scale=scale,
        softcap=softcap,
        biases=biases,
        clears_blind_queries=True,
    )
    y = ops.cast(attended.result, values.dtype)
    stages = attended.scaled, attended.capped, attended.scores, attended.weights
    stage = ops.cast(stages[qk_matmul_output_mode], dtype)
    return merge_heads(y) if is_merged else y, keys, values, stage


@converts("RotaryEmbedding")
def rotary_embedding(
    x: Node,
    cos: Node,
    sin: Node,
    positions: Node | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Node:
    heads = split_heads(x, num_heads)
    y = rotated(heads, cos, sin, positions, interleaved, rotary_embedding_dim or heads.shape[3])
    return merge_heads(y) if x.rank == 3 else y


def rotated(
    heads: Node, cos: Node, sin: Node, positions: Node | None, interleaved: int, turned: Dim
) -> Node:
    """Each head, with its first `turned` features taken in pairs as points, and those turned."""
    outer, size = heads.shape[:3], heads.shape[3]
    if positions is not None:
        cos, sin = ops.gather(cos, [positions]), ops.gather(sin, [positions])
    check(cos.rank == sin.rank == 3, "it needs angles for each batch and position")

    # The two coordinates of each point get an axis of their own, so that a flip swaps them.
    pair_axis, pairs = (4, (turned // 2, 2)) if interleaved else (3, (2, turned // 2))
    points = ops.reshape(ops.narrow(heads, 3, 0, turned), outer + pairs)
    cos, sin = (ops.unsqueeze(ops.narrow(t, 2, 0, turned // 2), [1, pair_axis]) for t in (cos, sin))
    signs = along(ops.constant([-1, 1], heads.dtype), pair_axis, 5)
    moved = points * like(points, cos) + ops.flip(points, pair_axis) * like(points, sin * signs)

    y = ops.reshape(moved, (*outer, turned))
    return y if turned == size else ops.concat([y, ops.narrow(heads, 3, turned, size - turned)], 3)
