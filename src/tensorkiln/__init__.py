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
    DeviceArray,
    Executable,
    Program,
    Runner,
    compile,
    devices,
    from_torch,
    load,
    load_buffer,
    parse_onnx,
    quantization_report,
    quantize,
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

if TYPE_CHECKING:
    from tensorkiln import nn
    from tensorkiln.tensor import Tensor, Variable, jit, no_grad, strict_writes, trace
else:

    def __getattr__(name: str) -> object:
        """Tensors need much of the compiler, so they are loaded when they are first asked for."""
        if name == "nn":
            return importlib.import_module("tensorkiln.nn")
        if name not in ("Tensor", "Variable", "jit", "no_grad", "strict_writes", "trace"):
            raise AttributeError(f"module 'tensorkiln' has no attribute {name!r}")
        from tensorkiln import tensor

        globals()[name] = getattr(tensor, name)
        return globals()[name]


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
