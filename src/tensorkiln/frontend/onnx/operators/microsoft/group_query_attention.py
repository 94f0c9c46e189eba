"""Attention and rotary embeddings as they are in exported language models.

A key/value cache is (batch, heads, rows, size), and each sequence in it has its own length.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tensorkiln import dtypes, ops
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontend.onnx.operators.attention import (
    attend_by_heads,
    merge_heads,
    rotary_embedding,
    rotated,
    split_heads,
)
from tensorkiln.frontend.onnx.operators.common import along, as_scalar, shaped
from tensorkiln.frontend.onnx.operators.microsoft.multi_head_attention import features
from tensorkiln.frontend.onnx.operators.quantization import rounded, unpacked
from tensorkiln.frontend.onnx.operators.registry import converts, forwards_attributes
from tensorkiln.graph import Node
from tensorkiln.ops.attention import UNLIMITED
from tensorkiln.ops.nn.attention import Visibility
from tensorkiln.ops.type_rules import check
from tensorkiln.symbolic import Dim, maximum, minimum, require_at_most, require_equal

Granularity = Literal["NONE", "PER_TENSOR", "PER_CHANNEL"]


@dataclass(frozen=True)
class _CacheEncoding:
    """How a cache holds its numbers: as they are, as int8, or as nibbles that are offset by 8."""

    granularity: Granularity
    scale: Node | None
    bits: int

    def _scale_for(self, x: Node) -> Node | None:
        if self.granularity == "NONE":
            check(self.scale is None, "a cache has a scale but no quantization type")
            return None
        if self.scale is None or not self.bits:
            raise ModelError("a quantized cache needs a scale and kv_cache_bit_width")
        shape = () if self.granularity == "PER_TENSOR" else (x.shape[1], 1, x.shape[3])
        return ops.reshape(self.scale, shape)

    def encode(self, x: Node, past: Node | None) -> Node:
        if (scale := self._scale_for(x)) is None:
            return x
        steps = x * (1 / ops.where(ops.equal(scale, 0), 1, scale))
        if self.bits == 8:
            codes = rounded(steps, None, dtypes.int8)
        else:
            nibbles = rounded(ops.clip(steps, -8, 7), ops.constant(8), dtypes.uint8)
            low, high = (ops.narrow(nibbles, 3, n, x.shape[3] // 2, 2) for n in (0, 1))
            codes = low + 16 * high
        if past is not None and past.dtype != codes.dtype:
            raise UnsupportedError(f"a cache of {self.bits} bits that isn't {codes.dtype}")
        return codes

    def decode(self, codes: Node) -> Node:
        if self.granularity != "NONE" and self.bits == 4:
            codes = ops.cast(unpacked(codes, 4), dtypes.int32) - 8
        scale = self._scale_for(codes)
        return codes if scale is None else ops.cast(codes, scale.dtype) * scale


def _rows_at(x: Node, index: Node, axis: int = 2) -> Node:
    """Each sequence's own choice along an axis. `index` is (batch, count), and is kept in range."""
    order = (0, axis, *(other for other in (1, 2, 3) if other != axis))
    index = ops.clip(index, 0, ops.dims(x.shape[axis] - 1))
    rows = ops.gather(ops.transpose(x, order), [ops.positions(index.shape, 0), index])
    return ops.transpose(rows, [order.index(each) for each in range(4)])


def _appended(past: Node | None, new: Node, starts: Node, added: Node | None, room: Dim) -> Node:
    """A cache with `new` at each sequence's start, or only the first rows of it that are `added`.

    Zeros follow them, unless the cache is updated in place.
    """
    batch, heads, count, size = new.shape
    shape = (batch, heads, room, size)
    cache = zeros = ops.full(shape, 0, new.dtype)
    if past is not None:
        old = ops.pad(past, [(0, 0), (0, 0), (0, room - past.shape[2]), (0, 0)])
        cache = ops.where(ops.less(ops.positions(shape, 2), starts), old, zeros)
        cache = ops.MAY_ALIAS(cache, past, axis=2)
    if count == 0:
        return cache
    row = ops.positions(new.shape, 2)
    if added is not None:
        # A full cache that gets nothing has its last row written back.
        last = ops.constant(0, new.dtype)
        if past is not None:
            rows = minimum(past.shape[2], 1)
            last = ops.narrow(past, 2, past.shape[2] - rows, rows)
            last = ops.pad(last, [(0, 0), (0, 0), (0, 1 - rows), (0, 0)])
        new = ops.where(
            ops.less(row, added), new, ops.where(ops.less(starts, ops.dims(room)), 0, last)
        )
    # Padding may overshoot, and then lands on the last row. Going backward, a real row wins.
    places = ops.flip(ops.squeeze(ops.minimum(starts + row, ops.dims(room - 1)), [3]), 2)
    indices = [ops.positions(new.shape[:3], 0), ops.positions(new.shape[:3], 1), places]
    return ops.scatter(cache, indices, ops.flip(new, 2))


def _evicted(count: Node, capacity: Dim, window: int) -> Node:
    """How many of `count` tokens a windowed cache has dropped. When full, it drops all it can."""
    stride = ops.dims(capacity - window + 1)
    return ops.maximum(count - window, 0) / stride * stride


@converts("com.microsoft.RotaryEmbedding")
@forwards_attributes(rotary_embedding)
def rotary(
    x: Node,
    positions: Node,
    cos: Node,
    sin: Node,
    *,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    scale: float = 1.0,
    **attributes: Any,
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
        attributes["rotary_embedding_dim"] = 0  # the tables decide the size, so a whole head turns
        return merge_heads(rotary_embedding(heads, cos, sin, positions, **attributes))
    return rotary_embedding(x, cos, sin, positions, num_heads=num_heads, **attributes)


def _positions(given: Node | None, starts: Node, length: Dim, total: Dim, is_chunk: bool) -> Node:
    """The new tokens' positions. In a first prompt, they count up from the first that is given."""
    steps = ops.iota(length)
    if given is None:
        return ops.minimum(starts + steps, ops.dims(total - 1))  # padding must stay in the table
    if is_chunk:  # then `total` is only a bound, and doesn't tell a first prompt
        return given
    first = ops.narrow(ops.reshape(given, [given.size]), 0, 0, 1)
    return ops.where(ops.equal(ops.dims(length), ops.dims(total)), first + steps, given)


def _normalized(heads: Node, weights: Node | None, epsilon: float) -> Node:
    if weights is None:
        return heads
    return ops.divide_by_rms(heads, [3], epsilon) * shaped(weights, heads.shape[3:], "a norm")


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
    k_norm_epsilon: float | None = None,
    k_quant_type: Granularity = "NONE",
    kv_cache_bit_width: Literal[0, 4, 8] = 0,
    kv_num_heads: int,
    local_window_size: int = -1,
    num_heads: int,
    q_norm_epsilon: float | None = None,
    qk_norm_epsilon: float = 1e-6,
    qk_output: Literal[0, 1, 2] = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: Literal[0, 1] = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: Granularity = "NONE",
) -> Sequence[Node]:
    """Sequences are padded on the right, so each has its own place for the new tokens.

    With keys of length 0, the past is another layer's present, which has the new tokens already.
    """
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
    (batch, _, length, size), fresh = queries.shape, keys.shape[2]
    keys, values = (
        shaped(x, (batch, kv_num_heads, fresh, size), "new heads") for x in (keys, values)
    )
    queries = _normalized(queries, query_norm, q_norm_epsilon or qk_norm_epsilon)
    keys = _normalized(keys, key_norm, k_norm_epsilon or qk_norm_epsilon)

    def per_sequence(x: Node, most: Dim) -> Node:
        """Looking a count up makes a run fail if it is negative or too large."""
        checked = ops.gather(ops.iota(most + 1), [ops.cast(x, dtypes.uint64)])
        return ops.reshape(checked, (batch, 1, 1, 1))

    [total] = ops.measure(as_scalar(total_length), low=0, origin="total_sequence_length")
    counts = per_sequence(last_positions + 1, total)
    added = ops.dims(length) if query_counts is None else per_sequence(query_counts, length)
    starts = kept = ops.maximum(counts - added, 0)
    if fresh != length:
        spare = length - fresh if sliding_window_cache else minimum(fresh, 1) * (length - fresh)
        reason = "there must be a new key for each query, unless a full-length cache is shared"
        queries = ops.requiring(queries, require_equal(spare, 0, reason))
        kept = ops.where(ops.equal(ops.dims(fresh), 0), counts, starts)
        if fresh != 0:  # a run may still make it 0, and the keys are rotated as the queries are
            keys, values = (
                ops.pad(x, [(0, 0), (0, 0), (0, length - fresh), (0, 0)]) for x in (keys, values)
            )

    if do_rotary:
        if cos is None or sin is None:
            raise ModelError("do_rotary needs the tables of cosines and sines")
        check(cos.rank == 2, "the table of cosines must be a matrix")
        first = ops.reshape(starts, (batch, 1))
        positions = _positions(positions, first, length, total, query_counts is not None)
        queries, keys = (
            x
            if x.shape[2] == 0
            else rotated(x, cos, sin, positions, rotary_interleaved, 2 * cos.shape[1])
            for x in (queries, keys)
        )

    capacity = 0 if past_keys is None else split_heads(past_keys, 0).shape[2]
    room, visited, shift = maximum(capacity, total), total, None
    if sliding_window_cache:
        # The new rows go after all the old ones. Rows are only dropped once they have been read.
        check(local_window_size > 0, "sliding_window_cache needs a local_window_size")
        check(not qk_output, "a windowed cache has no scores for the keys that it has dropped")
        reason = "a windowed cache must hold local_window_size rows"
        queries = ops.requiring(queries, require_at_most(local_window_size, capacity, reason))
        room = visited = capacity + length
        before, after = (_evicted(n, capacity, local_window_size) for n in (starts, counts))
        starts, kept, counts = starts - before, kept - before, counts - before
        shift = ops.reshape(after - before, (batch, 1))
        if bias is not None:
            check(bias.rank == 4, f"the bias must have 4 dimensions, not {bias.rank}")
            bias = ops.broadcast_to(ops.narrow(bias, 3, 0, total), (batch, *bias.shape[1:3], total))
            bias = _rows_at(bias, ops.reshape(before, (batch, 1)) + ops.iota(room), 3)
    elif query_counts is None:
        reason = "the past and the new keys must make up total_sequence_length"
        queries = ops.requiring(queries, require_at_most(total, capacity + fresh, reason))

    def updated(past: Node | None, new: Node, encoding: _CacheEncoding) -> tuple[Node, Node]:
        """What the queries attend to, and the present."""
        new = encoding.encode(ops.narrow(new, 2, 0, fresh), past)
        past = past and shaped(past, ops.with_size(new.shape, 2, capacity), "the past")
        cache = _appended(past, new, kept, query_counts and added, room)
        present = cache if shift is None else _rows_at(cache, shift + ops.iota(capacity))
        return encoding.decode(ops.narrow(cache, 2, 0, visited)), present

    bits = kv_cache_bit_width
    keys, present_keys = updated(past_keys, keys, _CacheEncoding(k_quant_type, key_scale, bits))
    values, present_values = updated(
        past_values, values, _CacheEncoding(v_quant_type, value_scale, bits)
    )
    bias = bias and ops.narrow(bias, -1, 0, visited)
    if sinks is None and smooth_softmax == 1:
        sinks = ops.constant([0], queries.dtype)
    starts, counts = (ops.reshape(x, (batch, 1)) for x in (starts, counts))
    visibility = Visibility(
        bool(causal), (max(local_window_size - 1, UNLIMITED), UNLIMITED), starts, counts
    )
    attended = attend_by_heads(
        queries,
        keys,
        values,
        visibility,
        scale=scale or None,
        softcap=softcap,
        biases=[bias] if bias else [],
        sinks=sinks and along(sinks, 1, 2),
    )
    stage = ops.where(visibility.mask(attended.scores.shape), attended.scores, 0)
    stage = attended.weights if qk_output == 2 else stage
    return merge_heads(attended.result), present_keys, present_values, stage
