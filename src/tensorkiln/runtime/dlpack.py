"""Exchanges arrays with other libraries by DLPack. No other module looks inside a capsule.

NumPy makes and consumes the capsules, so that their deleters are native code. It knows neither
bfloat16 nor GPUs, so a capsule is relabelled on its way: as uint16, and as the host's memory.
"""

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array, DType

UNSIGNED, BFLOAT = 1, 4  # DLPack's codes for kinds of number
HOST = (1, 0)  # its kind of device, and the number of that device

UNVERSIONED, VERSIONED = b"dltensor", b"dltensor_versioned"
TENSOR_OFFSETS = {UNVERSIONED: 0, VERSIONED: 32}  # in each kind of capsule
FLAGS_OFFSET, READ_ONLY = 24, 1  # in a versioned capsule

_HAS_VERSIONS = np.lib.NumpyVersion(np.__version__) >= "2.1.0"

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


def _is_read_only(capsule: Any) -> bool:
    """An unversioned capsule has no flags, and by convention its memory may be written."""
    if _capsule_name(capsule) != VERSIONED:
        return False
    flags = ctypes.c_uint64.from_address(_capsule_address(capsule, VERSIONED) + FLAGS_OFFSET)
    return bool(flags.value & READ_ONLY)


def array_at(
    place: tuple[int, bool],
    shape: tuple[int, ...],
    strides: tuple[int, ...] | None,
    dtype: DType,
    owner: object,
) -> Array:
    """`place` is an address, and whether it is read-only. The array keeps `owner` alive."""
    item = f"|V{dtype.itemsize}"
    interface = {"data": place, "shape": shape, "strides": strides, "typestr": item, "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(dtype)


def to_capsule(array: Array, device: tuple[int, int] = HOST, **options: Any) -> Any:
    """The capsule keeps the array alive. The options are those of `__dlpack__`."""
    if not _HAS_VERSIONS:
        options.pop("max_version", None)
    is_bfloat16 = dtypes.name_of(array.dtype) == "bfloat16"
    capsule = (array.view(np.uint16) if is_bfloat16 else array).__dlpack__(**options)
    described = description(capsule)
    if device != HOST:
        described.device[:] = device
    if is_bfloat16:
        described.code = BFLOAT
    return capsule


def from_dlpack(tensor: Any) -> Array:
    """A view of a tensor in the host's memory."""
    return _Import(tensor, None).view()[0]


def from_capsule(capsule: Any) -> Array:
    return from_dlpack(SimpleNamespace(__dlpack__=lambda **_: capsule))


def from_device(tensor: Any, stream: int | None) -> tuple[Array, object]:
    """An array that the host must not read, and what keeps its memory."""
    return _Import(tensor, {"stream": stream}).view()


class _Import:
    """Stands for a tensor before NumPy. Each export has a description of its own to relabel."""

    def __init__(self, tensor: Any, device_options: dict[str, Any] | None) -> None:
        self._tensor, self._device_options = tensor, device_options

    def __dlpack__(self, **options: Any) -> Any:
        if self._device_options:
            version = {key: value for key, value in options.items() if key == "max_version"}
            options = version | self._device_options
        capsule = self._tensor.__dlpack__(**options)
        self._described = described = description(capsule)
        self._is_read_only = _is_read_only(capsule)
        self._code, self._device = described.code, described.device[:]
        if described.code == BFLOAT:
            described.code = UNSIGNED
        if self._device_options:
            described.device[:] = HOST
        return capsule

    def view(self) -> tuple[Array, object]:
        """NumPy's own view of an unversioned capsule is read-only, so another is made."""
        x = np.from_dlpack(self)
        # The capsule's deleter must see the labels that its producer gave it.
        self._described.code, self._described.device[:] = self._code, self._device
        dtype = dtypes.named("bfloat16") if self._code == BFLOAT else x.dtype
        place = x.ctypes.data, self._is_read_only
        return array_at(place, x.shape, x.strides, dtype, x.base), x.base
