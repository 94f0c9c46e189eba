"""Opens a model and the files beside it, and says what is wrong with one that can't be read."""

import mmap
import os
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath

from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from tensorkiln.errors import ModelError
from tensorkiln.frontend.onnx.protos import GraphProto, ModelProto, NodeProto, TensorProto, text
from tensorkiln.frontend.onnx.wire import Buffer, CutShortError, MalformedError, Span, slim_model

Source = str | os.PathLike[str] | bytes | bytearray | memoryview | ModelProto

_LFS_POINTER = b"version https://git-lfs"
_IR_VERSION_TAG = b"\x08"  # what every exporter writes first


@dataclass
class ModelFile:
    """A parsed model, and the places where the bytes of its tensors really are."""

    model: ModelProto
    folder: Path | None = None
    spans: dict[bytes, Span] = field(default_factory=dict)
    _external: dict[str, Buffer] = field(default_factory=dict)

    def bytes_of(self, tensor: TensorProto, expected: int) -> Span | None:
        """The tensor's raw data, or None if it keeps its values in lists of numbers instead."""
        if tensor.data_location == TensorProto.EXTERNAL:
            return self._external_span(_external_entries(tensor), expected)
        if not tensor.HasField("raw_data"):
            return None
        raw = tensor.raw_data
        return self.spans.get(raw) or Span(raw, 0, len(raw))

    def _external_span(self, entries: dict[str, str], expected: int) -> Span:
        location = _checked_location(entries)
        if self.folder is None:
            raise ModelError(
                f"its data is in the file '{location}', which can't be found from a model in "
                "memory. Pass the model's path instead"
            )
        if location not in self._external:
            self._external[location] = _map_file(self.folder / location)
        buffer = self._external[location]
        offset, length = _byte_count(entries, "offset", 0), _byte_count(entries, "length", expected)
        if offset + length > len(buffer):
            raise ModelError(
                f"'{location}' is too short: it has {len(buffer)} bytes, and {offset + length} "
                "are needed"
            )
        return Span(buffer, offset, length)


def open_model(source: Source | ModelFile) -> ModelFile:
    if isinstance(source, ModelFile):
        return source
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        return _parse(_map_file(path), f"'{path}'", path.absolute().parent)
    if isinstance(source, bytes | bytearray | memoryview):
        # `bytes` copies only a buffer that could change under the constants that view it.
        return _parse(bytes(source), "the buffer", None)
    if not hasattr(source, "opset_import"):
        raise TypeError(f"expected a path, bytes or a ModelProto, not {type(source).__name__}")
    if not source.HasField("graph"):
        raise ModelError("the model is empty: it has no graph")
    return ModelFile(source)


def external_files(path: str | os.PathLike[str]) -> list[str]:
    """The files that hold the model's weights, relative to its folder. They need not exist yet."""
    model = open_model(path).model
    tensors = [*_graph_tensors(model.graph)]
    tensors += [tensor for function in model.functions for tensor in _node_tensors(function.node)]
    external = (tensor for tensor in tensors if tensor.data_location == TensorProto.EXTERNAL)
    return sorted({_checked_location(_external_entries(tensor)) for tensor in external})


def _map_file(path: Path) -> Buffer:
    try:
        status = path.stat()
        if stat.S_ISDIR(status.st_mode):
            raise ModelError(f"'{path}' is a directory, not a file")
        if not stat.S_ISREG(status.st_mode):
            raise ModelError(f"'{path}' is not a regular file")
        if status.st_size == 0:
            return b""  # an empty file can't be mapped
        with path.open("rb") as file:
            buffer = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except FileNotFoundError:
        raise ModelError(f"'{path}' does not exist") from None
    except (OSError, ValueError) as error:
        raise ModelError(f"'{path}' can't be read: {getattr(error, 'strerror', error)}") from None
    _refuse_pointer(buffer, f"'{path}'")
    return buffer


def _refuse_pointer(buffer: Buffer, name: str) -> None:
    if buffer[: len(_LFS_POINTER)] == _LFS_POINTER:
        raise ModelError(f"{name} is a Git LFS pointer. Fetch the real file with `git lfs pull`")


def _parse(buffer: Buffer, name: str, folder: Path | None) -> ModelFile:
    if len(buffer) == 0:
        raise ModelError(f"{name} is empty")
    _refuse_pointer(buffer, name)
    starts_well = buffer[:1] == _IR_VERSION_TAG
    truncated = f"{name} is truncated: it stops after {len(buffer)} bytes, in mid-model"
    foreign = f"{name} is not an ONNX model"
    try:
        slimmed, spans = slim_model(buffer)
        model = ModelProto.FromString(slimmed)
    except CutShortError:
        raise ModelError(truncated if starts_well else foreign) from None
    except (MalformedError, DecodeError, UnicodeDecodeError):
        raise ModelError(f"{foreign}, or is damaged" if starts_well else foreign) from None
    if not model.HasField("graph"):
        raise ModelError(f"{foreign}, or is truncated: it has no graph")
    if not model.opset_import and model.ir_version >= 3:  # the opsets are written after the graph
        raise ModelError(f"{name} is truncated or damaged: it names no opset")
    return ModelFile(model, folder, spans)


def _external_entries(tensor: TensorProto) -> dict[str, str]:
    return {text(entry.key): text(entry.value) for entry in tensor.external_data}


def _checked_location(entries: dict[str, str]) -> str:
    """Links are not resolved: in the Hugging Face cache, every file is one that leads elsewhere."""
    location = entries.get("location", "")
    if not location:
        raise ModelError("external data must name its file")
    path = PureWindowsPath(location)  # knows both kinds of separator, and drives
    if path.anchor or ".." in path.parts:
        raise ModelError(f"the external data '{location}' lies outside the model's folder")
    return location


def _byte_count(entries: dict[str, str], key: str, default: int) -> int:
    value = entries.get(key)
    if value is None:
        return default
    if not (value.isdecimal() and len(value) < 20):
        raise ModelError(f"the {key} of external data can't be '{value}'")
    return int(value)


def _graph_tensors(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    yield from _node_tensors(graph.node)


def _node_tensors(nodes: Iterable[NodeProto]) -> Iterator[TensorProto]:
    for node in nodes:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            if attribute.HasField("g"):
                yield from _graph_tensors(attribute.g)
