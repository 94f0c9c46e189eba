"""The bodies of functions: the model's own, and those that the standard defines operators by.

`import onnx` is slow, so it waits until a model needs the standard's schemas. Few do.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tensorkiln.errors import ModelError
from tensorkiln.frontend.onnx.element_types import code_of
from tensorkiln.frontend.onnx.protos import AttributeProto, FunctionProto, NodeProto
from tensorkiln.frontend.onnx.toposort import subgraphs
from tensorkiln.frontend.onnx.unsupported import FreeSizeError
from tensorkiln.graph import Node


def body_without(function: FunctionProto, omitted: set[str]) -> Sequence[NodeProto]:
    """The function's nodes, leaving out in turn the operands that its caller left out."""
    if not omitted:
        return list(function.node)
    nodes = [NodeProto.FromString(node.SerializeToString()) for node in function.node]
    pending = list(nodes)
    while pending:
        node = pending.pop()
        for position, name in enumerate(node.input):
            if name in omitted:
                node.input[position] = ""
        pending += [inner for graph in subgraphs(node) for inner in graph.node]
    return nodes


@dataclass(frozen=True)
class StandardFunction:
    """An operator whose schema spells it in other operators."""

    schema: Any
    opset: int

    @staticmethod
    def find(op_type: str, opset: int, domain: str = "") -> "StandardFunction | None":
        from onnx import defs

        opset = min(opset, defs.onnx_opset_version())
        try:
            schema: Any = defs.get_schema(op_type, opset, domain)
        except defs.SchemaError:
            return None
        has_body = schema.has_function or schema.has_context_dependent_function
        return StandardFunction(schema, opset) if has_body else None

    def body(
        self,
        node: NodeProto,
        attributes: Mapping[str, AttributeProto],
        operands: Sequence[Node | None],
    ) -> FunctionProto:
        """The body for one use of the operator. It may depend on attributes and operands' types."""
        schema, call = self.schema, self._checked_call(node, attributes)
        if schema.has_context_dependent_function:
            version = self._version(schema.context_dependent_function_opset_versions)
            arguments = version, call.SerializeToString(), list(map(_serialized_type, operands))
            try:
                body = schema.get_context_dependent_function_with_opset_version(*arguments)
            except Exception as error:  # each of its C++ checks has an exception type of its own
                raise ModelError(str(error)) from None
        else:
            version = self._version(schema.function_opset_versions)
            body = schema.get_function_with_opset_version(version)
        free = tuple(n for x in operands if x for n in x.shape if not isinstance(n, int))
        if not body and free:
            raise FreeSizeError(
                f"{schema.name} with these symbolic sizes: some must be fixed", free
            )
        if not body:
            raise ModelError("its attributes don't suit its inputs")
        function: FunctionProto = FunctionProto.FromString(body)
        defaults = (attribute.default_value for attribute in schema.attributes.values())
        function.attribute_proto.extend(default for default in defaults if default.name)
        return function

    def _checked_call(self, node: NodeProto, attributes: Mapping[str, AttributeProto]) -> NodeProto:
        """The code that writes bodies trusts that a node fits its schema."""
        import onnx

        call = NodeProto(op_type=node.op_type, input=node.input, output=node.output)
        call.domain = self.schema.domain
        for name, attribute in attributes.items():
            call.attribute.append(attribute)
            call.attribute[-1].name = name
        context = onnx.checker.C.CheckerContext()
        context.ir_version = onnx.IR_VERSION
        context.opset_imports = {"": onnx.defs.onnx_opset_version(), call.domain: self.opset}
        try:
            onnx.checker.check_node(call, context)
        except onnx.checker.ValidationError as error:
            raise ModelError(str(error).splitlines()[0].rstrip(".")) from None
        return call

    def _version(self, versions: Sequence[int]) -> int:
        return max((each for each in versions if each <= self.opset), default=min(versions))


def _serialized_type(x: Node | None) -> bytes:
    from onnx import helper

    if x is None:
        return b""
    sizes = [size if isinstance(size, int) else None for size in x.shape]
    return bytes(helper.make_tensor_type_proto(code_of(x.dtype), sizes).SerializeToString())
