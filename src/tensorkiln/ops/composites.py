"""Functions that are spelled in the primitives. Fusion turns each into one kernel."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from tensorkiln import dtypes
from tensorkiln.abi import BROKEN_RULE
from tensorkiln.dtypes import Array
from tensorkiln.graph import Node, Op
from tensorkiln.ops import elementwise as ew
from tensorkiln.ops.gather_scatter import gather
from tensorkiln.ops.markers import requiring
from tensorkiln.ops.movement import broadcast_to, reshape, unsqueeze, with_size
from tensorkiln.ops.reductions import reduce, widened
from tensorkiln.ops.sources import constant, dims, iota
from tensorkiln.ops.type_rules import Inferred, check, normalize_axis
from tensorkiln.symbolic import Dim, Shape, product, require_at_most


def full(shape: Shape, value: float, dtype: dtypes.DType) -> Node:
    return broadcast_to(constant(value, dtype), shape)


def positions(shape: Shape, axis: int) -> Node:
    """Each element's index along `axis`, shaped to broadcast against `shape`."""
    axis = normalize_axis(axis, len(shape))
    return reshape(iota(shape[axis]), with_size((1,) * len(shape), axis, shape[axis]))


def is_nan(x: Node) -> Node:
    return ew.bit_not(ew.equal(x, x))


def clip(x: Node, low: ew.Operand, high: ew.Operand) -> Node:
    return ew.minimum(ew.maximum(x, low), high)


def sigmoid(x: Node) -> Node:
    return 1 / (1 + ew.exp(-x))


def gelu(x: Node, *, approximate: bool = False) -> Node:
    if not approximate:
        return (0.5 * x) * (1 + ew.erf(x * math.sqrt(0.5)))
    scale = math.sqrt(2 / math.pi)
    return (0.5 * x) * (1 + ew.tanh(x * (scale + 0.044715 * scale * (x * x))))


def mean(x: Node, axes: Sequence[int], *, keepdims: bool = True) -> Node:
    total = reduce(x, "add", axes, keepdims=keepdims)
    count = product(x.shape[axis] for axis in {axis % x.rank for axis in axes})
    return total / ew.cast(dims(count), x.dtype)


def arg_extreme(
    x: Node, combine: Literal["maximum", "minimum"], axis: int, *, last: bool = False
) -> Node:
    """The index of the first (or last) extreme along a kept axis. A NaN counts as the extreme."""
    found = ew.bit_or(ew.equal(x, reduce(x, combine, [axis])), is_nan(x))
    nowhere = -1 if last else dtypes.highest(dtypes.int64)
    candidates = ew.where(found, positions(x.shape, axis), nowhere)
    return reduce(candidates, "maximum" if last else "minimum", [axis])


def take_along_axis(x: Node, indices: Node, axis: int) -> Node:
    """At each position of `indices`, the element that it names along `axis`."""
    return gather(x, [indices if n == axis else positions(indices.shape, n) for n in range(x.rank)])


def sliding_windows(x: Node, axis: int, length: Dim, step: Dim) -> Node:
    """The axis becomes two: one for the windows, and one for the elements of each."""
    size = x.shape[axis]
    x = requiring(x, require_at_most(length, size, "a window must fit in its axis"))
    starts = iota((size - length) // step + 1) * dims(step)
    return gather(x, [unsqueeze(starts, [1]) + iota(length)], axis)


def refusing(x: Node, is_bad: Node, rule: str) -> Node:
    """`x`, in a graph whose runs fail with the `rule` if any of `is_bad` is true.

    The check is an index that is out of range, so it measures no size and fuses like any other.
    """
    index = ew.cast(reduce(is_bad, "maximum", range(is_bad.rank), keepdims=False), dtypes.int64)
    is_fine = gather(constant([True, False]), [BROKEN_RULE * index])
    is_fine.origin = rule
    return ew.where(is_fine, x, 0)


def refusing_outside(positions: Node, count: Dim, rule: str) -> Node:
    """The same for int64 positions, which must be below `count` and don't count from the end."""
    is_outside = ew.bit_or(ew.less(positions, 0), ew.less_equal(dims(count), positions))
    return refusing(positions, is_outside, rule)


def triangular(x: Node, diagonal: ew.Operand, *, upper: bool) -> Node:
    """Each matrix, with zeros on the other side of that diagonal."""
    distance = positions(x.shape, -1) - positions(x.shape, -2)
    kept = ew.less_equal(diagonal, distance) if upper else ew.less_equal(distance, diagonal)
    return ew.where(kept, x, 0)


def log_sum_exp(x: Node, axes: Sequence[int], peak: Node) -> Node:
    """Shifting by the peak avoids overflow. An infinite peak would only make NaNs, so it isn't."""
    shift = ew.where(ew.less(ew.absolute(peak), math.inf), peak, 0)
    return ew.log(reduce(ew.exp(x - shift), "add", axes)) + shift


def _infer_softmax(x: Node, *, axis: int) -> Inferred:
    check(dtypes.is_float(x.dtype), f"softmax is not defined for {x.dtype}")
    return x.type, ()


def _evaluate_softmax(x: Array, *, axis: int) -> Array:
    powers = np.exp(widened(x) - x.max(axis, keepdims=True, initial=-np.inf))
    return np.asarray(powers / powers.sum(axis, keepdims=True), x.dtype)


def _decompose_softmax(x: Node, *, axis: int) -> Node:
    powers = ew.exp(x - reduce(x, "maximum", [axis]))
    return powers * (1 / reduce(powers, "add", [axis]))


SOFTMAX = Op("softmax", "other", _infer_softmax, _evaluate_softmax, _decompose_softmax)
"""Stays whole until attention has been recognised."""


def softmax(x: Node, axis: int) -> Node:
    return SOFTMAX(x, axis=normalize_axis(axis, x.rank))
