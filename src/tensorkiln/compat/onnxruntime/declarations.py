"""Reads what an ONNX file declares. Only a model's first session needs this, and protobuf."""

from typing import Any

from tensorkiln.compat.onnxruntime.description import (
    NO_VERSION,
    Description,
    ModelMetadata,
    NodeArg,
    Size,
)
from tensorkiln.frontend.onnx.files import external_files, open_model
from tensorkiln.frontend.onnx.importer import FIRST_IR_VERSION_WITH_DEFAULTS
from tensorkiln.frontend.onnx.protos import ModelProto, TensorProto, ValueInfoProto, text
from tensorkiln.frontend.onnx.toposort import weight_names
from tensorkiln.snapshots import Snapshot


def read_description(snapshot: Snapshot) -> Description:
    file = open_model(snapshot)
    graph, weights = file.model.graph, weight_names(file.model.graph)
    required = [value for value in graph.input if value.name not in weights]
    defaulted = [value for value in graph.input if value.name in weights]
    if file.model.ir_version < FIRST_IR_VERSION_WITH_DEFAULTS:
        defaulted = []
    conditions = {name for node in graph.node if node.op_type == "If" for name in node.input}
    return Description(
        _metadata(file.model),
        inputs=list(map(_declared, required)),
        overridable=list(map(_declared, defaulted)),
        outputs=list(map(_declared, graph.output)),
        unranked=[text(value.name) for value in required if _is_unranked(value)],
        denotations={
            text(value.name): [text(x.denotation).lower() for x in value.type.tensor_type.shape.dim]
            for value in (*graph.input, *graph.output)
        },
        external_files=external_files(file),
        is_merged=any(value.name in conditions for value in required),
    )


def _metadata(model: ModelProto) -> ModelMetadata:
    return ModelMetadata(
        text(model.producer_name),
        text(model.graph.name),
        text(model.domain),
        text(model.doc_string),
        text(model.graph.doc_string),
        model.model_version if model.HasField("model_version") else NO_VERSION,
        {text(entry.key): text(entry.value) for entry in model.metadata_props},
    )


def _declared(value: ValueInfoProto) -> NodeArg:
    shape = list(map(_size, value.type.tensor_type.shape.dim))
    return NodeArg(text(value.name), _type_name(value.type), shape)


def _size(dim: Any) -> Size:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return int(dim.dim_value)
    return text(dim.dim_param) or None


def _type_name(declared: Any) -> str:
    match declared.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_type_name(declared.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_name(declared.optional_type.elem_type)})"
        case "map_type":
            key = _element_name(declared.map_type.key_type)
            return f"map({key},{_type_name(declared.map_type.value_type)})"
    return f"tensor({_element_name(declared.tensor_type.elem_type)})"


def _element_name(code: int) -> str:
    known = code in TensorProto.DataType.values()
    return TensorProto.DataType.Name(code).lower() if known else str(code)


def _is_unranked(value: ValueInfoProto) -> bool:
    return value.type.HasField("tensor_type") and not value.type.tensor_type.HasField("shape")
