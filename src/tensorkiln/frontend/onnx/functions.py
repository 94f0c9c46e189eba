"""Operators that the standard defines in terms of others, for which we have no converter.

Only these pay for `import onnx`.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from tensorkiln.errors import ModelError
from tensorkiln.frontend.onnx.element_types import CODES
from tensorkiln.frontend.onnx.protos import AttributeProto, FunctionProto, NodeProto, text
from tensorkiln.graph import Node


def function_schema(op_type: str, opset: int) -> Any | None:
    """The operator's schema, if it comes with a body."""
    from onnx import defs

    try:
        schema = defs.get_schema(op_type, min(opset, defs.onnx_opset_version()))
    except defs.SchemaError:
        return None
    has_body = schema.has_function or schema.has_context_dependent_function  # type: ignore[attr-defined, unused-ignore]
    return schema if has_body else None


def schema_body(
    schema: Any,
    opset: int,
    attributes: Iterable[AttributeProto],
    node: NodeProto,
    operands: Sequence[Node | None],
) -> FunctionProto:
    """The body for one use of the operator. It may depend on attributes and operands' types."""
    from onnx import TypeProto, checker, helper

    call = NodeProto(op_type=node.op_type, input=node.input, output=node.output)
    call.attribute.extend(attributes)
    try:
        schema_check = checker.C.CheckerContext()
        schema_check.ir_version, schema_check.opset_imports = checker.IR_VERSION, {"": opset}
        checker.check_node(call, schema_check)
    except (checker.ValidationError, UnicodeDecodeError) as error:
        raise ModelError(text(str(error)).splitlines()[0]) from None

    if schema.has_context_dependent_function:
        types = [
            TypeProto() if x is None else helper.make_tensor_type_proto(CODES[x.dtype], _sizes(x))
            for x in operands
        ]
        body = schema.get_context_dependent_function_with_opset_version(
            _version_for(opset, schema.context_dependent_function_opset_versions),
            call.SerializeToString(),
            [each.SerializeToString() for each in types],
        )
    else:
        version = _version_for(opset, schema.function_opset_versions)
        body = schema.get_function_with_opset_version(version)
    if not body:
        raise ModelError("its attributes don't suit its operands")
    function: FunctionProto = FunctionProto.FromString(body)
    defaults = (attribute.default_value for attribute in schema.attributes.values())
    function.attribute_proto.extend(default for default in defaults if default.name)
    return function


def _sizes(x: Node) -> list[int | None]:
    return [size if isinstance(size, int) else None for size in x.shape]


def _version_for(opset: int, versions: Sequence[int]) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))
