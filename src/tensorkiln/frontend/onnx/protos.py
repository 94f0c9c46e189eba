"""ONNX's protobuf messages, without the rest of its package.

`import onnx` takes longer than reading a large model does, nearly all of it to set up number
formats that we don't use. The generated module that defines the messages needs only protobuf.
"""

import importlib
import importlib.machinery
import importlib.util
import sys
from types import ModuleType
from typing import TYPE_CHECKING

__all__ = [
    "AttributeProto",
    "FunctionProto",
    "GraphProto",
    "ModelProto",
    "NodeProto",
    "SparseTensorProto",
    "TensorProto",
    "TypeProto",
    "ValueInfoProto",
    "text",
]


def _load_messages() -> ModuleType:
    package = None if "onnx" in sys.modules else importlib.util.find_spec("onnx")
    if package and package.submodule_search_locations:
        folders = package.submodule_search_locations
        spec = importlib.machinery.PathFinder.find_spec("onnx.onnx_ml_pb2", folders)
        if spec and spec.loader:
            # Protobuf shares identical definitions, so a later `import onnx` is not disturbed.
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            return module
    return importlib.import_module("onnx")


if TYPE_CHECKING:
    from onnx import (
        AttributeProto,
        FunctionProto,
        GraphProto,
        ModelProto,
        NodeProto,
        SparseTensorProto,
        TensorProto,
        TypeProto,
        ValueInfoProto,
    )
else:
    _messages = _load_messages()
    globals().update({name: getattr(_messages, name) for name in __all__ if name.endswith("Proto")})


def text(field: str | bytes) -> str:
    """Protobuf hands over a string field as bytes when it isn't valid UTF-8."""
    return field if isinstance(field, str) else field.decode(errors="backslashreplace")
