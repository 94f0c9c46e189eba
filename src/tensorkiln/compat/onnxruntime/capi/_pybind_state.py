"""Where some libraries find ONNX Runtime's providers, options and errors."""

from tensorkiln.compat.onnxruntime.capi.onnxruntime_pybind11_state import *  # noqa: F403
from tensorkiln.compat.onnxruntime.options import (
    ExecutionMode,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from tensorkiln.compat.onnxruntime.providers import (
    get_all_providers,
    get_available_providers,
    get_device,
)
