"""The dtypes that NumPy lacks. Reach them through `dtypes`, which imports this on first use.

Importing ml_dtypes takes several times as long as starting a saved executable does.
"""

from typing import Any

import ml_dtypes
import numpy as np

DType = np.dtype[Any]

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

# The `kind` of these says nothing: most have "V". Ask the functions in `dtypes` instead.
HALVES: frozenset[DType] = frozenset({np.dtype("float16"), bfloat16})
FLOAT8S = frozenset({float8e4m3fn, float8e4m3fnuz, float8e5m2, float8e5m2fnuz})
NARROW_FLOATS = HALVES | FLOAT8S | {float8e8m0, float6e2m3, float6e3m2, float4e2m1}
NARROW_INTEGERS = frozenset({int4, uint4, int2, uint2})
NARROW = NARROW_FLOATS | NARROW_INTEGERS

SUB_BYTE = {float6e2m3: 6, float6e3m2: 6, float4e2m1: 4, int4: 4, uint4: 4, int2: 2, uint2: 2}


def integer_range(dtype: DType) -> tuple[int, int]:
    limits = ml_dtypes.iinfo(dtype)
    return int(limits.min), int(limits.max)
