"""Passes tensors on a GPU to and from other libraries, by DLPack.

A tensor's *layout* is an array in all but one way: reading it would crash.
"""

from typing import Any

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.runtime import dlpack
from tensorkiln.runtime.gpu.device import HARDWARE, Device

DEVICE_TYPES = {"cuda": 2, "amdgpu": 10, "sim": 12}  # the last is for extensions
_KINDS = {code: kind for kind, code in DEVICE_TYPES.items()}

# What `__dlpack__` calls each kind's default stream, and its request for no ordering at all.
DEFAULT_STREAMS = {"cuda": 1, "amdgpu": 0, "sim": None}
UNORDERED = -1


def dlpack_device(device: Device) -> tuple[int, int]:
    return DEVICE_TYPES[device.properties.kind], device.properties.number


def device_name(value: Any) -> str | None:
    """The name of the GPU that a DLPack tensor is on, or None for any other value."""
    if type(value) is np.ndarray or not hasattr(value, "__dlpack_device__"):
        return None
    code, number = value.__dlpack_device__()
    kind = _KINDS.get(code)
    return f"{kind}:{number}" if kind in HARDWARE else kind


def take(tensor: Any, device: Device) -> tuple[Array, object]:
    """The tensor's layout, and what keeps its memory. The default stream waits for its writers."""
    with device.current():  # a stream's number means one of the current device's
        return dlpack.from_device(tensor, DEFAULT_STREAMS[device.properties.kind])
