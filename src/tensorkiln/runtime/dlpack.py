"""Views another library's tensor as an array. NumPy does so itself for all but bfloat16."""

import ctypes
from typing import Any

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array

UNSIGNED, BFLOAT = 1, 4  # DLPack's codes for kinds of number
HOST = (1, 0)  # its kind of device, and the number of that device

TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}  # in each kind of capsule

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Description(ctypes.Structure):
    """The start of a `DLTensor`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
    )


def description(capsule: Any) -> Description:
    name = _capsule_name(capsule)
    if name not in TENSOR_OFFSETS:
        raise BufferError("its __dlpack__ gave no unused DLPack capsule")
    return Description.from_address(_capsule_address(capsule, name) + TENSOR_OFFSETS[name])


def from_dlpack(tensor: Any) -> Array:
    disguised = _Disguised(tensor)
    array = np.from_dlpack(disguised)
    return array.view(dtypes.named("bfloat16")) if disguised.is_bfloat16 else array


class _Disguised:
    """Exports the tensor, calling bfloat16 uint16. Each export has a description of its own."""

    def __init__(self, tensor: Any) -> None:
        self._tensor, self.is_bfloat16 = tensor, False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._tensor.__dlpack__(**options)
        if (described := description(capsule)).code == BFLOAT:
            described.code, self.is_bfloat16 = UNSIGNED, True
        return capsule


def kind_code(capsule: Any, name: bytes) -> ctypes.c_uint8:
    return ctypes.c_uint8.from_buffer(description(capsule), Description.code.offset)
