"""Stands in for `onnxruntime`.

    import tensorkiln.compat.onnxruntime as onnxruntime

For a library that imports it itself, first set `sys.modules["onnxruntime"]` to this module.
"""

from tensorkiln.compat.onnxruntime import capi
from tensorkiln.compat.onnxruntime.description import ModelMetadata, NodeArg
from tensorkiln.compat.onnxruntime.environment import (
    __version__,
    disable_telemetry_events,
    enable_telemetry_events,
    get_build_info,
    get_version_string,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_global_thread_pool_sizes,
    set_seed,
)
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
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_seed",
]
