"""The element types that tensors may have. They are NumPy's own dtype objects."""

from typing import Any

import ml_dtypes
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

float16: DType = np.dtype("float16")
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
float8e4m3fn: DType = np.dtype(ml_dtypes.float8_e4m3fn)
float8e4m3fnuz: DType = np.dtype(ml_dtypes.float8_e4m3fnuz)
float8e5m2: DType = np.dtype(ml_dtypes.float8_e5m2)
float8e5m2fnuz: DType = np.dtype(ml_dtypes.float8_e5m2fnuz)
float8e8m0: DType = np.dtype(ml_dtypes.float8_e8m0fnu)

# In memory, each element of these has a byte to itself, and takes up its low bits.
float6e2m3: DType = np.dtype(ml_dtypes.float6_e2m3fn)
float6e3m2: DType = np.dtype(ml_dtypes.float6_e3m2fn)
float4e2m1: DType = np.dtype(ml_dtypes.float4_e2m1fn)
int4: DType = np.dtype(ml_dtypes.int4)
uint4: DType = np.dtype(ml_dtypes.uint4)
int2: DType = np.dtype(ml_dtypes.int2)
uint2: DType = np.dtype(ml_dtypes.uint2)

string: DType = np.dtype(object)  # its elements are `str`

NATIVE = frozenset(
    {bool_, int8, int16, int32, int64, uint8, uint16, uint32, uint64, float32, float64}
)
"""Machines compute with these. The others can only be moved and cast."""

# The `kind` of these says nothing: most have "V". Ask the functions below instead.
HALVES = frozenset({float16, bfloat16})
FLOAT8S = frozenset({float8e4m3fn, float8e4m3fnuz, float8e5m2, float8e5m2fnuz})
NARROW_FLOATS = HALVES | FLOAT8S | {float8e8m0, float6e2m3, float6e3m2, float4e2m1}
NARROW_INTEGERS = frozenset({int4, uint4, int2, uint2})
NARROW = NARROW_FLOATS | NARROW_INTEGERS

SUPPORTED = NATIVE | NARROW | {string}

_SUB_BYTE = {float6e2m3: 6, float6e3m2: 6, float4e2m1: 4, int4: 4, uint4: 4, int2: 2, uint2: 2}


def bit_width(dtype: DType) -> int:
    return _SUB_BYTE.get(dtype, 8 * dtype.itemsize)


def widened(dtype: DType) -> DType:
    """A native dtype that has every value of a narrow one. Any other stays."""
    return float32 if dtype in NARROW_FLOATS else int8 if dtype in NARROW_INTEGERS else dtype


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
    return dtype.kind == "f" or dtype in NARROW_FLOATS


def is_integer(dtype: DType) -> bool:
    """Whether it can count and index, which the narrow integers can't."""
    return dtype.kind in "iu"


def lowest(dtype: DType) -> float:
    """The value that no other is below: where a maximum starts."""
    if is_integer(dtype) or dtype in NARROW_INTEGERS:
        return int(ml_dtypes.iinfo(dtype).min)
    return -np.inf if is_float(dtype) else False


def highest(dtype: DType) -> float:
    """The value that no other is above: where a minimum starts."""
    if is_integer(dtype) or dtype in NARROW_INTEGERS:
        return int(ml_dtypes.iinfo(dtype).max)
    return np.inf if is_float(dtype) else True
