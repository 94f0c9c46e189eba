"""Views another library's tensor as an array. NumPy does so itself for all but bfloat16."""

import ctypes
from typing import Any

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array

UNSIGNED, BFLOAT = 1, 4  # DLPack's codes for kinds of number

# Where that code is in each kind of capsule. A `DLTensor` has it after its data, device and rank.
CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 32 + 20}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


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
        if (name := _capsule_name(capsule)) in CODE_OFFSETS:
            code = kind_code(capsule, name)
            if code.value == BFLOAT:
                code.value, self.is_bfloat16 = UNSIGNED, True
        return capsule


def kind_code(capsule: Any, name: bytes) -> ctypes.c_uint8:
    return ctypes.c_uint8.from_address(_capsule_address(capsule, name) + CODE_OFFSETS[name])
