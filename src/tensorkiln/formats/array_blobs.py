"""Arrays as strided views of blobs, and weights as recipes for undoing their packing.

A packing is recorded as strided copies, so reading one needs no knowledge of any release's layouts.
A (40, 20) matrix in panels of 16 takes two: one for the whole panel, and one for the four columns
that are left. Arrays that view the same memory, as a matrix and its transpose do, are stored once.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tensorkiln import dtypes
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import UnsupportedError

WEIGHTS = 0  # in an executable, the number of the blob that its code reads

# A smaller array takes less room than the recipe for it.
MIN_BYTES_TO_UNPACK = 512

_COMMON = (*dtypes.NATIVE, dtypes.float16, np.dtype("complex64"), np.dtype("complex128"))
_DTYPES = {dtype.name: dtype for dtype in _COMMON} | {"string": dtypes.string}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_SPELLED_OUT = re.compile(r"[<|][SU][1-9]\d*|<[Mm]8(\[\w+\])?")  # fixed-width text, and times


def dtype_name(dtype: DType) -> str:
    if dtype in _NAMES:
        return _NAMES[dtype]
    if _SPELLED_OUT.fullmatch(dtype.str):
        return dtype.str
    if dtype not in dtypes.NARROW:
        raise UnsupportedError(f"an array of {dtype} can't be saved")
    return dtype.name


def named_dtype(name: str) -> DType:
    if name in _DTYPES:
        return _DTYPES[name]
    if _SPELLED_OUT.fullmatch(name):
        return np.dtype(name)
    if name in dtypes.NARROW.names:
        return dtypes.named(name)
    raise ValueError(f"there is no dtype {name!r}")


class Packed(NamedTuple):
    """An array that was copied into the weights. Each part of it went to a view of them.

    The two of a pair have one shape. Their dtypes may differ, if the cast loses no bits either way.
    """

    value: Array
    parts: Sequence[tuple[Array, Array]]


class ArrayWriter:
    """Given the `weights`, it copies what they lack, so that its blobs view no other memory."""

    def __init__(
        self,
        weights: memoryview | None = None,
        packed: Sequence[Packed] = (),
        after_copying: Callable[[Array], None] = lambda _: None,
    ) -> None:
        self.blobs: list[memoryview] = [] if weights is None else [weights]
        self.unpackings: list[dict[str, Any]] = []
        self._detaches, self._after_copying = weights is not None, after_copying
        self._weights_address = _address(np.frombuffer(weights or b"", np.uint8))
        self._packed = sorted(packed, key=lambda weight: byte_bounds(weight.value))
        self._bounds = [byte_bounds(weight.value) for weight in self._packed]
        self._sources: dict[Hashable, dict[str, int] | None] = {}
        self._keep_alive: list[Array] = []  # the keys hold their addresses

    def write(self, array: Array) -> dict[str, Any]:
        if not array.dtype.isnative:
            array = array.astype(array.dtype.newbyteorder("="))
        fields = {"dtype": dtype_name(array.dtype), "shape": list(array.shape)}
        distinct = array[(*(np.s_[:] if step else np.s_[:1] for step in array.strides), ...)]
        source = self._unpacking(distinct)
        if source is None:
            distinct = distinct if as_block(distinct) is not None else distinct.copy()
            source = self._blob(distinct)
            self._after_copying(array)
        return fields | source | _view(distinct, byte_bounds(distinct)[0])

    def _blob(self, array: Array) -> dict[str, int]:
        key = byte_bounds(array) if array.size else None
        if (source := self._sources.get(key)) is None:
            block = as_block(array)
            assert block is not None
            source = self._sources[key] = {"blob": len(self.blobs)}
            self._keep_alive.append(array)
            self.blobs.append((block.copy() if self._detaches else block).data)
        return source

    def _unpacking(self, array: Array) -> dict[str, int] | None:
        if array.nbytes < MIN_BYTES_TO_UNPACK or not self._packed:
            return None
        start, end = byte_bounds(array)
        key = (start, end, array.dtype, as_block(array) is None and (array.shape, array.strides))
        if key not in self._sources:
            self._sources[key] = None
            self._keep_alive.append(array)
            if parts := self._parts_covering(array):
                self._sources[key] = {"unpacking": len(self.unpackings)}
                copies = [self._copy(part, stored, array) for part, stored in parts]
                recipe = {"dtype": dtype_name(array.dtype), "bytes": end - start, "copies": copies}
                self.unpackings.append(recipe)
        return self._sources[key]

    def _parts_covering(self, array: Array) -> list[tuple[Array, Array]]:
        """Parts of packed weights that between them hold all of the array, if there are such."""
        start, end = byte_bounds(array)
        first, last = (bisect_left(self._bounds, (address, 0)) for address in (start, end))
        found: list[tuple[Array, Array]] = []
        for weight in self._packed[first:last]:
            if all(_is_part(part, stored, array) for part, stored in weight.parts):
                if weight.value.nbytes == end - start and as_block(weight.value) is not None:
                    return list(weight.parts)
                found += weight.parts
        if not found:
            return []
        marks, unit = np.zeros((end - start) // array.itemsize, bool), array.itemsize

        def marks_of(view: Array) -> Array:
            strides = [step // unit for step in view.strides]
            return np.ndarray(view.shape, bool, marks, (_address(view) - start) // unit, strides)

        for part, _ in found:
            marks_of(part)[...] = True
        return found if marks_of(array).all() else []

    def _copy(self, part: Array, stored: Array, array: Array) -> dict[str, Any]:
        """A narrow dtype is packed as the integers that carry its bits."""
        return {
            "dtype": dtype_name(array.dtype if stored.dtype == part.dtype else stored.dtype),
            "shape": list(part.shape),
            "from": _view(stored, self._weights_address),
            "to": _view(part, byte_bounds(array)[0]),
        }


def _address(array: Array) -> int:
    return array.ctypes.data


def _view(array: Array, origin: int) -> dict[str, Any]:
    if not array.size:
        return {"offset": 0, "strides": [0] * array.ndim}
    strides = [step if n > 1 else 0 for n, step in zip(array.shape, array.strides, strict=True)]
    return {"offset": _address(array) - origin, "strides": strides}


def as_block(array: Array) -> Array | None:
    """The bytes of an array that fills a stretch of memory, with its axes in whatever order."""
    ordered = array.transpose(sorted(range(array.ndim), key=lambda axis: -array.strides[axis]))
    return ordered.reshape(-1).view(np.uint8) if ordered.flags.c_contiguous else None


def _is_part(part: Array, stored: Array, array: Array) -> bool:
    (start, end), (first, last) = byte_bounds(array), byte_bounds(part)
    is_same_bits = part.dtype == stored.dtype and part.itemsize == array.itemsize
    is_in_step = not any(n % array.itemsize for n in (first - start, *part.strides))
    return (
        start <= first
        and last <= end
        and is_in_step
        and (is_same_bits or part.dtype == array.dtype)
    )


class ArrayReader:
    """An array from a blob is a view of it. None can be written."""

    def __init__(self, blobs: Sequence[memoryview], unpackings: Sequence[dict[str, Any]]) -> None:
        self._blobs, self._unpackings = blobs, unpackings
        self._unpacked: dict[int, Array] = {}

    def read(self, fields: dict[str, Any]) -> Array:
        memory = self._blobs[fields["blob"]] if "blob" in fields else self._unpack(fields)
        array = _strided(memory, fields["dtype"], fields["shape"], fields)
        if array.dtype == dtypes.bool_ and np.frombuffer(memory, np.uint8).max(initial=0) > 1:
            array = np.asarray(array.view(np.uint8) != 0)  # kernels rely on a bool being 0 or 1
        array.flags.writeable = False
        return array

    def _unpack(self, fields: dict[str, Any]) -> Array:
        number = fields["unpacking"]
        if number not in self._unpacked:
            recipe = self._unpackings[number]
            memory = self._unpacked[number] = np.zeros(recipe["bytes"], np.uint8)
            for copy in recipe["copies"]:
                stored = _strided(self._blobs[WEIGHTS], copy["dtype"], copy["shape"], copy["from"])
                if stored.nbytes > len(self._blobs[WEIGHTS]):
                    raise ValueError("a packed weight is larger than all of the weights")
                _strided(memory, recipe["dtype"], copy["shape"], copy["to"])[...] = stored
        return self._unpacked[number]


def _strided(memory: memoryview | Array, name: str, shape: list[int], view: Any) -> Array:
    dtype, offset, strides = named_dtype(name), view["offset"], view["strides"]
    if dtype.hasobject or min(shape, default=0) < 0:
        raise ValueError(f"a blob can't hold {name}{shape}")
    if 0 in shape:
        return np.empty(shape, dtype)
    # Python's integers can't overflow, as NumPy's own check might.
    reaches = [(n - 1) * step for n, step in zip(shape, strides, strict=True)]
    first, last = (offset + sum(pick(reach, 0) for reach in reaches) for pick in (min, max))
    if first < 0 or last + dtype.itemsize > len(memory):
        raise ValueError(f"an array of {name}{shape} lies outside its blob")
    # Through `frombuffer`, which unlike `ndarray` keeps a mapping from being closed under it.
    return np.ndarray(shape, dtype, np.frombuffer(memory, np.uint8), offset, strides)
