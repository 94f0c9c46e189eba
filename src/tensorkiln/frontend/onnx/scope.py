"""What names mean inside one graph or function."""

from collections import ChainMap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from tensorkiln.frontend.onnx.protos import (
    AttributeProto,
    FunctionProto,
    ModelProto,
    NodeProto,
    text,
)
from tensorkiln.frontend.onnx.toposort import describe
from tensorkiln.frontend.onnx.unsupported import BlockedError, FatalError
from tensorkiln.frontend.onnx.values import Value

MAX_NESTING_DEPTH = 32


@dataclass(frozen=True)
class Scope:
    opsets: Mapping[str, int]
    values: ChainMap[str, Value | None] = field(default_factory=ChainMap)  # None if blocked
    arguments: Mapping[str, AttributeProto] = field(default_factory=dict)  # a call's attributes
    caller: str = ""  # the node of the model itself that a function is inlined for
    depth: int = 0

    def __post_init__(self) -> None:
        if self.depth > MAX_NESTING_DEPTH:
            raise FatalError(f"functions and subgraphs nest more than {MAX_NESTING_DEPTH} deep")

    def for_subgraph(self) -> "Scope":
        """A subgraph sees the values around it."""
        return replace(self, values=self.values.new_child(), depth=self.depth + 1)

    def for_call(self, node: NodeProto, function: FunctionProto) -> "Scope":
        """A function sees only what it is given."""
        defaults = {text(attribute.name): attribute for attribute in function.attribute_proto}
        return Scope(
            opsets={**self.opsets, **opsets_of(function)},
            arguments=defaults | self.attributes_of(node),
            caller=self.caller or describe(node),
            depth=self.depth + 1,
        )

    def place(self, node: NodeProto) -> str:
        return f"{describe(node)} in {self.caller}" if self.caller else describe(node)

    def attributes_of(self, node: NodeProto) -> dict[str, AttributeProto]:
        """In a function, an attribute may stand for one of the call's, and is absent if that is."""
        bound = {}
        for attribute in node.attribute:
            if not attribute.ref_attr_name:
                bound[text(attribute.name)] = attribute
            elif attribute.ref_attr_name in self.arguments:
                bound[text(attribute.name)] = self.arguments[attribute.ref_attr_name]
        return bound

    def outputs(self, names: Iterable[str]) -> list[Value]:
        values = []
        for name in names:
            if name not in self.values:
                raise FatalError(f"nothing defines the output '{text(name)}'")
            if (value := self.values[name]) is None:
                raise BlockedError
            values.append(value)
        return values


def opsets_of(owner: ModelProto | FunctionProto) -> dict[str, int]:
    return {domain_name(opset.domain): opset.version for opset in owner.opset_import}


def domain_name(domain: str) -> str:
    """The default domain has two spellings."""
    return "" if domain == "ai.onnx" else text(domain)
