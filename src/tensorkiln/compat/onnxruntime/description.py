"""A model's inputs, outputs and metadata, in ONNX Runtime's words."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

import msgspec

from tensorkiln import dtypes
from tensorkiln.api import Executable
from tensorkiln.api.model_cache import digest_of
from tensorkiln.compat.onnxruntime.options import SessionOptions
from tensorkiln.dtypes import DType
from tensorkiln.formats import images
from tensorkiln.formats.disk_cache import Entry
from tensorkiln.formats.document import Document
from tensorkiln.signature import ANY_RANK, TensorSpec, input_slots, specs_of
from tensorkiln.snapshots import Snapshot

Size = int | str | None

NO_VERSION = 2**63 - 1

# ONNX's other names are ours without their underscores.
_ELEMENT_NAMES = {
    "float32": "float",
    "float64": "double",
    "float4_e2m1fn": "float4e2m1",
    "float6_e2m3fn": "float6e2m3",
    "float6_e3m2fn": "float6e3m2",
    "float8_e8m0fnu": "float8e8m0",
}


@dataclass
class NodeArg:
    """An input or an output. A size that varies is its name, or None if it has none."""

    name: str
    type: str
    shape: list[Size]


@dataclass
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


@dataclass(frozen=True)
class Description:
    """All that a session needs to know of a file besides its code."""

    metadata: ModelMetadata
    inputs: list[NodeArg]
    overridable: list[NodeArg]
    outputs: list[NodeArg]
    unranked: list[str] = field(default_factory=list)
    denotations: dict[str, list[str]] = field(default_factory=dict)  # of each value's axes
    external_files: list[str] = field(default_factory=list)
    is_merged: bool = False  # whether an input picks a branch, as a merged decoder's does
    is_overridden: bool = False

    def overridden_by(self, options: SessionOptions) -> "Description":
        by_name, by_denotation = options._sizes_by_name, options._sizes_by_denotation
        if not (by_name or by_denotation):
            return self

        def overridden(size: Size, denotation: str) -> Size:
            if isinstance(size, int):
                return size
            return by_denotation.get(denotation, by_name.get(size or "", size))

        inputs, overridable, outputs = (
            [replace(x, shape=[*map(overridden, x.shape, self.denotations[x.name])]) for x in side]
            for side in (self.inputs, self.overridable, self.outputs)
        )
        return replace(
            self, inputs=inputs, overridable=overridable, outputs=outputs, is_overridden=True
        )


def of_file(snapshot: Snapshot) -> Description:
    """It is cached, since parsing a model takes longer than loading its cached executable."""
    entry = Entry(f"description {images.release()} {digest_of(snapshot)}".encode())
    if document := entry.read():
        return msgspec.convert(document.content, Description)
    from tensorkiln.compat.onnxruntime.declarations import read_description

    description = read_description(snapshot)
    content = msgspec.to_builtins(description)
    if entry.make_room(len(msgspec.msgpack.encode(content))):
        entry.write(Document("description", content, []))
    return description


def of_executable(executable: Executable) -> Description:
    image = executable._image
    defaults = [x for x in input_slots(image.inputs, image.interface) if x.default is not None]
    sides = executable.inputs, specs_of(defaults, image.inputs), executable.outputs
    inputs, overridable, outputs = ([_node_arg(spec) for spec in side] for side in sides)
    metadata = ModelMetadata("", "", "", "", "", NO_VERSION, executable.metadata)
    return Description(metadata, inputs, overridable, outputs)


def _node_arg(spec: TensorSpec) -> NodeArg:
    name = type_of(spec.dtype)
    if spec.key_dtype is not None:
        name = f"map({_element_name(spec.key_dtype)},{name})"
    if spec.kind.startswith("sequence"):
        name = f"seq({name})"
    has_shape = spec.kind == "tensor" and spec.shape != ANY_RANK and not spec.optional
    shape: list[Size] = list(spec.shape) if has_shape else []
    return NodeArg(spec.name, f"optional({name})" if spec.optional else name, shape)


def type_of(dtype: DType) -> str:
    return f"tensor({_element_name(dtype)})"


def _element_name(dtype: DType) -> str:
    name = "string" if dtype == dtypes.string else dtype.name
    return _ELEMENT_NAMES.get(name, name.replace("_", ""))


def completed(output: NodeArg, inferred: TensorSpec, names: Collection[Size]) -> NodeArg:
    """With what the file leaves out filled in. Of inferred names, only the file's own are shown."""
    if inferred.kind != "tensor" or inferred.optional or inferred.shape == ANY_RANK:
        return output
    found = [size if isinstance(size, int) or size in names else None for size in inferred.shape]
    given = output.shape if len(output.shape) == len(found) else found
    shape = [
        ours if theirs is None or isinstance(ours, int) else theirs
        for theirs, ours in zip(given, found, strict=True)
    ]
    return NodeArg(output.name, type_of(inferred.dtype), shape)
