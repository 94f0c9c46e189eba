"""The element types that tensors may have. They are NumPy's own dtype objects."""

from typing import Any

import numpy as np
import numpy.typing as npt

DType = np.dtype[Any]
Array = npt.NDArray[Any]

bool_: DType = np.dtype("bool")
int8: DType = np.dtype("int8")
int16: DType = np.dtype("int16")
int32: DType = np.dtype("int32")
int64: DType = np.dtype("int64")
uint8: DType = np.dtype("uint8")
uint16: DType = np.dtype("uint16")
uint32: DType = np.dtype("uint32")
uint64: DType = np.dtype("uint64")
float32: DType = np.dtype("float32")
float64: DType = np.dtype("float64")

string: DType = np.dtype(object)  # its elements are `str`

NATIVE = frozenset(
    {bool_, int8, int16, int32, int64, uint8, uint16, uint32, uint64, float32, float64}
)
"""Machines compute with these. The others can only be moved and cast."""

SUPPORTED = NATIVE | {string}


def carrier(dtype: DType) -> DType:
    """The native dtype that holds a tensor's bits in generated code."""
    if dtype in NATIVE:
        return dtype
    return int64 if dtype == string else np.dtype(f"uint{8 * dtype.itemsize}")


def stored(dtype: DType) -> DType:
    """The dtype of a NumPy array whose memory generated code can use for such a tensor."""
    return int64 if dtype == string else dtype


def blank(dtype: DType) -> Any:
    """The value whose bits are all zero."""
    return "" if dtype == string else 0


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f"


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def lowest(dtype: DType) -> float:
    """The value that no other is below: where a maximum starts."""
    if is_integer(dtype):
        return int(np.iinfo(dtype).min)
    return -np.inf if is_float(dtype) else False


def highest(dtype: DType) -> float:
    """The value that no other is above: where a minimum starts."""
    if is_integer(dtype):
        return int(np.iinfo(dtype).max)
    return np.inf if is_float(dtype) else True
