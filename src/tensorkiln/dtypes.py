"""The element types that tensors may have. They are NumPy's own dtype objects."""

from typing import TYPE_CHECKING, Any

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

string: DType = np.dtype(object)  # its elements are `str`

NATIVE = frozenset(
    {bool_, int8, int16, int32, int64, uint8, uint16, uint32, uint64, float32, float64}
)
"""Machines compute with these. The others can only be moved and cast."""

_NUMPYS_OWN = NATIVE | {float16, string}

if TYPE_CHECKING:
    from tensorkiln.narrow_dtypes import *  # noqa: F403

    SUPPORTED: frozenset[DType]
else:

    def __getattr__(name: str) -> Any:
        """`SUPPORTED`, and the names of `narrow_dtypes`. Each is looked up there only once."""
        if name.startswith("_"):
            raise AttributeError(name)
        is_all = name == "SUPPORTED"
        value = _NUMPYS_OWN | _narrow().NARROW if is_all else getattr(_narrow(), name)
        return globals().setdefault(name, value)


def _narrow() -> Any:
    from tensorkiln import narrow_dtypes

    return narrow_dtypes


def _is_narrow_integer(dtype: DType) -> bool:
    return dtype not in _NUMPYS_OWN and dtype in _narrow().NARROW_INTEGERS


def bit_width(dtype: DType) -> int:
    whole = 8 * dtype.itemsize
    return whole if dtype in _NUMPYS_OWN else int(_narrow().SUB_BYTE.get(dtype, whole))


def widened(dtype: DType) -> DType:
    """A native dtype that has every value of a narrow one. Any other stays."""
    if is_float(dtype) and dtype.itemsize < float32.itemsize:
        return float32
    return int8 if _is_narrow_integer(dtype) else dtype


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
    return dtype.kind == "f" or (dtype not in _NUMPYS_OWN and dtype in _narrow().NARROW_FLOATS)


def is_integer(dtype: DType) -> bool:
    """Whether it can count and index, which the narrow integers can't."""
    return dtype.kind in "iu"


def lowest(dtype: DType) -> float:
    """The value that no other is below: where a maximum starts."""
    if _is_narrow_integer(dtype):
        return int(_narrow().integer_range(dtype)[0])
    if is_integer(dtype):
        return int(np.iinfo(dtype).min)
    return -np.inf if is_float(dtype) else False


def highest(dtype: DType) -> float:
    """The value that no other is above: where a minimum starts."""
    if _is_narrow_integer(dtype):
        return int(_narrow().integer_range(dtype)[1])
    if is_integer(dtype):
        return int(np.iinfo(dtype).max)
    return np.inf if is_float(dtype) else True
