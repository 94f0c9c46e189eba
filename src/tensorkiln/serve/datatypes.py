"""The protocol's names for dtypes, and its encoding of tensors as bytes."""

import math
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.serve.protocol import ServeError, Status, join_strings, split_strings

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    **{f"UINT{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"INT{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "BYTES": np.dtype(object),
}
DATATYPES = {dtype: name for name, dtype in DTYPES.items()}

MAX_RANK = 32  # NumPy's iterators go no further


def datatype_of(name: str, array: Array) -> str:
    if datatype := DATATYPES.get(array.dtype):
        return datatype
    raise ServeError(f"'{name}' is {array.dtype}, which the protocol lacks.", Status.INTERNAL)


def element_count(name: str, datatype: str, shape: Sequence[int]) -> int:
    """Checks what a client says about an input, before any data is looked at."""
    if datatype not in DTYPES:
        raise ServeError(f"'{name}' has datatype '{datatype}'. Expected {', '.join(DTYPES)}.")
    if len(shape) > MAX_RANK:
        raise ServeError(f"'{name}' has {len(shape)} dimensions. The most is {MAX_RANK}.")
    if shape and min(shape) < 0:
        raise ServeError(f"'{name}' has shape {list(shape)}, but sizes can't be negative.")
    return math.prod(shape)


def fits(shape: Sequence[int], declared: Sequence[int]) -> bool:
    return len(shape) == len(declared) and all(
        wanted in (size, -1) for size, wanted in zip(shape, declared, strict=True)
    )


def zeros(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    return np.full(shape, b"", object) if dtype.hasobject else np.zeros(shape, dtype)


def shaped(name: str, flat: Array, shape: Sequence[int]) -> Array:
    try:
        return flat.reshape(shape)
    except ValueError:
        if len(flat) == math.prod(shape):  # it is empty, and its other sizes overflow
            raise ServeError(f"'{name}' has shape {list(shape)}, which is too large.") from None
        raise ServeError(
            f"'{name}' has {len(flat)} elements, "
            f"but its shape {list(shape)} needs {math.prod(shape)}."
        ) from None


def decode_raw(name: str, datatype: str, shape: Sequence[int], raw: bytes | memoryview) -> Array:
    """Numbers are viewed where they lie."""
    count = element_count(name, datatype, shape)
    if datatype == "BYTES":
        return shaped(name, split_strings(name, raw, count), shape)
    dtype = DTYPES[datatype]
    if len(raw) != count * dtype.itemsize:
        raise ServeError(
            f"'{name}' has {len(raw)} bytes, "
            f"but {datatype} of shape {list(shape)} needs {count * dtype.itemsize}."
        )
    # Compiled code relies on a bool being 0 or 1.
    flat = np.frombuffer(raw, np.uint8) != 0 if datatype == "BOOL" else np.frombuffer(raw, dtype)
    return shaped(name, flat, shape)


def encode_raw(array: Array) -> memoryview:
    if array.dtype.hasobject:
        return memoryview(join_strings(array.flat))
    return array.ravel().view(np.uint8).data
