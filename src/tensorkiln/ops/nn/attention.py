"""Scaled dot-product attention, with every kind of mask. All front ends build it here."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tensorkiln import dtypes, ops
from tensorkiln.graph import Node, Region, rebuild
from tensorkiln.ops.attention import FARTHEST, UNLIMITED, AttentionOperands, reach_of
from tensorkiln.ops.type_rules import check
from tensorkiln.symbolic import Dim, Shape


@dataclass(frozen=True)
class Visibility:
    """Which keys a query sees. `starts` and `lengths` broadcast against the heads."""

    causal: bool = False
    window: tuple[int, int] = (UNLIMITED, UNLIMITED)
    starts: Node | Dim = 0
    lengths: Node | None = None

    @property
    def is_limited(self) -> bool:
        return self.lengths is not None or max(reach_of(self.causal, self.window)) >= 0

    def operands(self, scores: Shape) -> list[Node]:
        given = (self.starts, self.lengths or scores[-1])
        nodes = (x if isinstance(x, Node) else ops.dims(x) for x in given)
        return [ops.broadcast_to(ops.cast(x, dtypes.int64), scores[:-2]) for x in nodes]

    def mask(self, scores: Shape) -> Node:
        """True where a query sees a key. It broadcasts against the scores."""
        starts, lengths = (
            ops.reshape(x, (*x.shape, 1, 1)) if isinstance(x, Node) else ops.dims(x)
            for x in (self.starts, self.lengths or scores[-1])
        )
        key, (back, ahead) = ops.positions(scores, -1), reach_of(self.causal, self.window)
        starts = ops.clip(ops.cast(starts, dtypes.int64), -FARTHEST, FARTHEST)
        query = ops.positions(scores, -2) + starts
        is_seen = ops.less(key, ops.cast(lengths, dtypes.int64))
        if back >= 0:
            is_seen = ops.bit_and(is_seen, ops.less_equal(query - key, back))
        return ops.bit_and(is_seen, ops.less_equal(key - query, ahead)) if ahead >= 0 else is_seen


@dataclass(frozen=True)
class Attended:
    """The stages before the result are only computed if something uses them."""

    result: Node
    scaled: Node
    capped: Node
    scores: Node  # with the bias, and -inf for each key that isn't seen
    weights: Node


def share_heads(x: Node, heads: Dim) -> Node:
    """Each head of keys or values, once for each query head of its group."""
    check(x.rank >= 3 and x.shape[-3] != 0, "there must be a head of keys and values")
    *batch, own, length, size = x.shape
    if own == heads:
        return x
    repeated = ops.broadcast_to(ops.unsqueeze(x, [-3]), (*batch, own, heads // own, length, size))
    return ops.reshape(repeated, (*batch, heads, length, size))


def as_bias(mask: Node, dtype: dtypes.DType) -> Node:
    """A bool mask is true where a query may see a key. Any other is added to the scores."""
    if mask.dtype == dtypes.bool_:
        return ops.where(mask, ops.constant(0, dtype), -math.inf)
    return ops.cast(mask, dtype)


def attend(
    queries: Node,
    keys: Node,
    values: Node,
    visibility: Visibility = Visibility(),
    *,
    scale: float | None = None,
    softcap: float = 0,
    biases: Sequence[Node] = (),
    clears_blind_queries: bool = False,
    sinks: Node | None = None,
    dropout: tuple[Callable[[Node, Node], Node], Node] | None = None,
) -> Attended:
    """Each is (..., length, features). `dropout` is a function of a weight and its draw, and those.

    A query whose biases hide all its keys gives NaN, unless the function `clears_blind_queries`.
    """
    dtype, products = queries.dtype, ops.matmul(queries, ops.swap_last(keys))
    shape = (*ops.broadcast_shapes(products.shape[:-2], values.shape[:-2]), *products.shape[-2:])
    queries, keys, values = (
        ops.broadcast_to(x, shape[:-2] + x.shape[-2:]) for x in (queries, keys, values)
    )
    is_blind = None
    if biases and clears_blind_queries:
        bias = sum(biases[1:], biases[0])
        seen = ops.where(visibility.mask(shape), bias, -math.inf) if visibility.is_limited else bias
        seen = ops.broadcast_to(seen, (*seen.shape[:-1], shape[-1]))
        is_blind = ops.equal(ops.reduce(seen, "maximum", [-1]), -math.inf)

    depth, factors = queries.shape[-1], []
    if scale is None and isinstance(depth, int):
        scale = float(dtype.type(1) / dtype.type(math.sqrt(depth) or 1))
    elif scale is None:
        factors = [1 / ops.sqrt(ops.dims(depth, dtype))]
    given = [*factors, *biases, *filter(None, [is_blind, dropout and dropout[1]])]
    extras = [ops.broadcast_to(x, shape) for x in given]

    def stages(product: Node, others: Sequence[Node]) -> list[Node]:
        scaled = product * (others[0] if scale is None else scale)
        capped = softcap * ops.tanh(scaled / softcap) if softcap > 0 else scaled
        biased = sum(others[len(factors) : len(factors) + len(biases)], capped)
        # A blind query's scores are made finite, or its gradients would be NaN.
        finite = ops.where(others[len(factors) + len(biases)], 0, biased) if is_blind else biased
        return [scaled, capped, biased, finite]

    scalars = tuple(ops.parameter(x.dtype) for x in (queries, *extras))
    score = Region(scalars, stages(scalars[0], scalars[1:])[-1])
    weight = Region(scalars, dropout[0](scalars[0], scalars[-1]) if dropout else scalars[0])
    attrs: dict[str, Any] = {"score": score, "weight": weight}
    per_head = [ops.broadcast_to(sinks, shape[:-2])] if sinks else []
    if visibility.is_limited or sinks:
        attrs |= {"causal": visibility.causal, "window": visibility.window}
        per_head = [*visibility.operands(shape), *per_head]
    node = ops.ATTENTION(queries, ops.swap_last(keys), values, *extras, *per_head, **attrs)

    scaled, capped, scores, _ = stages(ops.broadcast_to(products, shape), extras)
    if visibility.is_limited:
        scores = ops.where(visibility.mask(shape), scores, -math.inf)
    result, weights = (
        ops.where(is_blind, 0, x) if is_blind else x for x in (node, weights_of(node, node.inputs))
    )
    return Attended(result, scaled, capped, scores, weights)


def weights_of(attention: Node, operands: Sequence[Node]) -> Node:
    """What an attention on these operands multiplies its values by, spelled out in full."""
    attrs = attention.attrs
    queries, keys, _, extras, starts, lengths, sinks = AttentionOperands.of(
        operands, attrs["score"]
    )
    scores, is_seen = _applied(attrs["score"], [ops.MATMUL(queries, keys), *extras]), None
    if starts:
        is_seen = Visibility(attrs["causal"], attrs["window"], starts, lengths).mask(scores.shape)
        # A row that sees nothing mustn't be NaN, even on the way.
        hidden = ops.where(
            ops.reduce(is_seen, "maximum", [-1]), ops.constant(-math.inf, scores.dtype), 0
        )
        scores = ops.where(is_seen, scores, hidden)
    if sinks:
        column = ops.broadcast_to(ops.unsqueeze(sinks, [-2, -1]), (*scores.shape[:-1], 1))
        shares = ops.narrow(
            ops.softmax(ops.concat([scores, column], -1), -1), -1, 0, scores.shape[-1]
        )
    else:
        shares = ops.softmax(scores, -1)
    weights = _applied(attrs["weight"], [shares, *extras])
    return ops.where(is_seen, weights, 0) if is_seen else weights


def _applied(region: Region, arguments: Sequence[Node]) -> Node:
    """A scalar function, spelled out for tensors of one shape."""

    def spread(node: Node, operands: list[Node]) -> Node:
        return ops.broadcast_to(node.op(*operands, **node.attrs), arguments[0].shape)

    return rebuild(region.nodes, spread, dict(zip(region.parameters, arguments, strict=True)))[
        region.result
    ]
