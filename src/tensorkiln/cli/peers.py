"""ONNX Runtime, as something to compare with. Only `verify` and `bench` use it."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tensorkiln.errors import KilnError
from tensorkiln.formats.files import is_saved_file

FATAL_ERRORS_ONLY = 4  # the rest come back as exceptions too


def import_onnxruntime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    try:
        import onnxruntime
    except ImportError:
        raise KilnError("ONNX Runtime isn't installed. Run: pip install onnxruntime") from None
    if onnxruntime.__name__ != "onnxruntime":
        raise KilnError("`onnxruntime` is tensorkiln's stand-in here. Compare outside `kiln exec`.")
    onnxruntime.disable_telemetry_events()
    return onnxruntime


def onnxruntime_session(path: Path, threads: int, extra_outputs: Sequence[str] = ()) -> Any:
    """An `InferenceSession` on the CPU. The `extra_outputs` may be any of the model's values."""
    if is_saved_file(path) or path.suffix == ".pt2":
        raise KilnError(f"ONNX Runtime can't read '{path}'. Give the ONNX model instead.")
    onnxruntime = import_onnxruntime()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    settings.log_severity_level = FATAL_ERRORS_ONLY
    model: str | bytes = str(path)
    if extra_outputs:
        model = _with_outputs(path, extra_outputs)
        folder_key = "session.model_external_initializers_file_folder_path"
        settings.add_session_config_entry(folder_key, str(path.absolute().parent))
    with blaming_onnxruntime():
        return onnxruntime.InferenceSession(model, settings, providers=["CPUExecutionProvider"])


@contextmanager
def blaming_onnxruntime() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # its errors have no base of their own
        raise KilnError(f"ONNX Runtime can't run this model: {str(error).strip()}") from error


def _with_outputs(path: Path, names: Sequence[str]) -> bytes:
    """Protobuf merges messages that are written in a row, so the weights need not be parsed."""
    from tensorkiln.frontend.onnx.files import open_model
    from tensorkiln.frontend.onnx.protos import ModelProto

    declared = {output.name for output in open_model(path).model.graph.output}
    addition = ModelProto()
    for name in names:
        if name not in declared:
            addition.graph.output.add(name=name)
    return path.read_bytes() + bytes(addition.SerializeToString())
