"""A model's config: read from config.pbtxt or JSON, checked, and shown as JSON."""

from typing import Any

from google.protobuf import json_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

__all__ = ["ModelConfig", "config_as_json", "config_from_json"]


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


def config_from_json(text: str) -> ModelConfig:
    return json_format.Parse(text, ModelConfig())
