"""The element types that tensors may have. They are NumPy's own dtype objects.

Only the dtypes themselves are public: those with a width in their name, and the `ALIASES`.
"""

from collections.abc import Iterable, Iterator, Set
from typing import Any

import numpy as np

DType = np.dtype[Any]
Array = np.ndarray[tuple[Any, ...], DType]  # `numpy.typing` has it too, but is slow to import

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


class Family(Set[DType]):
    """Some dtypes, by name. ml_dtypes is slow to import, and only listing them needs it."""

    def __init__(self, *names: str) -> None:
        self.names = names

    def __contains__(self, dtype: object) -> bool:
        return isinstance(dtype, np.dtype) and name_of(dtype) in self.names

    def __iter__(self) -> Iterator[DType]:
        return map(named, self.names)

    def __len__(self) -> int:
        return len(self.names)

    @classmethod
    def _from_iterable(cls, members: Iterable[Any]) -> frozenset[Any]:
        return frozenset(members)


def name_of(dtype: DType) -> str:
    return _NAMES.get(dtype) or (dtype.name if dtype.isnative else dtype.str)


def named(name: str) -> DType:
    if name not in _NAMES.values():
        import ml_dtypes  # noqa: F401 (it teaches NumPy the names)
    return np.dtype(name)


_NAMES = {dtype: dtype.name for dtype in (*NATIVE, float16, string)}

# The `kind` of a narrow dtype says nothing: most have "V".
HALVES = Family("float16", "bfloat16")
FLOAT8S = Family("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
_SUB_BYTE_FLOATS = {"float6_e2m3fn": 6, "float6_e3m2fn": 6, "float4_e2m1fn": 4}
_SUB_BYTE_INTEGERS = {"int4": 4, "uint4": 4, "int2": 2, "uint2": 2}
NARROW_FLOATS = Family(*HALVES.names, *FLOAT8S.names, "float8_e8m0fnu", *_SUB_BYTE_FLOATS)
NARROW_INTEGERS = Family(*_SUB_BYTE_INTEGERS)
NARROW = Family(*NARROW_FLOATS.names, *NARROW_INTEGERS.names)
SUPPORTED = Family(*sorted(_NAMES[dtype] for dtype in (*NATIVE, string)), *NARROW.names)

# What users may also call a dtype. Some would hide builtins here, so `__getattr__` gives them.
ALIASES = {
    "bool": "bool",
    "int": "int32",
    "uint": "uint32",
    "long": "int64",
    "half": "float16",
    "bfloat16": "bfloat16",
    "float": "float32",
    "double": "float64",
}


def __getattr__(name: str) -> DType:
    if name not in ALIASES:
        raise AttributeError(f"there is no dtype {name!r}")
    return named(ALIASES[name])


def float_info(dtype: DType) -> Any:
    import ml_dtypes

    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def bit_width(dtype: DType) -> int:
    return (_SUB_BYTE_FLOATS | _SUB_BYTE_INTEGERS).get(name_of(dtype), 8 * dtype.itemsize)


def widened(dtype: DType) -> DType:
    """A native dtype that has every value of a narrow one. Any other stays."""
    if is_float(dtype) and dtype.itemsize < float32.itemsize:
        return float32
    return int8 if dtype in NARROW_INTEGERS else dtype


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
    if dtype in NARROW_INTEGERS:
        return 0 if dtype.name.startswith("u") else -(1 << bit_width(dtype) - 1)
    if is_integer(dtype):
        return int(np.iinfo(dtype).min)
    return -np.inf if is_float(dtype) else False


def highest(dtype: DType) -> float:
    """The value that no other is above: where a minimum starts."""
    if dtype in NARROW_INTEGERS:
        return lowest(dtype) + (1 << bit_width(dtype)) - 1
    if is_integer(dtype):
        return int(np.iinfo(dtype).max)
    return np.inf if is_float(dtype) else True
