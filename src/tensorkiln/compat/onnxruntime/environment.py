"""The functions of the module itself: its version, and settings for the whole process."""

from typing import Any

import tensorkiln

__version__ = "1.32.0"  # the release whose interface this follows, since libraries check for one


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
