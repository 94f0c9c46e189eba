"""Attention: two products with a softmax between them, over the keys that each query may see."""

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array
from tensorkiln.graph import Node, Op, Region, Type
from tensorkiln.ops.contractions import MATMUL, product_shape
from tensorkiln.ops.evaluation import evaluate_region
from tensorkiln.ops.reductions import widened
from tensorkiln.ops.type_rules import Inferred, check, check_same_dtype, require_same_shape

T = TypeVar("T")

UNLIMITED = -1
FARTHEST = 1 << 60  # a start or a window counts as no more than this, so their sums can't wrap


class AttentionOperands(NamedTuple, Generic[T]):
    """The last three have an element for each head. Starts and lengths come together."""

    queries: T
    keys: T
    values: T
    extras: Sequence[T]
    starts: T | None = None  # the position among the keys of the first query
    lengths: T | None = None  # how many keys are in use
    sinks: T | None = None  # the score of one more key, whose value is zero

    @staticmethod
    def of(operands: Sequence[T], score: Region) -> "AttentionOperands[T]":
        end = 2 + len(score.parameters)
        return AttentionOperands(
            operands[0], operands[1], operands[2], operands[3:end], *operands[end:]
        )


def reach_of(
    causal: bool = False, window: tuple[int, int] = (UNLIMITED, UNLIMITED), **_: Any
) -> tuple[int, int]:
    """How many keys before and after itself a query sees, given attention's attributes."""
    back, ahead = window
    return min(back, FARTHEST), 0 if causal else min(ahead, FARTHEST)


def _infer(
    *operands: Node,
    score: Region,
    weight: Region,
    causal: bool = False,
    window: tuple[int, int] = (UNLIMITED, UNLIMITED),
) -> Inferred:
    check(len(operands) - len(score.parameters) in (2, 4, 5), "attention lacks an operand")
    queries, keys, values, extras, starts, lengths, sinks = AttentionOperands.of(operands, score)
    check_same_dtype(queries, keys, values, score.result, weight.result, sinks or queries)
    check(dtypes.is_float(queries.dtype), f"attention is not defined for {queries.dtype}")
    for region in (score, weight):
        expected = [node.dtype for node in (queries, *extras)]
        check([p.dtype for p in region.parameters] == expected, "a region doesn't fit its operands")
    is_limited = max(reach_of(causal, window)) >= 0
    check(bool(starts) or not is_limited, "a causal or windowed attention needs its starts")
    check(all(x.dtype == dtypes.int64 for x in (starts, lengths) if x), "lengths must be int64")
    scores, needs = product_shape(queries.shape, keys.shape)
    shape, more = product_shape(scores, values.shape)
    for extra in extras:
        needs += require_same_shape(scores, extra.shape, "a mask must have the scores' shape")
    for each in filter(None, (starts, lengths, sinks)):
        needs += require_same_shape(scores[:-2], each.shape, "each head must have one length")
    return Type(queries.dtype, shape), needs + more


def _evaluate(*operands: Array, score: Region, weight: Region, **attrs: Any) -> Array:
    queries, keys, values, extras, starts, lengths, sinks = AttentionOperands.of(operands, score)
    scores = widened(evaluate_region(score, MATMUL.evaluate(queries, keys), *extras))
    key, is_seen = np.arange(scores.shape[-1]), np.ones(scores.shape, bool)
    if starts is not None and lengths is not None:
        query = (
            np.arange(scores.shape[-2])[:, None] + starts.clip(-FARTHEST, FARTHEST)[..., None, None]
        )
        back, ahead = reach_of(**attrs)
        is_seen &= key < lengths[..., None, None]
        is_seen &= ((back < 0) | (query - key <= back)) & ((ahead < 0) | (key - query <= ahead))
        values = np.where(key[:, None] < lengths[..., None, None], values, 0)
    scores = np.where(is_seen, scores, -np.inf)
    sink = -np.inf if sinks is None else sinks[..., None, None]
    peak = np.maximum(scores.max(-1, keepdims=True, initial=-np.inf), sink)
    powers = np.exp(scores - peak)
    shares = powers / (powers.sum(-1, keepdims=True) + np.exp(sink - peak))
    weights = evaluate_region(weight, shares.astype(queries.dtype), *extras)
    result: Array = MATMUL.evaluate(np.where(is_seen, weights, 0), values)
    return result


ATTENTION = Op("attention", "product", _infer, _evaluate)
"""`weight(softmax(score(queries @ keys, *extras)), *extras) @ values`, over the keys that are seen.

`score` and `weight` are scalar functions. They hold whatever scaling, masking or capping the model
does, with `extras` as its masks and biases. The keys come transposed, as the product takes them.

A query sees no key past its head's length, none after itself if it is `causal`, and none further
before or after than `window` says. Kernels skip the others, and one that sees none gives zeros.
"""
