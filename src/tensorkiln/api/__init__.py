"""The public classes and functions. They are thin, and import the compiler only when it is used."""

import importlib

from tensorkiln.api.builder import Builder
from tensorkiln.api.compilation import compile, from_torch, parse_onnx
from tensorkiln.api.executable import Executable
from tensorkiln.api.program import Program
from tensorkiln.api.saving import load, load_buffer, save, save_buffer

# A program that only runs a model needs none of these, so they are imported when first asked for.
_HOMES = {
    "DeviceArray": "tensorkiln.runtime.gpu.arrays",
    "Runner": "tensorkiln.api.runner",
    "devices": "tensorkiln.runtime.devices",
    "quantization_report": "tensorkiln.api.quantizing",
    "quantize": "tensorkiln.api.quantizing",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'tensorkiln.api' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
