"""Operators that have no operands."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import UnsupportedError
from tensorkiln.graph import Node, Op, Type
from tensorkiln.ops.type_rules import Inferred, require_sizes
from tensorkiln.symbolic import Dim, Shape


def _typed(dtype: DType, shape: Shape) -> Type:
    if dtype not in dtypes.SUPPORTED:
        raise UnsupportedError(f"tensors of {dtype} are not supported")
    return Type(dtype, shape)


def _declared(*, dtype: DType, shape: Shape, **_: Any) -> Inferred:
    return _typed(dtype, shape), require_sizes(shape)


def _given_by_caller(**attrs: Any) -> NoReturn:
    raise AssertionError(f"no value was given for {attrs}")


INPUT = Op("input", "source", _declared, _given_by_caller)
PARAMETER = Op("parameter", "source", _declared, _given_by_caller)
CONSTANT = Op(
    "constant",
    "source",
    lambda *, value: (_typed(value.dtype, value.shape), ()),
    lambda *, value: value,
)
DIMS = Op(
    "dims",
    "source",
    _declared,
    lambda *, values, dtype, shape: np.array(values, np.int64).astype(dtype).reshape(shape),
)
IOTA = Op("iota", "source", _declared, lambda *, dtype, shape: np.arange(shape[0], dtype=dtype))


def graph_input(name: str, dtype: DType, shape: Sequence[Dim]) -> Node:
    return INPUT(name=name, dtype=dtype, shape=tuple(shape))


def parameter(dtype: DType) -> Node:
    """A scalar argument of a region."""
    return PARAMETER(dtype=dtype, shape=())


def constant(value: Any, dtype: DType | None = None) -> Node:
    """An array is not copied, so it must not change afterwards."""
    return CONSTANT(value=np.asarray(value, dtype))


def dims(values: Dim | Sequence[Dim] | Array, dtype: DType = dtypes.int64) -> Node:
    """A small tensor of sizes, which may be symbolic."""
    array = np.array(values, object)
    flat = tuple(array.ravel().tolist())
    if all(isinstance(value, int) for value in flat):
        return constant(np.array(flat, np.int64).astype(dtype).reshape(array.shape))
    return DIMS(values=flat, dtype=dtype, shape=array.shape)


def iota(length: Dim) -> Node:
    """0, 1, ..., length - 1, as int64."""
    return IOTA(dtype=dtypes.int64, shape=(length,))
