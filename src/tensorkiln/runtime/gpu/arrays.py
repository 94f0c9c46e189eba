"""An array in a GPU's memory."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tensorkiln import dtypes
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import InputError
from tensorkiln.runtime.dlpack import HOST, array_at, from_dlpack, to_capsule
from tensorkiln.runtime.gpu import exchange
from tensorkiln.runtime.gpu.device import DEFAULT_STREAM, Device
from tensorkiln.runtime.gpu.discovery import open_device
from tensorkiln.runtime.gpu.memory import Lease

# Kernels load and store vectors of this many bytes, which must be aligned.
VECTOR_BYTES = 16


class DeviceArray:
    """An array on a GPU, such as "cuda", "amdgpu:1" or "sim". Other libraries take it by DLPack.

    A DLPack tensor that is on that device already is viewed. Anything else is copied there.
    """

    # Whatever may still be writing it comes before the end of the device's default stream.
    _device: Device
    _address: int
    _owner: object  # keeps the memory
    _shape: tuple[int, ...]
    _dtype: DType
    _strides: tuple[int, ...] | None  # in bytes, unless it is contiguous
    _is_writable: bool

    def __new__(cls, value: Any, device: str) -> Self:
        wanted = open_device(device)
        if found := cls._of(value):
            if found._device is wanted:
                return found
            value = found.numpy()
        is_foreign = hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)
        array = from_dlpack(value) if is_foreign else np.asarray(value)
        dtype = array.dtype.newbyteorder("=")
        if dtype == dtypes.string or dtype not in dtypes.SUPPORTED:
            raise InputError(f"An array on a GPU holds numbers, and can't be of {array.dtype}.")
        result = cls._empty(wanted, array.shape, dtype, "an array")
        result._upload(np.asarray(array, dtype), DEFAULT_STREAM)
        return result

    @classmethod
    def _at(
        cls, device: Device, address: int, shape: tuple[int, ...], dtype: DType, owner: object
    ) -> Self:
        self = object.__new__(cls)
        self._device, self._address, self._owner = device, address, owner
        self._shape, self._dtype, self._strides, self._is_writable = shape, dtype, None, True
        return self

    @classmethod
    def _empty(cls, device: Device, shape: tuple[int, ...], dtype: DType, purpose: str) -> Self:
        lease = Lease(device, math.prod(shape) * dtype.itemsize, purpose)
        return cls._at(device, lease.allocation.address, shape, dtype, lease)

    @classmethod
    def _of(cls, value: object) -> Self | None:
        """A view of the value, if it is a DLPack tensor on a GPU."""
        if isinstance(value, cls):
            return value
        if not (name := exchange.device_name(value)):
            return None
        device = open_device(name)
        layout, owner = exchange.take(value, device)
        return cls._like(layout, device, layout.ctypes.data, owner)

    @classmethod
    def _like(
        cls, layout: Array, device: Device, address: int, owner: object, is_writable: bool = True
    ) -> Self:
        self = cls._at(device, address, layout.shape, layout.dtype, owner)
        self._is_writable = is_writable and layout.flags.writeable
        self._strides = None if layout.flags.c_contiguous else layout.strides
        return self

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def device(self) -> str:
        return self._device.properties.name

    @property
    def size(self) -> int:
        return math.prod(self._shape)

    @property
    def nbytes(self) -> int:
        return self.size * self._dtype.itemsize

    def copy(self) -> DeviceArray:
        """A contiguous copy on the same device."""
        result = self._copied(DEFAULT_STREAM)
        self._device.wait(DEFAULT_STREAM)
        return result

    def numpy(self) -> Array:
        """A copy in the host's memory."""
        if self._strides is None:
            return self._download(np.empty(self._shape, self._dtype), DEFAULT_STREAM)
        twin = self._twin()
        start, end = byte_bounds(twin)
        source = self._address + start - twin.ctypes.data
        self._device.download(start, source, end - start, DEFAULT_STREAM)
        return twin.copy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError(f"an array on {self.device} can only be copied to the host")
        return np.asarray(self.numpy(), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return exchange.dlpack_device(self._device)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        place = self.__dlpack_device__()
        if dl_device == HOST and copy is not False:
            return to_capsule(self.numpy(), max_version=max_version)
        if dl_device not in (None, place):
            raise BufferError(f"an array on {self.device} can't be viewed from another device")
        if copy:
            return self.copy().__dlpack__(max_version=max_version)
        if stream != exchange.UNORDERED:
            self._device.wait(DEFAULT_STREAM)
        if isinstance(self._owner, Lease):
            self._owner.allocation.is_shared = True
        return to_capsule(self._layout(), place, max_version=max_version)

    def __reduce__(self) -> tuple[object, ...]:
        return DeviceArray, (self.numpy(), self.device)

    def __repr__(self) -> str:
        return f"<tensorkiln.DeviceArray {self._dtype}{list(self._shape)} on {self.device}>"

    @property
    def _suits_kernels(self) -> bool:
        return self._strides is None and not self._address % VECTOR_BYTES

    def _layout(self) -> Array:
        place = self._address, not self._is_writable
        return array_at(place, self._shape, self._strides, self._dtype, owner=self)

    def _twin(self) -> Array:
        """An array on the host with the same strides, whose elements aren't set."""
        if self._strides is None:
            return np.empty(self._shape, self._dtype)
        start, end = byte_bounds(self._layout())
        memory = np.empty(end - start, np.uint8).data
        return np.ndarray(self._shape, self._dtype, memory, self._address - start, self._strides)

    def _view(self, function: Callable[[Array], Array]) -> DeviceArray:
        """What a function that slices or reshapes arrays gives: a view, wherever NumPy's is one."""
        view = function(twin := self._twin())
        if not np.may_share_memory(view, twin):
            return DeviceArray(function(self.numpy()), self.device)
        address = self._address + view.ctypes.data - twin.ctypes.data
        return self._like(view, self._device, address, self._owner, self._is_writable)

    def _copied(self, stream: int) -> DeviceArray:
        """No kernel gathers strided elements, so they go by way of the host."""
        result = DeviceArray._empty(self._device, self._shape, self._dtype, "a copy")
        if self._strides is None:
            result._copy_from(self, stream)
        else:
            result._upload(self.numpy(), stream)
        return result

    # The rest is for a contiguous array on the device, with the same shape on both sides.

    def _upload(self, array: Array, stream: int) -> None:
        if array.size:
            array = np.ascontiguousarray(array)
            self._device.upload(self._address, array.ctypes.data, array.nbytes, stream)

    def _download(self, array: Array, stream: int) -> Array:
        if not (array.flags.c_contiguous and array.dtype.isnative):
            array[...] = self._download(np.empty(self._shape, self._dtype), stream)
        elif array.size:
            self._device.download(array.ctypes.data, self._address, array.nbytes, stream)
        return array

    def _copy_from(self, other: DeviceArray, stream: int) -> None:
        if size := self.nbytes:
            self._device.copy(self._address, other._address, size, stream)
