"""The functions of the module itself: what is available, and settings for the whole process."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import tensorkiln

__version__ = "1.32.0"  # the release whose interface this follows, since libraries check for one

CPU_PROVIDER = "CPUExecutionProvider"

Providers = Sequence[str | tuple[str, Mapping[Any, Any]]]


def check_providers(providers: Providers | None) -> None:
    """Like a build of ONNX Runtime that lacks a provider, this warns and goes on with the CPU."""
    for provider in [providers] if isinstance(providers, str) else providers or ():
        match provider:
            case str(name) | (str(name), Mapping()):
                if name != CPU_PROVIDER:
                    message = f"The provider '{name}' is not available. Using '{CPU_PROVIDER}'."
                    warnings.warn(message, stacklevel=3)
            case _:
                raise ValueError(f"a provider is a name or a (name, options), not {provider!r}")


def get_available_providers() -> list[str]:
    return [CPU_PROVIDER]


def get_all_providers() -> list[str]:
    return [CPU_PROVIDER]


def get_device() -> str:
    return "CPU"


def get_version_string() -> str:
    return __version__


def get_build_info() -> str:
    return f"tensorkiln {tensorkiln.__version__}, standing in for ONNX Runtime {__version__}"


def set_default_logger_severity(severity: int) -> None:
    """Nothing is logged."""


def set_default_logger_verbosity(verbosity: int) -> None:
    """Nothing is logged."""


def enable_telemetry_events() -> None:
    """There is no telemetry."""


def disable_telemetry_events() -> None:
    """There is no telemetry."""


def preload_dlls(*args: Any, **kwargs: Any) -> None:
    """There are no libraries to load."""


def set_global_thread_pool_sizes(intra_op_num_threads: int, inter_op_num_threads: int) -> None:
    """The one pool grows to what the sessions ask for."""


def set_seed(seed: int) -> None:
    """Only an operator's own `seed` attribute fixes its random numbers."""
