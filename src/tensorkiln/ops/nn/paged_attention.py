"""Attention over a key/value cache in pages, for the packed tokens of many sequences."""

import math

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array
from tensorkiln.graph import Node, Op, Region, Type
from tensorkiln.ops import elementwise as ew
from tensorkiln.ops.attention import ATTENTION
from tensorkiln.ops.gather_scatter import GATHER, gather
from tensorkiln.ops.movement import broadcast_to, reshape, swap_last, transpose
from tensorkiln.ops.reductions import reduce
from tensorkiln.ops.sources import iota, parameter
from tensorkiln.ops.type_rules import Inferred, check, check_same_dtype, require_same_shape
from tensorkiln.symbolic import minimum, require_at_most

PAGE_TOKENS = 16  # a page's keys fill one vector of AVX-512, feature by feature


def _infer(
    keys: Node, values: Node, queries: Node, page_table: Node, *spans: Node, **_: float
) -> Inferred:
    check_same_dtype(keys, values)
    halves = dtypes.float16, dtypes.carrier(dtypes.float16)
    is_typed = queries.dtype == dtypes.float32 and keys.dtype in (dtypes.float32, *halves)
    is_typed &= all(x.dtype == dtypes.int32 for x in (page_table, *spans))
    check(is_typed, "paged attention takes float32 queries, int32 tables, and floats in its pages")
    check((keys.rank, queries.rank, page_table.rank, len(spans)) == (4, 3, 2, 3), "a rank is wrong")
    (tokens, heads, depth), (pages, groups) = queries.shape, keys.shape[:2]
    is_fixed = all(isinstance(size, int) and size > 0 for size in (heads, groups, depth))
    check(is_fixed and heads % groups == 0, "heads must be of a fixed size, and in whole groups")
    why = "the pages don't fit the queries"
    needs = require_same_shape(keys.shape, (pages, groups, depth, PAGE_TOKENS), why)
    needs += require_same_shape(values.shape, (pages, groups, PAGE_TOKENS, depth), why)
    for each in spans:
        needs += require_same_shape(each.shape, (tokens,), "each token must have one span of keys")
    for size in (pages, page_table.shape[0]):  # the first stands in for a bad index
        needs += require_at_most(minimum(tokens, 1), size, "there are no pages or no sequences")
    return Type(dtypes.float32, queries.shape), needs


def _evaluate(
    keys: Array,
    values: Array,
    queries: Array,
    page_table: Array,
    sequences: Array,
    starts: Array,
    stops: Array,
    *,
    scale: float,
    softcap: float,
) -> Array:
    if keys.dtype.kind == "u":
        keys, values = keys.view(np.float16), values.view(np.float16)
    result = np.zeros_like(queries)
    for token, row in enumerate(GATHER.evaluate(page_table, sequences, axis=0)):
        seen = np.arange(max(starts[token], 0), min(stops[token], len(row) * PAGE_TOKENS))
        pages = GATHER.evaluate(np.arange(len(keys)), row[seen // PAGE_TOKENS], axis=0)
        grouped = queries[token].reshape(keys.shape[1], -1, keys.shape[2]).astype(np.float64)
        scores = scale * np.einsum("ghd,kgd->ghk", grouped, keys[pages, :, :, seen % PAGE_TOKENS])
        scores = softcap * np.tanh(scores / softcap) if softcap else scores
        powers = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
        weights = powers / powers.sum(-1, keepdims=True)
        mixed = np.einsum("ghk,kgd->ghd", weights, values[pages, :, seen % PAGE_TOKENS])
        result[token] = mixed.reshape(queries.shape[1:])
    return result


def _as_attention(
    keys: Node,
    values: Node,
    queries: Node,
    page_table: Node,
    sequences: Node,
    starts: Node,
    stops: Node,
    *,
    scale: float,
    softcap: float,
) -> Node:
    """Each token is a batch item, whose keys are gathered. Those that it can't see are zeros."""
    (tokens, heads, depth), (_, width) = queries.shape, page_table.shape
    groups, length = keys.shape[1], width * PAGE_TOKENS
    place = ew.cast(reshape(iota(length), (1, 1, length, 1)), dtypes.int32)
    starts, stops = (reshape(x, (tokens, 1, 1, 1)) for x in (starts, stops))
    is_seen = ew.bit_and(ew.less_equal(starts, place), ew.less(place, stops))
    is_used = reduce(reshape(is_seen, (tokens, width, PAGE_TOKENS)), "maximum", [2], keepdims=False)
    pages = ew.where(is_used, gather(page_table, [sequences]), 0)

    def gathered(pool: Node) -> Node:
        by_group = transpose(gather(pool, [pages]), (0, 2, 1, 3, 4))
        rows = ew.cast(reshape(by_group, (tokens, groups, length, depth)), dtypes.float32)
        return ew.where(is_seen, rows, 0)

    product, shown = scalars = parameter(dtypes.float32), parameter(dtypes.bool_)
    score = softcap * ew.tanh(product * scale / softcap) if softcap else product * scale
    mixed = ATTENTION(
        reshape(queries, (tokens, groups, heads // groups, depth)),
        *(swap_last(gathered(swap_last(keys))), gathered(values)),
        broadcast_to(swap_last(is_seen), (tokens, groups, heads // groups, length)),
        score=Region(scalars, ew.where(shown, score, -math.inf)),
        weight=Region(scalars, product),
    )
    return reshape(ew.where(reduce(is_seen, "maximum", [2]), mixed, 0), queries.shape)


PAGED_ATTENTION = Op("paged_attention", "product", _infer, _evaluate, _as_attention)


def paged_attention(
    queries: Node,
    keys: Node,
    values: Node,
    page_table: Node,
    sequences: Node,
    starts: Node,
    stops: Node,
    *,
    scale: float,
    softcap: float = 0.0,
) -> Node:
    """Token `t` attends to the positions from `starts[t]` up to `stops[t]` of `sequences[t]`.

    `queries` and the result are (tokens, heads, features). The pools are float32 or float16: `keys`
    is (pages, groups, features, PAGE_TOKENS), and `values` (pages, groups, PAGE_TOKENS, features).
    A row of `page_table` lists a sequence's pages in order.

    A token's bits depend only on its own query and keys, provided that the values are finite from
    the first position that its sequence's tokens see to the last. One that sees none gives zeros.
    """
    operands = keys, values, queries, page_table, sequences, starts, stops
    return PAGED_ATTENTION(*operands, scale=float(scale), softcap=float(softcap))
