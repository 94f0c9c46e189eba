"""A model's config: read from config.pbtxt or JSON, and shown as JSON."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from google.protobuf import json_format, text_format
from tritonclient.grpc.model_config_pb2 import DataType, ModelConfig

from tensorkiln.errors import ModelError

__all__ = ["ModelConfig", "config_as_json", "config_from_json"]

Port = Any  # one of a config's inputs or outputs


def read_text(path: Path) -> str:
    """Bytes that aren't valid are kept, so that they do no harm in a comment."""
    data = path.read_bytes()
    return data.decode(json.detect_encoding(data), "surrogateescape")


def read_config(path: Path) -> ModelConfig:
    try:
        return text_format.Parse(read_text(path), ModelConfig())
    except (text_format.ParseError, ValueError) as error:
        reason = str(error).encode(errors="backslashreplace").decode()
        raise ModelError(f"{path.name} is invalid: {reason}") from None


def config_from_json(text: str) -> ModelConfig:
    try:
        return json_format.Parse(text, ModelConfig())
    except (json_format.ParseError, ValueError) as error:
        raise ModelError(f"The config is invalid: {error}") from None


def port_datatype(port: Port) -> str:
    """A config says TYPE_FP32 and TYPE_STRING where a request says FP32 and BYTES."""
    name: str = DataType.Name(port.data_type).removeprefix("TYPE_")
    return "BYTES" if name == "STRING" else name


def config_datatype(datatype: str) -> int:
    number: int = DataType.Value("TYPE_STRING" if datatype == "BYTES" else f"TYPE_{datatype}")
    return number


def full_shape(config: ModelConfig, dims: Iterable[int]) -> tuple[int, ...]:
    """A config leaves out the batch."""
    return (-1, *dims) if config.max_batch_size else tuple(dims)


def config_as_json(config: ModelConfig) -> dict[str, Any]:
    """As Triton shows it: defaults are spelled out, and 64-bit integers are numbers."""
    fields = json_format.MessageToDict(
        config, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
    )
    return _with_numbers(fields, config.DESCRIPTOR)


def _with_numbers(fields: dict[str, Any], message: Any) -> dict[str, Any]:
    for name, value in fields.items():
        field = message.fields_by_name[name]
        is_map = field.message_type and field.message_type.GetOptions().map_entry
        if is_map:
            field = field.message_type.fields_by_name["value"]
            fields[name] = {key: _converted(item, field) for key, item in value.items()}
        else:
            fields[name] = _converted(value, field)
    return fields


def _converted(value: Any, field: Any) -> Any:
    if isinstance(value, list):
        return [_converted(item, field) for item in value]
    if field.message_type:
        return _with_numbers(value, field.message_type)
    return int(value) if field.cpp_type in (field.CPPTYPE_INT64, field.CPPTYPE_UINT64) else value
