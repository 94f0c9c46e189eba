"""Sorting."""

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array
from tensorkiln.graph import Node, Op, Type
from tensorkiln.ops.movement import with_size
from tensorkiln.ops.type_rules import Inferred, check, normalize_axis, require_sizes
from tensorkiln.symbolic import Dim, require_at_most


def _infer_argsort(x: Node, *, axis: int, count: Dim, descending: bool) -> Inferred:
    check(x.dtype in dtypes.NATIVE, f"sorting is not defined for {x.dtype}")
    needs = require_at_most(count, x.shape[axis], "no more can be picked than the axis has")
    return Type(dtypes.int64, with_size(x.shape, axis, count)), require_sizes((count,)) + needs


def _evaluate_argsort(x: Array, *, axis: int, count: int, descending: bool) -> Array:
    if descending:
        order = x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, "stable"), axis)
    else:
        order = np.argsort(x, axis, "stable")
    return np.asarray(np.take(order, np.arange(count), axis))


ARGSORT = Op("argsort", "row", _infer_argsort, _evaluate_argsort)


def argsort(x: Node, axis: int, *, count: Dim | None = None, descending: bool = False) -> Node:
    """The positions of the first `count` elements in order. It is stable; NaN is largest."""
    axis = normalize_axis(axis, x.rank)
    count = x.shape[axis] if count is None else count
    return ARGSORT(x, axis=axis, count=count, descending=descending)
