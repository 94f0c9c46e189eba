"""Linear layers and attention."""

import math
from typing import Self

from tensorkiln import dtypes, ops
from tensorkiln.graph import Node
from tensorkiln.ops.type_rules import check
from tensorkiln.tensor.layers.activations import draws_for, dropped
from tensorkiln.tensor.layers.base import Base


def _shared(x: Node, queries: Node) -> Node:
    """Each head of keys or values, once for each query head of its group."""
    check(min(x.rank, queries.rank) >= 3 and x.shape[-3] != 0, "grouped attention needs heads")
    *batch, own, length, size = x.shape
    copies = (*batch, own, queries.shape[-3] // own, length, size)
    repeated = ops.broadcast_to(ops.unsqueeze(x, [-3]), copies)
    return ops.reshape(repeated, (*batch, queries.shape[-3], length, size))


def _weights(scores: Node, mask: Node | None, is_causal: bool) -> Node:
    """A query that a mask leaves with no key to see gets zeros, as do its gradients."""
    if is_causal:
        is_seen = ops.less_equal(ops.positions(scores.shape, -1), ops.positions(scores.shape, -2))
        if mask is None:
            return ops.softmax(ops.where(is_seen, scores, -math.inf), -1)
    if mask is None:
        return ops.softmax(scores, -1)
    if mask.dtype == dtypes.bool_:
        mask = ops.where(mask, ops.constant(0, scores.dtype), -math.inf)
    check(dtypes.is_float(mask.dtype), f"a mask must be bool or float, not {mask.dtype}")
    bias = ops.cast(mask, scores.dtype)
    bias = ops.where(is_seen, bias, -math.inf) if is_causal else bias
    bias = ops.broadcast_to(bias, (*bias.shape[:-1], scores.shape[-1]))
    is_blind = ops.equal(ops.reduce(bias, "maximum", [-1]), -math.inf)
    bias = ops.broadcast_to(ops.where(is_blind, 0, bias), scores.shape)
    return ops.where(is_blind, 0, ops.softmax(scores + bias, -1))


class Products(Base):
    def linear(self, weight: Self, bias: Self | None = None) -> Self:
        """`self @ weight + bias`, so the weight is (inputs, outputs). A vector only scales."""

        def build(x: Node, weight: Node, bias: Node | None) -> Node:
            y = x * weight if weight.rank == 1 else ops.matmul(x, weight)
            return y if bias is None else y + bias

        return self._layer(build, weight, bias)

    def scaled_dot_product_attention(
        self,
        key: Self,
        value: Self,
        attn_mask: Self | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Self:
        """Each is (..., length, features). A bool mask is true where a query may see a key."""
        if min(len(each.shape) for each in (self, key, value)) < 2:
            raise ValueError("queries, keys and values must each be (..., length, features)")

        def build(q: Node, k: Node, v: Node, mask: Node | None, draws: Node | None) -> Node:
            k, v = (_shared(k, q), _shared(v, q)) if enable_gqa else (k, v)
            factor = 1 / ops.sqrt(ops.dims(q.shape[-1], q.dtype)) if scale is None else scale
            weights = _weights(ops.matmul(q, ops.swap_last(k)) * factor, mask, is_causal)
            return ops.matmul(weights if draws is None else dropped(weights, draws, dropout_p), v)

        draws = draws_for(self, (*self.shape[:-1], key.shape[-2])) if dropout_p else None
        return self._layer(build, key, value, raw=[attn_mask, draws])
