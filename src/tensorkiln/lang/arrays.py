"""Arrays inside a kernel: their attributes, their views, and access to their elements."""

from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from tensorkiln import dtypes, ops
from tensorkiln.dtypes import DType
from tensorkiln.graph import Node
from tensorkiln.graph.procedures import Storage
from tensorkiln.lang import numbers
from tensorkiln.lang.numbers import Scalar, as_index, as_node
from tensorkiln.lang.source import Refusal
from tensorkiln.lang.writer import current_writer
from tensorkiln.passes.narrow_casts import decode, encode


class FromEnd(NamedTuple):
    """An index that is written as a negative number."""

    offset: int


class View(NamedTuple):
    """Some of an array. Each of the storage's axes has a start, and a size unless it is indexed."""

    storage: Storage
    dtype: DType
    starts: tuple[Any, ...]
    sizes: tuple[Any, ...]

    @staticmethod
    def of(storage: Storage, dtype: DType) -> "View":
        sizes = tuple(
            int(x.attrs["value"]) if x.op is ops.CONSTANT else Scalar(x, True)
            for x in storage.shape
        )
        return View(storage, dtype, (0,) * len(sizes), sizes)

    @property
    def description(self) -> str:
        return f"the array '{self.storage.name}'"

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(size for size in self.sizes if size is not None)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Any:
        return reduce(numbers.multiply, self.shape, 1)

    def at(self, key: object) -> "View":
        keys = list(key) if type(key) is tuple else [key]
        if len(keys) > self.ndim:
            raise Refusal(f"{self.description} has {self.ndim} axes, but {len(keys)} are indexed")
        starts, sizes = list(self.starts), list(self.sizes)
        axes = [axis for axis, size in enumerate(sizes) if size is not None]
        for axis, each in zip(axes, keys, strict=False):
            start, sizes[axis] = _narrowed(each, sizes[axis])
            is_whole = isinstance(starts[axis], int) and starts[axis] == 0
            starts[axis] = start if is_whole else numbers.add(starts[axis], start)
        return self._replace(starts=tuple(starts), sizes=tuple(sizes))

    def read(self, key: object) -> "View | Scalar":
        part = self.at(key)
        if part.ndim:
            return part
        bits = part.access("load")
        return Scalar(decode(bits, self.dtype) if self.dtype in dtypes.HALVES else bits)

    def write(self, value: object) -> None:
        if self.dtype in dtypes.HALVES:
            self.access("store", encode(as_node(value), self.dtype))
        else:
            self.access("store", as_node(value, self.dtype))

    def access(self, action: str, *values: Node) -> Any:
        if self.ndim:
            raise Refusal(
                f"one element is needed, but {self.description} lacks {self.ndim} indices"
            )
        handle, indices = self.storage.handle, map(as_index, self.starts)
        gives = None if action == "store" else handle.dtype
        return current_writer().emit(action, handle, *indices, *values, gives=gives)


def _position(key: object, size: object) -> Any:
    if isinstance(key, FromEnd):
        return numbers.add(size, key.offset)
    return int(key) if isinstance(key, int | np.integer) else Scalar(as_index(key), True)


def _narrowed(key: object, size: object) -> tuple[Any, Any]:
    """The start and the size of what is left of an axis."""
    if not isinstance(key, slice):
        return _position(key, size), None
    if key.step is not None:
        raise Refusal("a slice of an array can't have a step")

    def bound(given: object) -> Any:
        place = _position(given, size)
        place = numbers.choose(numbers.less(place, 0), numbers.add(place, size), place)
        return numbers.extreme([numbers.extreme([place, 0], largest=True), size], largest=False)

    start = 0 if key.start is None else bound(key.start)
    stop = size if key.stop is None else bound(key.stop)
    return start, numbers.extreme([numbers.subtract(stop, start), 0], largest=True)


def element_dtype(given: Any) -> DType:
    try:
        dtype = dtypes.named(given) if isinstance(given, str) else np.dtype(given)
    except (TypeError, ValueError):
        raise Refusal(f"{numbers.describe(given)} is not a dtype") from None
    if dtype not in dtypes.NATIVE and dtype not in dtypes.HALVES:
        raise Refusal(f"a kernel can't compute with {dtype}")
    return dtype


def convert(value: object, dtype: DType) -> Scalar:
    """A half is rounded as such, and then held as a float32."""
    if dtype in dtypes.HALVES:
        return Scalar(decode(encode(as_node(value), dtype), dtype))
    return Scalar(as_node(value, dtype))
