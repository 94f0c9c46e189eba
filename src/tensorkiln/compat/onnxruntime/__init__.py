"""Stands in for `onnxruntime`.

    import tensorkiln.compat.onnxruntime as onnxruntime

For a library that imports it itself, first call `install()`.
"""

from typing import Any

import tensorkiln
from tensorkiln.compat.onnxruntime import capi
from tensorkiln.compat.onnxruntime.description import ModelMetadata, NodeArg
from tensorkiln.compat.onnxruntime.installation import install
from tensorkiln.compat.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from tensorkiln.compat.onnxruntime.providers import (
    get_all_providers,
    get_available_providers,
    get_device,
)
from tensorkiln.compat.onnxruntime.session import InferenceSession
from tensorkiln.compat.onnxruntime.values import IOBinding, OrtValue

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "__version__",
    "capi",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_seed",
]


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
