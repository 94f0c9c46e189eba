"""ONNX's numbers for the types of elements."""

from tensorkiln import dtypes
from tensorkiln.dtypes import DType
from tensorkiln.errors import ModelError, UnsupportedError

_NAMES = {
    1: "float32",
    2: "uint8",
    3: "int8",
    4: "uint16",
    5: "int16",
    6: "int32",
    7: "int64",
    8: "object",
    9: "bool",
    10: "float16",
    11: "float64",
    12: "uint32",
    13: "uint64",
    16: "bfloat16",
    17: "float8_e4m3fn",
    18: "float8_e4m3fnuz",
    19: "float8_e5m2",
    20: "float8_e5m2fnuz",
    21: "uint4",
    22: "int4",
    23: "float4_e2m1fn",
    24: "float8_e8m0fnu",
    25: "uint2",
    26: "int2",
    27: "float6_e2m3fn",
    28: "float6_e3m2fn",
}
_CODES = {name: code for code, name in _NAMES.items()}

_UNSUPPORTED = {14: "complex64", 15: "complex128"}


def dtype_of(code: int) -> DType:
    if code in _NAMES:
        return dtypes.named(_NAMES[code])
    if code <= 0:
        raise ModelError(f"{code} is not a type of element")
    raise UnsupportedError(f"tensors of {_UNSUPPORTED.get(code, f'element type {code}')}")


def code_of(dtype: DType) -> int:
    return _CODES[dtypes.name_of(dtype)]
