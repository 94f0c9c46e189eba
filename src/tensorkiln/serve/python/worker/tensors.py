"""A model's tensors: named NumPy arrays."""

from typing import Any

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.runtime import dlpack
from tensorkiln.serve.protocol import join_strings, split_strings
from tensorkiln.serve.python.channel import STRING, type_number
from tensorkiln.serve.python.worker.errors import TritonModelException, as_text


class Tensor:
    """A named view of an array, which is copied only when the tensor is sent."""

    __slots__ = ("__weakref__", "_array", "_name")

    def __init__(self, name: str | bytes, array: Any) -> None:
        self._name = name if type(name) is str else as_text(name)
        if type(array) is not np.ndarray or type_number(array.dtype) is None:
            array = _sendable(self._name, array)
        self._array: Array = array

    def name(self) -> str:
        return self._name

    def as_numpy(self) -> Array:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def triton_dtype(self) -> int | None:
        return type_number(self._array.dtype)

    def is_cpu(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"Tensor({self._name!r}, {self._array!r})"

    @staticmethod
    def from_dlpack(name: str | bytes, tensor: Any) -> "Tensor":
        """`tensor` is a capsule, or has `__dlpack__`."""
        if isinstance(tensor, Tensor):
            return Tensor(name, tensor._array)
        view = dlpack.from_dlpack if hasattr(tensor, "__dlpack__") else dlpack.from_capsule
        try:
            array = view(tensor)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            message = f"'{as_text(name)}' must be a DLPack tensor in the CPU's memory: {error}"
            raise TritonModelException(message) from None
        return Tensor(name, array)

    def to_dlpack(self) -> Any:
        if self.triton_dtype() == STRING:
            raise TritonModelException(f"'{self._name}' holds strings, which DLPack can't.")
        # This kind of capsule, which every library takes, can't say that it is read-only.
        return dlpack.to_capsule(np.require(self._array, requirements=["C", "W"]))

    def __dlpack__(self, stream: None = None, *, copy: bool | None = None, **_: Any) -> Any:
        return (Tensor(self._name, self._array.copy()) if copy else self).to_dlpack()

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.HOST


def _sendable(name: str, value: Any) -> Array:
    if value is None:
        raise TritonModelException(f"The tensor '{name}' needs an array, not None.")
    array = np.asarray(value)
    if array.dtype.kind in "SUT":
        return array.astype(object)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if type_number(array.dtype) is None:
        raise TritonModelException(
            f"'{name}' has dtype {array.dtype}, which Triton has no type for."
        )
    return array


def checked_tensors(tensors: Any, role: str) -> list[Tensor]:
    if not isinstance(tensors, (list, tuple)):
        raise TritonModelException(f"{role} must be a list, not {type(tensors).__name__}.")
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TritonModelException(f"{role} must hold Tensors, not {type(tensor).__name__}.")
    return list(tensors)


def named(tensors: list[Tensor], name: str) -> Tensor | None:
    for tensor in tensors:
        if tensor._name == name:
            return tensor
    return None


def serialize_byte_tensor(input_tensor: Array) -> bytes | None:
    if input_tensor.dtype.kind not in "OS":
        return None
    return join_strings(input_tensor.flat)


def deserialize_bytes_tensor(encoded_tensor: Any) -> Array:
    return split_strings("encoded_tensor", memoryview(encoded_tensor).cast("B"))
