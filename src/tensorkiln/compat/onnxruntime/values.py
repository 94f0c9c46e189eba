"""OrtValue and IOBinding. All memory is the host's, so both are thin wrappers of arrays."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from tensorkiln.compat.onnxruntime.description import type_of
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import DeviceError, InputError
from tensorkiln.runtime.dlpack import from_dlpack


def _check_device(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise DeviceError(f"values can only be on 'cpu', not on {device_type!r}")


def _dtype(element_type: Any) -> DType:
    """From NumPy's type, or from ONNX's number for it."""
    if not isinstance(element_type, int):
        dtype: DType = np.dtype(element_type)
        return dtype
    from tensorkiln.frontend.onnx.element_types import dtype_of

    return dtype_of(element_type)


def _array_at(address: int, shape: Sequence[int], element_type: Any) -> Array:
    dtype = _dtype(element_type)
    size = math.prod(shape) * dtype.itemsize
    if dtype.hasobject or (size and not address):
        raise InputError(f"there can't be a tensor of {dtype} at the address {address}")
    return np.ndarray(shape, dtype, memoryview((ctypes.c_char * size).from_address(address)))


class OrtValue:
    """A tensor, a sequence, a map or an empty optional. It shares the memory that it is given."""

    def __init__(self, value: Any) -> None:
        self._value = value

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> Self:
        _check_device(device_type)
        return cls(np.asarray(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, onnx_element_type: int) -> Self:
        return cls(np.asarray(data, order="C").view(_dtype(onnx_element_type)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> Self:
        return cls.ortvalue_from_numpy(np.zeros(shape, _dtype(element_type)), device_type)

    @classmethod
    def from_dlpack(cls, data: Any) -> Self:
        return cls.ortvalue_from_numpy(from_dlpack(data))

    def numpy(self) -> Array:
        if not isinstance(self._value, np.ndarray):
            raise InputError(f"this value is a {type(self._value).__name__}, not a tensor")
        return self._value

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype, copy=copy)

    def update_inplace(self, values: Any) -> None:
        self.numpy()[...] = np.asarray(values).reshape(self.shape())

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def element_type(self) -> int:
        from tensorkiln.frontend.onnx.element_types import code_of

        return code_of(self.numpy().dtype)

    def data_type(self) -> str:
        return type_of(self.numpy().dtype)

    def data_ptr(self) -> int:
        return self.numpy().ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self._value is not None

    def is_tensor(self) -> bool:
        return isinstance(self._value, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._value, list) and not any(isinstance(x, dict) for x in self._value)

    def is_sparse_tensor(self) -> bool:
        return False


def unwrapped(value: Any) -> Any:
    return value._value if type(value) is OrtValue else value


class IOBinding:
    """Inputs and outputs for `run_with_iobinding`. An output with a buffer is written in place."""

    def __init__(self, session: object) -> None:
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, Array | None] = {}
        self._results: list[Any] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = ortvalue

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        _check_device(device_type)
        self._inputs[name] = _array_at(buffer_ptr, shape, element_type)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name] = ortvalue.numpy()

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        _check_device(device_type)
        if buffer_ptr is None:
            self._outputs[name] = None
        elif element_type is None or shape is None:
            raise InputError(f"the buffer for '{name}' needs an element_type and a shape")
        else:
            self._outputs[name] = _array_at(buffer_ptr, shape, element_type)

    def get_outputs(self) -> list[OrtValue]:
        return list(map(OrtValue, self._results))

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [x if x is None else x.copy() for x in self._results]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results = []

    def synchronize_inputs(self) -> None:
        """A run is over when it returns, so there is nothing to wait for."""

    def synchronize_outputs(self) -> None:
        """A run is over when it returns, so there is nothing to wait for."""
