"""Execution providers, as names for devices."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tensorkiln.errors import DeviceError
from tensorkiln.runtime.gpu.discovery import open_device, real_devices, target_for

CPU_PROVIDER = "CPUExecutionProvider"
# The kind of device for each, if we have that kind. The first of a kind is the one that we list.
GPU_PROVIDERS = {
    "CUDAExecutionProvider": "cuda",
    "TensorrtExecutionProvider": "cuda",
    "NvTensorRTRTXExecutionProvider": "cuda",
    "MIGraphXExecutionProvider": "amdgpu",
    "ROCMExecutionProvider": "amdgpu",
    "DmlExecutionProvider": None,
    "WebGpuExecutionProvider": None,
}

Providers = Sequence[str | tuple[str, Mapping[Any, Any]]]
ProviderOptions = Sequence[Mapping[Any, Any]]


class Choice(NamedTuple):
    provider: str = CPU_PROVIDER
    device: str | None = None  # a GPU's name

    def options(self) -> dict[str, dict[str, str]]:
        own = {"device_id": self.device.partition(":")[2]} if self.device else {}
        return {self.provider: own, CPU_PROVIDER: {}}


def choose_provider(providers: Providers | None, options: ProviderOptions | None) -> Choice:
    """The first that can be used. The CPU takes a GPU's place only if it is listed too."""
    listed = _with_options([providers] if isinstance(providers, str) else providers or (), options)
    choice, obstacles = None, {}
    for name, settings in listed:
        try:
            choice = _choice(name, settings)
            break
        except DeviceError as error:
            obstacles[name] = f"The provider '{name}' is not available. {error}"
    if choice is None and (gpus := [name for name in obstacles if name in GPU_PROVIDERS]):
        raise DeviceError(f"{obstacles[gpus[0]]}\n  To allow the CPU, list '{CPU_PROVIDER}' too.")
    choice = choice or Choice()
    for obstacle in obstacles.values():
        warnings.warn(f"{obstacle}\n  Using '{choice.provider}'.", stacklevel=3)
    return choice


def _with_options(
    providers: Providers, options: ProviderOptions | None
) -> list[tuple[str, Mapping[Any, Any]]]:
    pairs = []
    for number, provider in enumerate(providers):
        match provider:
            case str(name):
                pairs.append((name, options[number] if options and number < len(options) else {}))
            case (str(name), Mapping() as settings):
                pairs.append((name, settings))
            case _:
                raise ValueError(f"a provider is a name or a (name, options), not {provider!r}")
    return pairs


def _choice(name: str, settings: Mapping[Any, Any]) -> Choice:
    if name == CPU_PROVIDER:
        return Choice()
    if not (kind := GPU_PROVIDERS.get(name)):
        raise DeviceError("tensorkiln has nothing like it.")
    device = open_device(f"{kind}:{settings.get('device_id', 0)}")
    target_for(device)  # it may be too old
    return Choice(name, device.properties.name)


def _providers_of(kinds: set[str]) -> list[str]:
    firsts = {kind: name for name, kind in reversed(GPU_PROVIDERS.items()) if kind in kinds}
    return [*sorted(firsts.values()), CPU_PROVIDER]


def get_available_providers() -> list[str]:
    return _providers_of({device.properties.kind for device in real_devices()})


def get_all_providers() -> list[str]:
    return _providers_of({"cuda", "amdgpu"})


def get_device() -> str:
    return "GPU" if real_devices() else "CPU"
