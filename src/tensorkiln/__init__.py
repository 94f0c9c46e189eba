"""tensorkiln compiles ONNX models to native code.

    import tensorkiln as kiln

    executable = kiln.compile("model.onnx")
    (logits,) = executable.run({"pixels": pixels})

The names in `__all__` are the public interface. Every submodule is internal.
"""

import importlib
from typing import TYPE_CHECKING

from tensorkiln import dtypes
from tensorkiln.api import (
    Builder,
    Executable,
    Program,
    compile,
    from_torch,
    load,
    load_buffer,
    parse_onnx,
    save,
    save_buffer,
)
from tensorkiln.errors import (
    DeviceError,
    FormatError,
    InputError,
    KilnError,
    ModelError,
    QueueFullError,
    UnsupportedError,
)

# A program that only runs a model needs none of these, so they are imported when first asked for.
_HOMES = {
    **dict.fromkeys(("DeviceArray", "Runner", "devices", "quantization_report", "quantize"), "api"),
    **dict.fromkeys(("Tensor", "Variable", "jit", "no_grad", "strict_writes", "trace"), "tensor"),
}

if TYPE_CHECKING:
    from tensorkiln import nn
    from tensorkiln.api.quantizing import quantization_report, quantize
    from tensorkiln.api.runner import Runner
    from tensorkiln.runtime.devices import devices
    from tensorkiln.runtime.gpu.arrays import DeviceArray
    from tensorkiln.tensor import Tensor, Variable, jit, no_grad, strict_writes, trace
else:

    def __getattr__(name: str) -> object:
        if name == "nn":
            return importlib.import_module("tensorkiln.nn")
        if name not in _HOMES:
            raise AttributeError(f"module 'tensorkiln' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"tensorkiln.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__version__ = "0.1.0"

__all__ = [
    "Builder",
    "DeviceArray",
    "DeviceError",
    "Executable",
    "FormatError",
    "InputError",
    "KilnError",
    "ModelError",
    "Program",
    "QueueFullError",
    "Runner",
    "Tensor",
    "UnsupportedError",
    "Variable",
    "compile",
    "devices",
    "dtypes",
    "from_torch",
    "jit",
    "load",
    "load_buffer",
    "nn",
    "no_grad",
    "parse_onnx",
    "quantization_report",
    "quantize",
    "save",
    "save_buffer",
    "strict_writes",
    "trace",
]
