"""Attention and rotary embeddings, spelled in primitives. A pass makes attention one kernel."""

import functools
import math
from collections.abc import Sequence
from typing import Literal

from tensorkiln import dtypes, ops
from tensorkiln.dtypes import DType
from tensorkiln.frontend.onnx.element_types import code_of
from tensorkiln.frontend.onnx.operators.common import along, check_float, check_rank, like, repeat
from tensorkiln.frontend.onnx.operators.registry import converts
from tensorkiln.graph import Node
from tensorkiln.ops.type_rules import check
from tensorkiln.symbolic import Dim, Shape


def split_heads(x: Node, heads: int) -> Node:
    """To (batch, heads, length, head size), from that or from (batch, length, features)."""
    if x.rank == 4:
        return x
    check(x.rank == 3 and heads > 0, "it needs 4 dimensions, or 3 and a number of heads")
    return ops.transpose(ops.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))


def merge_heads(x: Node) -> Node:
    batch, heads, length, size = x.shape
    return ops.reshape(ops.transpose(x, (0, 2, 1, 3)), (batch, length, heads * size))


def share_heads(x: Node, heads: Dim) -> Node:
    """Repeat each head of keys or values for its group of query heads."""
    check(x.shape[1] != 0, "there must be a head of keys and values")
    return ops.reshape(repeat(x, 1, heads // x.shape[1]), ops.with_size(x.shape, 1, heads))


def scaled_products(queries: Node, keys: Node, scale: float | None) -> Node:
    usual = 1 / ops.sqrt(ops.dims(queries.shape[3], queries.dtype))
    return ops.matmul(queries, ops.swap_last(keys)) * (usual if scale is None else scale)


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
    _, heads, length, _ = queries.shape

    first_position = ops.dims(0)  # of the queries, among the keys
    if key_counts is not None:
        key_counts = along(key_counts, 0, 4)
        first_position = key_counts - ops.dims(length)
    if past_keys is not None and past_values is not None:
        first_position = ops.dims(split_heads(past_keys, 0).shape[2])
        keys, values = ops.concat([past_keys, keys], 2), ops.concat([past_values, values], 2)

    scaled = scaled_products(queries, share_heads(keys, heads), scale)
    capped = softcap * ops.tanh(scaled / softcap) if softcap > 0 else scaled
    reach = (left_window_size, 0 if is_causal else right_window_size)
    bias = _bias(
        scaled.shape, dtype, mask, visible(scaled.shape, first_position, reach, key_counts)
    )
    scores = capped if bias is None else capped + like(capped, bias)

    # The precision that is asked for is a minimum.
    precision = dtypes.float64 if softmax_precision == code_of(dtypes.float64) else dtype
    weights = ops.cast(ops.softmax(ops.cast(scores, precision), -1), dtype)
    if bias is not None and (mask or key_counts or left_window_size >= 0):
        sees_nothing = ops.equal(ops.reduce(bias, "maximum", [-1]), -math.inf)
        weights = ops.where(sees_nothing, 0, weights)

    y = ops.matmul(ops.cast(weights, values.dtype), share_heads(values, heads))
    stage = (scaled, capped, scores, weights)[qk_matmul_output_mode]
    return merge_heads(y) if is_merged else y, keys, values, stage


def visible(
    shape: Shape, first_position: Node, reach: tuple[int, int], key_counts: Node | None
) -> list[Node]:
    """What a key's position must satisfy. `reach` is how far back and ahead a query sees."""
    key, query = ops.positions(shape, 3), ops.positions(shape, 2) + first_position
    back, ahead = reach
    conditions = [] if key_counts is None else [ops.less(key, key_counts)]
    if back >= 0:
        conditions.append(ops.less_equal(query - key, back))
    if ahead >= 0:
        conditions.append(ops.less_equal(key - query, ahead))
    return conditions


def _bias(shape: Shape, dtype: DType, mask: Node | None, conditions: list[Node]) -> Node | None:
    """What is added to the scores: -inf wherever a key is hidden."""
    bias = None
    if mask is not None:
        check_rank(mask, at_least=1)
        # A mask that stops short hides the keys after it.
        missing = [(0, 0)] * (mask.rank - 1) + [(0, shape[3] - mask.shape[-1])]
        if mask.dtype == dtypes.bool_:
            conditions = [*conditions, ops.pad(mask, missing, False)]
        else:
            bias = ops.pad(ops.cast(mask, dtype), missing, -math.inf)
    if not conditions:
        return bias
    is_seen = functools.reduce(ops.bit_and, conditions)
    return ops.where(is_seen, bias or ops.constant(0, dtype), -math.inf)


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
