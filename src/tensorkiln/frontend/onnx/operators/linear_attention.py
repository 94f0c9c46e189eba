"""The layers of language models whose state has a fixed size, such as Gated DeltaNet and Mamba."""

from collections.abc import Sequence
from typing import Literal

from tensorkiln import ops
from tensorkiln.errors import UnsupportedError
from tensorkiln.frontend.onnx.operators.activations import swish
from tensorkiln.frontend.onnx.operators.attention import merge_heads, split_heads
from tensorkiln.frontend.onnx.operators.common import check_float, like, shaped
from tensorkiln.frontend.onnx.operators.conv_pool import add_bias
from tensorkiln.frontend.onnx.operators.registry import converts
from tensorkiln.frontend.onnx.operators.widening import narrowed, widened
from tensorkiln.graph import Node
from tensorkiln.ops.nn.attention import share_heads
from tensorkiln.ops.type_rules import check
from tensorkiln.symbolic import Dim, Symbol, maximum, minimum, product


@converts("CausalConvWithState")
@converts("com.microsoft.CausalConvWithState")
def causal_conv(
    x: Node,
    weights: Node,
    bias: Node | None = None,
    past: Node | None = None,
    *,
    activation: Literal["none", "silu", "swish"] = "none",
    channels_last: int = 0,
    dilation: int = 1,
    input_channel_offset: Literal[0] = 0,
    input_channels: Literal[0] = 0,
    ndim: Literal[1] = 1,
    state_channels_last: Literal[-1] = -1,
    state_length: Literal[0] = 0,
    state_update_capacity: Literal[0] = 0,
    state_window: Literal[0] = 0,
) -> tuple[Node, Node]:
    """A depthwise convolution over the past and `x`. The state is what the next call needs."""
    check(x.rank == 3 or (x.rank > 3 and bool(channels_last)), f"the input can't be {x.type}")
    check(weights.rank == 3, f"the weights must have 3 dimensions, not {weights.rank}")
    check(dilation > 0, f"the dilation can't be {dilation}")
    channels, _, taps = weights.shape
    if not isinstance(channels, int):
        raise UnsupportedError("the number of channels of a causal convolution must be fixed")
    axis, reach = 1 if channels_last else 2, (taps - 1) * dilation
    state = ops.with_size(x.shape, axis, reach)
    past = ops.full(state, 0, x.dtype) if past is None else shaped(past, state, "the past state")
    joined = signal = ops.concat([past, x], axis)
    if channels_last:
        signal = ops.swap_last(ops.reshape(joined, (*joined.shape[:2], product(x.shape[2:]))))
    length = x.shape[axis]
    pads = ((0, 1 - minimum(length, 1)),)  # a window must fit even if there are no new positions
    y = ops.conv(signal, weights, strides=(1,), dilations=(dilation,), pads=pads, groups=channels)
    y = add_bias(ops.narrow(y, 2, 0, length), bias)
    y = y if activation == "none" else swish(y)
    y = ops.reshape(ops.swap_last(y) if channels_last else y, x.shape)
    return y, ops.narrow(joined, axis, length, reach)


@converts("LinearAttention")
@converts("com.microsoft.LinearAttention")
def linear_attention(
    queries: Node,
    keys: Node,
    values: Node,
    past: Node | None = None,
    decay: Node | None = None,
    rate: Node | None = None,
    *,
    chunk_size: int = 64,
    kv_num_heads: int,
    output_count: int,
    q_num_heads: int,
    scale: float = 0.0,
    state_window: Literal[0] = 0,
    update_rule: Literal["linear", "gated", "delta", "gated_delta"] = "gated_delta",
    v_num_heads: int = 0,
) -> Sequence[Node]:
    """Each head of values has a matrix as its state, which each token updates and then reads.

    Tokens go one at a time whatever `chunk_size` hints, so a prompt can be split anywhere.
    """
    check_float(queries)
    check(queries.rank == keys.rank == values.rank == 3, "its operands must have 3 dimensions")
    kv_num_heads = v_num_heads or kv_num_heads  # the keys' heads are counted from their size
    dtype, state_dtype = queries.dtype, (past or queries).dtype
    queries = split_heads(widened(queries), q_num_heads)
    values = split_heads(widened(values), kv_num_heads)
    (batch, _, length, depth), width = queries.shape, values.shape[3]

    def columns(x: Node, heads: Dim, size: Dim, what: str) -> Node:
        """As (batch, heads, length, size, 1), to broadcast against the state."""
        x = shaped(widened(x), (batch, length, heads * size), what)
        return ops.transpose(ops.reshape(x, (batch, length, heads, size, 1)), (0, 2, 1, 3, 4))

    # Queries and keys may both have fewer heads than values.
    keys = columns(keys, keys.shape[2] // maximum(depth, 1), depth, "the keys")
    keys = ops.unsqueeze(share_heads(ops.squeeze(keys, [4]), kv_num_heads), [4])
    values = shaped(values, (batch, kv_num_heads, length, width), "the values' heads")
    heads = max(q_num_heads, kv_num_heads)
    queries = share_heads(queries, heads)
    retention = step_size = None
    if "gated" in update_rule:
        check(decay is not None and decay.rank == 3, f"{update_rule} needs a decay of 3 dimensions")
        assert decay is not None
        retention = ops.exp(columns(decay, kv_num_heads, decay.shape[2] // kv_num_heads, "decay"))
    if "delta" in update_rule:
        check(rate is not None and rate.rank == 3, f"{update_rule} needs a beta of 3 dimensions")
        assert rate is not None
        step_size = columns(rate, rate.shape[2], 1, "beta")

    def step(token: Symbol, carried: list[Node]) -> list[Node]:
        def now(x: Node) -> Node:
            if length == 0:  # the body never runs, but has to be valid
                return ops.full(x.shape[:2] + x.shape[3:], 0, x.dtype)
            return ops.squeeze(ops.narrow(x, 2, token, 1), [2])

        [state], key, value = carried, now(keys), ops.unsqueeze(now(values), [2])
        if retention is not None:
            state = state * like(state, now(retention))
        if step_size is not None:
            value = like(value, now(step_size)) * (value - ops.reduce(state * key, "add", [2]))
        state = state + key * value
        query = ops.reshape(now(queries), (batch, kv_num_heads, heads // kv_num_heads, depth, 1))
        read = ops.reduce(query * ops.unsqueeze(state, [2]), "add", [3])
        return [state, ops.reshape(read, (batch, heads, width)), *[state] * (output_count > 2)]

    shape = (batch, kv_num_heads, depth, width)
    start = ops.full(shape, 0, values.dtype) if past is None else shaped(past, shape, "the state")
    state, reads, *trail = ops.loop(step, [ops.cast(widened(start), values.dtype)], limit=length)
    y = merge_heads(ops.transpose(reads, (1, 2, 0, 3)))
    y = y * (scale or 1 / ops.sqrt(ops.dims(depth, y.dtype)))
    states = [state, *(ops.transpose(x, (1, 0, 2, 3, 4)) for x in trail)]
    return narrowed(y, dtype), *(narrowed(x, state_dtype) for x in states)
