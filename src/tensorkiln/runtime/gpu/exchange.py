"""Passes tensors on a GPU to and from other libraries, by DLPack.

NumPy makes and consumes the capsules, so that their deleters are native code. It is told that the
memory is the host's. Such a *layout* is an array in all but one way: reading it would crash.
"""

from types import SimpleNamespace
from typing import Any

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array, DType
from tensorkiln.runtime.dlpack import BFLOAT, HOST, description, from_dlpack
from tensorkiln.runtime.gpu.device import HARDWARE, Device

DEVICE_TYPES = {"cuda": 2, "amdgpu": 10, "sim": 12}  # the last is for extensions
_KINDS = {code: kind for kind, code in DEVICE_TYPES.items()}

# What `__dlpack__` calls each kind's default stream, and its request for no ordering at all.
DEFAULT_STREAMS = {"cuda": 1, "amdgpu": 0, "sim": None}
UNORDERED = -1

_HAS_VERSIONS = np.lib.NumpyVersion(np.__version__) >= "2.1.0"


def dlpack_device(device: Device) -> tuple[int, int]:
    return DEVICE_TYPES[device.properties.kind], device.properties.number


def device_name(value: Any) -> str | None:
    """None unless it is a DLPack tensor on a GPU."""
    if type(value) is np.ndarray or not hasattr(value, "__dlpack_device__"):
        return None
    code, number = value.__dlpack_device__()
    kind = _KINDS.get(code)
    return f"{kind}:{number}" if kind in HARDWARE else kind


def layout(
    place: tuple[int, bool],
    shape: tuple[int, ...],
    strides: tuple[int, ...] | None,
    dtype: DType,
    owner: object,
) -> Array:
    """`place` is an address, and whether it is read-only."""
    item = f"|V{dtype.itemsize}"
    interface = {"data": place, "shape": shape, "strides": strides, "typestr": item, "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(dtype)


def give(array: Array, device: tuple[int, int], max_version: tuple[int, int] | None) -> Any:
    """A capsule that keeps the array alive."""
    is_bfloat16 = dtypes.name_of(array.dtype) == "bfloat16"
    options: dict[str, Any] = {"max_version": max_version} if max_version and _HAS_VERSIONS else {}
    capsule = (array.view(np.uint16) if is_bfloat16 else array).__dlpack__(**options)
    described = description(capsule)
    described.device[:] = device
    if is_bfloat16:
        described.code = BFLOAT
    return capsule


def take(tensor: Any, device: Device) -> tuple[Array, object]:
    """The tensor's layout, and what keeps its memory. The default stream waits for its writers."""
    disguised = _Disguised(tensor, DEFAULT_STREAMS[device.properties.kind])
    with device.current():  # a stream's number means one of the current device's
        array = from_dlpack(disguised)
    disguised.described.device[:] = dlpack_device(device)  # its deleter may look
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return array, owner


class _Disguised:
    def __init__(self, tensor: Any, stream: int | None) -> None:
        self._tensor, self._stream = tensor, stream

    def __dlpack__(self, **options: Any) -> Any:
        version = {key: value for key, value in options.items() if key == "max_version"}
        capsule = self._tensor.__dlpack__(stream=self._stream, **version)
        self.described = description(capsule)
        self.described.device[:] = HOST
        return capsule
