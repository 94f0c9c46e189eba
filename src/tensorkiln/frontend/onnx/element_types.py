"""ONNX's numbers for the types of elements."""

from tensorkiln import dtypes
from tensorkiln.dtypes import DType
from tensorkiln.errors import ModelError, UnsupportedError

DTYPES: dict[int, DType] = {
    1: dtypes.float32,
    2: dtypes.uint8,
    3: dtypes.int8,
    4: dtypes.uint16,
    5: dtypes.int16,
    6: dtypes.int32,
    7: dtypes.int64,
    8: dtypes.string,
    9: dtypes.bool_,
    10: dtypes.float16,
    11: dtypes.float64,
    12: dtypes.uint32,
    13: dtypes.uint64,
    16: dtypes.bfloat16,
    17: dtypes.float8e4m3fn,
    18: dtypes.float8e4m3fnuz,
    19: dtypes.float8e5m2,
    20: dtypes.float8e5m2fnuz,
    21: dtypes.uint4,
    22: dtypes.int4,
    23: dtypes.float4e2m1,
    24: dtypes.float8e8m0,
    25: dtypes.uint2,
    26: dtypes.int2,
    27: dtypes.float6e2m3,
    28: dtypes.float6e3m2,
}
CODES = {dtype: code for code, dtype in DTYPES.items()}

_UNSUPPORTED = {14: "complex64", 15: "complex128"}


def dtype_of(code: int) -> DType:
    if code in DTYPES:
        return DTYPES[code]
    if code <= 0:
        raise ModelError(f"{code} is not a type of element")
    raise UnsupportedError(f"tensors of {_UNSUPPORTED.get(code, f'element type {code}')}")
