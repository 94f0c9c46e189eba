"""PyTorch's models, as its own exporter writes them in ONNX. No operator is defined twice."""

import importlib.util
import io
from typing import Any

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.snapshots import Snapshot

if missing := [name for name in ("torch", "onnxscript") if not importlib.util.find_spec(name)]:
    raise UnsupportedError(
        f"Reading a PyTorch model needs {' and '.join(missing)}.\n"
        "  Install tensorkiln's `torch` extra, or run: pip install torch onnxscript"
    )

import torch


def export(model: Any, args: Any = (), **options: Any) -> Any:
    """The `ONNXProgram` of a module or an `ExportedProgram`. The options are the exporter's."""
    if not isinstance(model, torch.nn.Module | torch.export.ExportedProgram):
        raise TypeError(f"expected a torch.nn.Module, not {type(model).__name__}")
    try:
        # Its optimizer would only do slowly what our own passes do.
        return torch.onnx.export(model, args, dynamo=True, optimize=False, verbose=False, **options)
    except torch.onnx.OnnxExporterError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        reason = str(cause).strip().partition("\n")[0]
        raise UnsupportedError(f"PyTorch can't export this model to ONNX: {reason}") from error


def load_exported(snapshot: Snapshot) -> Any:
    """The `ExportedProgram` in a `.pt2` file."""
    archive = io.BytesIO(snapshot.data)
    snapshot.check_unchanged()
    try:
        return torch.export.load(archive)
    except Exception as error:  # it lets the errors of zip, JSON and pickle through
        raise ModelError(
            f"{snapshot.name} is damaged, or is not a file from torch.export.save: {error}"
        ) from error
