"""The public classes and functions. They are thin, and import the compiler only when it is used."""

from tensorkiln.api.builder import Builder
from tensorkiln.api.compilation import compile, from_torch, parse_onnx
from tensorkiln.api.executable import Executable
from tensorkiln.api.program import Program
from tensorkiln.api.saving import load, load_buffer, save, save_buffer


def __getattr__(name: str) -> object:
    """Those that the package imports only when they are asked for."""
    if name not in ("DeviceArray", "Runner", "devices", "quantization_report", "quantize"):
        raise AttributeError(f"module 'tensorkiln.api' has no attribute {name!r}")
    import tensorkiln

    return getattr(tensorkiln, name)
