"""tensorkiln compiles ONNX models to native code.

    import tensorkiln as kiln

    executable = kiln.compile("model.onnx")
    (logits,) = executable.run({"pixels": pixels})

The names in `__all__` are the public interface. Every submodule is internal.
"""

from tensorkiln.api import Executable, Program, Runner, compile, devices, parse_onnx
from tensorkiln.errors import (
    DeviceError,
    FormatError,
    InputError,
    KilnError,
    ModelError,
    QueueFullError,
    UnsupportedError,
)

__version__ = "0.1.0"

__all__ = [
    "DeviceError",
    "Executable",
    "FormatError",
    "InputError",
    "KilnError",
    "ModelError",
    "Program",
    "QueueFullError",
    "Runner",
    "UnsupportedError",
    "compile",
    "devices",
    "parse_onnx",
]
