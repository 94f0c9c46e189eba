"""A MIGraphX shape: an element type with lengths and strides, or with a range for each length."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from tensorkiln import dtypes
from tensorkiln.dtypes import DType
from tensorkiln.errors import InputError, UnsupportedError
from tensorkiln.signature import TensorSpec

UNBOUNDED = (1 << 64) - 1

_DTYPES = {
    "bool_type": dtypes.bool_,
    "half_type": dtypes.float16,
    "float_type": dtypes.float32,
    "double_type": dtypes.float64,
    "uint8_type": dtypes.uint8,
    "int8_type": dtypes.int8,
    "uint16_type": dtypes.uint16,
    "int16_type": dtypes.int16,
    "int32_type": dtypes.int32,
    "int64_type": dtypes.int64,
    "uint32_type": dtypes.uint32,
    "uint64_type": dtypes.uint64,
    "fp8e4m3fnuz_type": dtypes.named("float8_e4m3fnuz"),
    "fp8e4m3fn_type": dtypes.named("float8_e4m3fn"),
    "fp8e5m2_type": dtypes.named("float8_e5m2"),
    "bf16_type": dtypes.named("bfloat16"),
    "fp8e5m2fnuz_type": dtypes.named("float8_e5m2fnuz"),
}
type_t: Any = IntEnum("type_t", list(_DTYPES), start=0, module=__name__)  # type: ignore[misc]


def type_name(dtype: DType) -> str:
    for name, candidate in _DTYPES.items():
        if candidate == dtype:
            return name
    raise UnsupportedError(f"MIGraphX has no type for {dtype}")


@dataclass(frozen=True)
class dynamic_dimension:
    """The range is only reported back: compiled code takes every length."""

    min: int = 0
    max: int = 0
    optimals: Iterable[int] = frozenset()

    def __post_init__(self) -> None:
        object.__setattr__(self, "optimals", frozenset(self.optimals))

    def is_fixed(self) -> bool:
        return self.min == self.max


_ANY_LENGTH = dynamic_dimension(0, UNBOUNDED)


def size_for(dimension: dynamic_dimension, name: str) -> int | str:
    """The range goes into the symbol's name, so that a saved program still has it."""
    return dimension.min if dimension.is_fixed() else f"{name}[{dimension.min}..{dimension.max}]"


def _dimension_for(size: int | str) -> dynamic_dimension:
    if isinstance(size, int):
        return dynamic_dimension(size, size)
    found = re.fullmatch(r"[^\[]*\[(\d+)\.\.(\d+)\]", size)
    return dynamic_dimension(int(found[1]), int(found[2])) if found else _ANY_LENGTH


class shape:
    """Strides count elements. A scalar has one length of 1, with a stride of 0."""

    type_t = type_t
    dynamic_dimension = dynamic_dimension

    def __init__(
        self,
        type: str | int = "float_type",
        lens: Sequence[int] = (),
        strides: Sequence[int] | None = None,
        dyn_dims: Sequence[Any] = (),
        permutation: Sequence[int] | None = None,
    ) -> None:
        """`permutation` lists the axes as they lie in memory, with the outermost first."""
        # A type may go by its name in C++, as in "int64_t".
        name = (
            re.sub("(_t|_type)?$", "_type", type, count=1)
            if isinstance(type, str)
            else type_t(type).name
        )
        if name not in _DTYPES:
            raise InputError(f"there is no type {type!r}. Use one of {', '.join(_DTYPES)}.")
        self._type, self._dyn_dims = name, tuple(dyn_dims)
        if not len(lens) and not dyn_dims:
            lens, strides = [1], [0]
        self._lens = tuple(map(int, lens))
        if permutation is not None and strides is None:
            if sorted(order := list(permutation)) != list(range(len(self._lens))):
                raise InputError(f"{permutation} is no permutation of the axes of {lens}.")
            steps = _row_major([self._lens[axis] for axis in order])
            strides = [steps[order.index(axis)] for axis in range(len(order))]
        self._strides = _row_major(self._lens) if strides is None else tuple(map(int, strides))
        if len(self._strides) != len(self._lens) or min(self._lens + self._strides, default=0) < 0:
            raise InputError(f"no shape has the lengths {lens} and the strides {strides}.")

    @property
    def dtype(self) -> DType:
        return _DTYPES[self._type]

    def type(self) -> int:
        member: int = type_t[self._type]
        return member

    def type_string(self) -> str:
        return self._type

    def type_size(self) -> int:
        return self.dtype.itemsize

    def dynamic(self) -> bool:
        return bool(self._dyn_dims)

    def dyn_dims(self) -> list[Any]:
        return list(self._dyn_dims)

    def ndim(self) -> int:
        return len(self._dyn_dims or self._lens)

    def lens(self) -> list[int]:
        if self.dynamic():
            raise InputError(f"the shape {self} is dynamic, so it has no lengths. Use dyn_dims().")
        return list(self._lens)

    def strides(self) -> list[int]:
        return list(self._strides)

    def elements(self) -> int:
        return math.prod(self.lens())

    def bytes(self) -> int:
        """From the first element to the end of the last, with any gaps."""
        reach = sum((n - 1) * step for n, step in zip(self._lens, self._strides, strict=True))
        return (reach + 1) * self.type_size() if self.elements() else 0

    def packed(self) -> bool:
        return not self.dynamic() and self.bytes() == self.elements() * self.type_size()

    def transposed(self) -> bool:
        steps = [step for n, step in zip(self._lens, self._strides, strict=True) if step and n > 1]
        return steps != sorted(steps, reverse=True)

    def broadcasted(self) -> bool:
        return 0 in self._strides

    def standard(self) -> bool:
        return self.packed() and not self.transposed()

    def scalar(self) -> bool:
        return not self.dynamic() and not any(self._strides)

    def _key(self) -> tuple[object, ...]:
        return self._type, self._lens, self._strides, self._dyn_dims

    def __eq__(self, other: object) -> bool:
        return self._key() == other._key() if isinstance(other, shape) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        ranges = [f"[{x.min}, {x.max}]" for x in self._dyn_dims]
        lists = [ranges] if ranges else [list(map(str, x)) for x in (self._lens, self._strides)]
        return ", ".join([self._type, *("{" + ", ".join(items) + "}" for items in lists)])


def _row_major(lens: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(lens[axis + 1 :]) for axis in range(len(lens)))


def shape_of(spec: TensorSpec) -> shape:
    if spec.kind != "tensor":
        raise UnsupportedError(f"MIGraphX has no shape for '{spec.name}', a {spec.type}")
    lens = [size for size in spec.shape if isinstance(size, int)]
    if len(lens) == len(spec.shape):
        return shape(type_name(spec.dtype), lens)
    return shape(type_name(spec.dtype), dyn_dims=list(map(_dimension_for, spec.shape)))
