"""tensorkiln compiles ONNX models to native code.

    import tensorkiln as kiln

    executable = kiln.compile("model.onnx")
    (logits,) = executable.run({"pixels": pixels})

The names in `__all__` are the public interface. Every submodule is internal.
"""

from tensorkiln.api import (
    Builder,
    DeviceArray,
    Executable,
    Program,
    Runner,
    compile,
    devices,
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
    "UnsupportedError",
    "compile",
    "devices",
    "load",
    "load_buffer",
    "parse_onnx",
    "quantization_report",
    "quantize",
    "save",
    "save_buffer",
]
