"""Finds GPUs by name, or by what they must run."""

import contextlib
import threading
from importlib import import_module

from tensorkiln.errors import DeviceError
from tensorkiln.runtime.gpu.device import HARDWARE, Device
from tensorkiln.targets import GPU_TARGETS, Target

# Each module has `find_devices()`, which gives at least one device or raises `DeviceError`.
BACKENDS = {"cuda": "cuda", "amdgpu": "hip", "sim": "simulated"}

# A device is known by its identity, so there must never be two objects for one.
_found: dict[str, tuple[Device, ...]] = {}
_lock = threading.Lock()


def devices_of(kind: str) -> tuple[Device, ...]:
    if kind not in _found:
        backend = import_module(f"{__package__}.{BACKENDS[kind]}")
        with _lock:
            _found[kind] = _found.get(kind) or tuple(backend.find_devices())
    return _found[kind]


def real_devices() -> list[Device]:
    found: list[Device] = []
    for kind in HARDWARE:
        with contextlib.suppress(DeviceError):
            found += devices_of(kind)
    return found


def open_device(wanted: Target | str) -> Device:
    """The first device that runs a target, or the one with a name like "cuda" or "cuda:1"."""
    if isinstance(wanted, Target):
        found = devices_of(wanted.kind)
        for device in found:
            if device.can_run(wanted):
                return device
        raise unable_to_run(wanted, *found)
    kind, _, number = str(wanted).partition(":")
    if kind not in BACKENDS or not (number or "0").isdecimal():
        raise DeviceError(f"{wanted!r} isn't a GPU's name, like 'cuda', 'amdgpu:1' or 'sim'.")
    found = devices_of(kind)
    if int(number or 0) >= len(found):
        names = ", ".join(device.properties.name for device in found)
        raise DeviceError(f"There is no {wanted}. This machine has {names}.")
    return found[int(number or 0)]


def target_for(device: Device) -> str:
    """The name of the newest target that the device can run."""
    about = device.properties
    if about.kind not in HARDWARE:
        return about.kind
    for name, target in reversed(GPU_TARGETS.items()):
        if device.can_run(target):
            return name
    known = ", ".join(x.cpu for x in GPU_TARGETS.values() if x.kind == about.kind)
    raise DeviceError(f"{_describe(device)}, and tensorkiln compiles only for {known}.")


def exact_target(name: str) -> str:
    """The targets "cuda" and "amdgpu" mean this machine's first GPU of that kind."""
    return target_for(open_device(name)) if name in HARDWARE else name


def unable_to_run(target: Target, *devices: Device) -> DeviceError:
    return DeviceError(
        f"This code was compiled for {target.name}, but {', and '.join(map(_describe, devices))}.\n"
        f"  Compile it with target='{target_for(devices[0])}'."
    )


def _describe(device: Device) -> str:
    about = device.properties
    return f"{about.name} ({about.model}) is {about.architecture}"
