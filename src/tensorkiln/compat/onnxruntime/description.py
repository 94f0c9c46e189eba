"""A model's inputs, outputs and metadata as its file declares them, in ONNX Runtime's words."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from tensorkiln.compat.onnxruntime.options import SessionOptions
from tensorkiln.frontend.onnx.element_types import code_of
from tensorkiln.frontend.onnx.inputs import Size
from tensorkiln.frontend.onnx.protos import ModelProto, TensorProto, ValueInfoProto, text
from tensorkiln.signature import ANY_RANK, TensorSpec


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


def metadata_of(model: ModelProto) -> ModelMetadata:
    return ModelMetadata(
        text(model.producer_name),
        text(model.graph.name),
        text(model.domain),
        text(model.doc_string),
        text(model.graph.doc_string),
        model.model_version if model.HasField("model_version") else 2**63 - 1,
        {text(entry.key): text(entry.value) for entry in model.metadata_props},
    )


def tensor_type(element: int) -> str:
    known = element in TensorProto.DataType.values()
    return f"tensor({TensorProto.DataType.Name(element).lower() if known else element})"


def _type_name(declared: Any) -> str:
    match declared.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_type_name(declared.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_name(declared.optional_type.elem_type)})"
        case "map_type":
            key = tensor_type(declared.map_type.key_type).removeprefix("tensor(").rstrip(")")
            return f"map({key},{_type_name(declared.map_type.value_type)})"
    return tensor_type(declared.tensor_type.elem_type)


def declared(value: ValueInfoProto, options: SessionOptions) -> NodeArg:
    def size_of(dim: Any) -> Size:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return int(dim.dim_value)
        by_name = options._sizes_by_name.get(dim.dim_param, text(dim.dim_param) or None)
        return options._sizes_by_denotation.get(dim.denotation.lower(), by_name)

    shape = list(map(size_of, value.type.tensor_type.shape.dim))
    return NodeArg(text(value.name), _type_name(value.type), shape)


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
    return NodeArg(output.name, tensor_type(code_of(inferred.dtype)), shape)
