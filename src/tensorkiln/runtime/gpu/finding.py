"""Finds GPUs by name, or by what they must run."""

from functools import cache
from importlib import import_module

from tensorkiln.errors import DeviceError
from tensorkiln.runtime.gpu.device import Device
from tensorkiln.targets import Target

# Each has `find_devices()`, which gives at least one device or raises `DeviceError`.
BACKENDS = {"cuda": "cuda", "amdgpu": "hip", "sim": "simulated"}


@cache
def devices_of(kind: str) -> tuple[Device, ...]:
    return tuple(import_module(f"{__package__}.{BACKENDS[kind]}").find_devices())


def open_device(wanted: Target | str) -> Device:
    """The first device that runs a target, or the one with a name like "cuda" or "cuda:1"."""
    if isinstance(wanted, Target):
        found = devices_of(wanted.kind)
        for device in found:
            if device.can_run(wanted):
                return device
        raise unable_to_run(wanted, *found)
    kind, _, number = wanted.partition(":")
    if kind not in BACKENDS or not (number or "0").isdecimal():
        raise DeviceError(f"{wanted!r} isn't a GPU's name, like 'cuda', 'amdgpu:1' or 'sim'.")
    found = devices_of(kind)
    if int(number or 0) >= len(found):
        names = ", ".join(device.properties.name for device in found)
        raise DeviceError(f"There is no {wanted}. This machine has {names}.")
    return found[int(number or 0)]


def unable_to_run(target: Target, *devices: Device) -> DeviceError:
    found = [device.properties for device in devices]
    listing = ", and ".join(f"{x.name} ({x.model}) is {x.architecture}" for x in found)
    return DeviceError(
        f"This code was compiled for {target.name}, but {listing}.\n"
        f"  Compile it for '{found[0].kind}:{found[0].architecture}'."
    )
