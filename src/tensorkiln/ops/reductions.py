"""Operators that combine the elements along axes."""

from collections.abc import Iterable
from typing import Literal

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array, DType
from tensorkiln.graph import Node, Op, Type
from tensorkiln.ops.movement import squeeze
from tensorkiln.ops.type_rules import Inferred, check, normalize_axis

Combiner = Literal["add", "mul", "maximum", "minimum"]  # each is the name of a scalar operator

UFUNCS: dict[Combiner, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "maximum": np.maximum,
    "minimum": np.minimum,
}


def identity_of(combine: Combiner, dtype: DType) -> float:
    """What combining no elements gives."""
    starts = {"maximum": dtypes.lowest(dtype), "minimum": dtypes.highest(dtype)}
    return {"add": 0, "mul": 1, **starts}[combine]


def widened(x: Array) -> Array:
    """The interpreter adds floats in float64, so that its own rounding isn't in question."""
    return x.astype(np.float64) if dtypes.is_float(x.dtype) else x


def check_combiner(combine: Combiner, dtype: DType) -> None:
    is_arithmetic = combine in ("add", "mul")
    is_defined = dtype in dtypes.NATIVE and not (is_arithmetic and dtype == dtypes.bool_)
    check(is_defined, f"{combine} is not defined for {dtype}")


def _infer_reduce(x: Node, *, combine: Combiner, axes: tuple[int, ...]) -> Inferred:
    check_combiner(combine, x.dtype)
    return Type(x.dtype, tuple(1 if axis in axes else n for axis, n in enumerate(x.shape))), ()


def _evaluate_reduce(x: Array, *, combine: Combiner, axes: tuple[int, ...]) -> Array:
    wide, start = widened(x), identity_of(combine, x.dtype)
    total = UFUNCS[combine].reduce(wide, axes, wide.dtype, keepdims=True, initial=start)
    return np.asarray(total, x.dtype)


REDUCE = Op("reduce", "other", _infer_reduce, _evaluate_reduce)


def reduce(x: Node, combine: Combiner, axes: Iterable[int], *, keepdims: bool = True) -> Node:
    axes = tuple(sorted({normalize_axis(axis, x.rank) for axis in axes}))
    if not axes:
        return x
    kept = REDUCE(x, combine=combine, axes=axes)
    return kept if keepdims else squeeze(kept, axes)


def _infer_scan(x: Node, *, combine: Combiner, axis: int) -> Inferred:
    check_combiner(combine, x.dtype)
    return x.type, ()


def _evaluate_scan(x: Array, *, combine: Combiner, axis: int) -> Array:
    return UFUNCS[combine].accumulate(x, axis, x.dtype)


SCAN = Op("scan", "row", _infer_scan, _evaluate_scan)


def scan(x: Node, combine: Combiner, axis: int) -> Node:
    """Running totals, each including its own element."""
    return SCAN(x, combine=combine, axis=normalize_axis(axis, x.rank))
