"""Compiles a forest: the leaf that each row reaches in each tree, and the leaves' total."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from tensorkiln import dtypes, ops
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import UnsupportedError
from tensorkiln.frontend.onnx.operators.ml.forest import Forest, LeafWeights
from tensorkiln.graph import Node
from tensorkiln.ops.reductions import UFUNCS, Combiner
from tensorkiln.ops.type_rules import check
from tensorkiln.symbolic import Symbol, ceil_div, maximum, prove_below

Aggregate = Literal["AVERAGE", "SUM", "MIN", "MAX"]

MAX_PLACES_AT_ONCE = 1 << 17  # rows times trees: they stay in cache, and memory stays bounded
MAX_LEAF_VALUES = 1 << 30
MIN_VECTOR_TARGETS = 16  # enough to fill vectors. With fewer, vectors run along the trees


def evaluate(
    rows: Node, forest: Forest, weights: LeafWeights, targets: int, how: Aggregate
) -> Node:
    """Each row's value for each target, in float64. A target that no leaf names is 0."""
    is_known = (weights.targets >= 0) & (weights.targets < targets)
    check(bool(is_known.all()), "a target is out of range")
    check(targets > 0, "it needs at least one target")
    most = max(MAX_PLACES_AT_ONCE // len(forest.roots), 1)
    totals = _in_blocks(rows, most, lambda block: _totals(block, forest, weights, targets, how))
    return ops.rowwise(totals, rows)


def _in_blocks(rows: Node, most: int, function: Callable[[Node], Node]) -> Node:
    """`function(rows)`, with at most `most` at a time. The last row fills up the last block."""
    count = rows.shape[0]
    if prove_below(count, most + 1):
        return function(rows)
    blocks = ceil_div(count, most)
    size = ceil_div(count, maximum(blocks, 1))

    def block(number: Symbol, _: list[Node]) -> list[Node]:
        picked = ops.minimum(ops.dims(number * size) + ops.iota(size), ops.dims(count - 1))
        return [function(ops.gather(rows, [picked]))]

    (stack,) = ops.loop(block, [], limit=blocks)
    return ops.narrow(ops.reshape(stack, (blocks * size, stack.shape[2])), 0, 0, count)


def _totals(rows: Node, forest: Forest, weights: LeafWeights, targets: int, how: Aggregate) -> Node:
    inner = np.concatenate([np.zeros(0, np.int64), *forest.levels])
    nodes = np.append(forest.roots, forest.children[inner])  # at each place
    place = _leaves(rows, forest, inner, nodes)
    weights = LeafWeights(*(part[forest.is_leaf[weights.nodes]] for part in weights))

    if how in ("MIN", "MAX"):
        combine: Combiner = "minimum" if how == "MIN" else "maximum"
        values = _leaf_values(forest, weights, targets, combine, rows.dtype)
        extreme = _combine(values[nodes], place, combine)
        return ops.where(ops.equal(extreme, ops.identity_of(combine, rows.dtype)), 0, extreme)
    if targets > 1 and (owners := _sole_targets(forest, weights)) is not None:
        # Boosting gives each class its own trees, so one value for each leaf is enough.
        merged = weights._replace(targets=np.zeros_like(weights.targets))
        values = _leaf_values(forest, merged, 1, "add", rows.dtype)[nodes, 0]
        shares = ops.constant(owners[:, None] == np.arange(targets), rows.dtype)
        product = ops.matmul(ops.gather(ops.constant(values), [place]), shares)
        total = ops.cast(product, dtypes.float64)
    else:
        values = _leaf_values(forest, weights, targets, "add", rows.dtype)
        total = _combine(values[nodes], place, "add")
    return total / len(forest.roots) if how == "AVERAGE" else total


def _leaves(rows: Node, forest: Forest, inner: Array, nodes: Array) -> Node:
    is_leaf = forest.is_leaf[nodes]
    first_child, column = np.zeros((2, len(forest.is_leaf)), np.int64)
    first_child[inner] = len(forest.roots) + 2 * np.arange(len(inner))
    used, column[inner] = np.unique(forest.columns[inner], return_inverse=True)
    used = used if used.size else np.zeros(1, np.int64)
    bits = (len(used) - 1).bit_length()
    links = np.where(is_leaf, np.arange(len(nodes)), first_child[nodes]) << bits | column[nodes]
    thresholds = np.where(is_leaf, np.nan, forest.thresholds[nodes])
    signs = ops.constant(np.where(used % 2, -1, 1), rows.dtype)
    return ops.FIND_LEAVES(
        ops.gather(rows, [ops.constant(used // 2)], 1) * signs,
        ops.constant(links, dtypes.uint32 if links.max() < 2**32 else dtypes.uint64),
        ops.constant(_rounded_down(thresholds, rows.dtype)),
        trees=len(forest.roots),
        column_bits=bits,
    )


def _rounded_down(thresholds: Array, dtype: DType) -> Array:
    """Any `x` of the dtype is at most a threshold just when it is at most this."""
    with np.errstate(over="ignore"):
        nearest = thresholds.astype(dtype)
        return np.where(nearest > thresholds, np.nextafter(nearest, -np.inf), nearest)


def _sole_targets(forest: Forest, weights: LeafWeights) -> Array | None:
    """The target of each tree, if none has several."""
    extremes = []
    for sign in (1, -1):
        named = np.full(len(forest.is_leaf), -np.inf)
        np.maximum.at(named, weights.nodes, sign * weights.targets)
        extremes.append(sign * forest.highest_below(named))
    return extremes[0] if (extremes[0] <= extremes[1]).all() else None


def _leaf_values(
    forest: Forest, weights: LeafWeights, targets: int, combine: Combiner, dtype: DType
) -> Array:
    shape = len(forest.is_leaf), targets
    if shape[0] * targets > MAX_LEAF_VALUES:
        raise UnsupportedError(f"a forest of {shape[0]} nodes with {targets} targets")
    values = np.full(shape, ops.identity_of(combine, dtype), dtype)
    UFUNCS[combine].at(values, (weights.nodes, weights.targets), weights.values.astype(dtype))
    return values


def _combine(values: Array, place: Node, combine: Combiner) -> Node:
    """In float64, equal votes make equal sums in whatever order they are added, so ties stay."""
    if values.shape[1] >= MIN_VECTOR_TARGETS:
        reached, trees = ops.gather(ops.constant(values), [place]), 1
    else:
        target = ops.unsqueeze(ops.iota(values.shape[1]), [1])
        reached, trees = ops.gather(ops.constant(values), [ops.unsqueeze(place, [1]), target]), 2
    return ops.reduce(ops.cast(reached, dtypes.float64), combine, [trees], keepdims=False)
