"""A MIGraphX argument: a tensor's memory, with its shape."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

import tensorkiln as kiln
from tensorkiln import dtypes
from tensorkiln.compat.migraphx.shapes import shape as Shape
from tensorkiln.compat.migraphx.shapes import type_name
from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError


class argument(np.ndarray[Any, Any]):
    """Views any buffer, without a copy.

    It is an array underneath only because, before Python 3.12, nothing else can be a buffer itself.
    """

    def __new__(cls, data: Any) -> argument:
        array = np.asarray(data if hasattr(data, "__array__") else memoryview(data))
        if not array.dtype.isnative or min(array.strides, default=0) < 0:
            array = array.astype(array.dtype.newbyteorder("="), order="C")
        type_name(array.dtype)
        return (array if array.ndim else np.ndarray((1,), array.dtype, array, 0, (0,))).view(cls)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """Arithmetic gives plain arrays."""
        return np.asarray(array)[()] if return_scalar else np.asarray(array)

    def get_shape(self) -> Shape:
        is_standard = self.flags.c_contiguous and self.strides != (0,)
        strides = None if is_standard else [step // self.itemsize for step in self.strides]
        return Shape(type_name(self.dtype), self.shape, strides)

    def data_ptr(self) -> int:
        return self.ctypes.data

    def tolist(self) -> Any:
        """The elements in one flat list."""
        return np.asarray(self).ravel().tolist()

    def __eq__(self, other: object) -> Any:
        if not isinstance(other, argument):
            return np.asarray(self) == other
        return self.dtype == other.dtype and np.array_equal(np.asarray(self), np.asarray(other))

    def __ne__(self, other: object) -> Any:
        equal = self == other
        return not equal if isinstance(other, argument) else ~equal

    def __repr__(self) -> str:
        return np.array2string(np.asarray(self).ravel(), separator=", ")[1:-1]

    __str__ = __repr__

    @staticmethod
    def save(arg: argument, filename: str | os.PathLike[str]) -> None:
        array = np.asarray(argument(arg))
        kiln.save(array.reshape(()) if array.shape + array.strides == (1, 0) else array, filename)

    @staticmethod
    def load(filename: str | os.PathLike[str]) -> argument:
        from tensorkiln.api.saving import load_array

        return argument(load_array(filename))


def _over(memory: Any, s: Shape) -> argument:
    strides = [step * s.type_size() for step in s.strides()]
    return argument(np.ndarray(s.lens(), s.dtype, memory, 0, strides))


def generate_argument(s: Shape, seed: int = 0) -> argument:
    """Floats are from -1 to 1. Wide integers are usually indices or masks, so they are 0 or 1."""
    count, generator = s.bytes() // s.type_size(), np.random.default_rng(seed)
    values: Array
    if dtypes.is_float(s.dtype):
        values = generator.uniform(-1, 1, count)
    else:
        is_data = dtypes.is_integer(s.dtype) and s.type_size() <= 2
        low, high = (dtypes.lowest(s.dtype), dtypes.highest(s.dtype)) if is_data else (0, 1)
        values = generator.integers(int(low), int(high), count, endpoint=True)
    return _over(values.astype(s.dtype), s)


def fill_argument(s: Shape, value: float) -> argument:
    return _over(np.full(s.bytes() // s.type_size(), value, s.dtype), s)


def create_argument(s: Shape, values: Sequence[float]) -> argument:
    if len(values) != s.elements():
        raise InputError(f"the shape {s} takes {s.elements()} values, not {len(values)}.")
    result = fill_argument(s, 0)
    result[...] = np.reshape(values, s.lens())
    return result


def argument_from_pointer(shape: Shape, address: int) -> argument:
    """The memory must be the host's, and the caller keeps it alive."""
    return _over((ctypes.c_char * shape.bytes()).from_address(address), shape)


def to_gpu(arg: Any, host: bool = False) -> argument:
    """A copy. It stays in the host's memory, since a run on a GPU moves its own arguments."""
    return argument(np.array(argument(arg)))


def from_gpu(arg: Any) -> argument:
    return to_gpu(arg)


def allocate_gpu(s: Shape, host: bool = False) -> argument:
    return fill_argument(s, 0)


def gpu_sync() -> None:
    """A run is over when it returns, so there is nothing to wait for."""
