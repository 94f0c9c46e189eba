"""Walks the nodes of a model, its subgraphs and its functions, and converts each."""

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from tensorkiln import ops
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontend.onnx.element_types import dtype_of
from tensorkiln.frontend.onnx.files import ModelFile
from tensorkiln.frontend.onnx.folder import Folder
from tensorkiln.frontend.onnx.functions import function_schema, schema_body
from tensorkiln.frontend.onnx.inputs import element_type
from tensorkiln.frontend.onnx.operators import OLDEST_OPSET, Converter, find_converter
from tensorkiln.frontend.onnx.ordering import describe, in_order, subgraphs
from tensorkiln.frontend.onnx.protos import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    NodeProto,
    ValueInfoProto,
    text,
)
from tensorkiln.frontend.onnx.report import Report
from tensorkiln.frontend.onnx.tensors import read_tensor
from tensorkiln.graph import Node
from tensorkiln.symbolic import Shape

# Functions that each call the next one twice would let a tiny file ask for billions of nodes.
DEEPEST_NESTING = 32
MOST_INLINED_NODES = 200_000


class _BlockedError(Exception):
    """A value can't be made, for a reason that is in the report already."""


class _PlacedError(ModelError):
    """Its message says where in the model the fault is."""


@dataclass(frozen=True)
class Scope:
    """What names mean inside one graph or function. A blocked value is None."""

    opsets: Mapping[str, int]
    values: ChainMap[str, Node | None] = field(default_factory=ChainMap)
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)  # a function's own
    caller: str = ""
    depth: int = 0

    def place(self, node: NodeProto) -> str:
        return f"{describe(node)} in {self.caller}" if self.caller else describe(node)

    def require(self, names: Iterable[str]) -> list[Node]:
        values = []
        for name in names:
            if name not in self.values:
                raise ModelError(f"nothing defines the output '{text(name)}'")
            if (value := self.values[name]) is None:
                raise _BlockedError
            values.append(value)
        return values


def opsets_of(imports: Iterable[Any]) -> dict[str, int]:
    return {_domain(opset.domain): opset.version for opset in imports}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else text(name)


class Importer:
    """Goes on past whatever is unsupported, so that `report` ends up with all of it."""

    def __init__(self, file: ModelFile) -> None:
        self.report = Report()
        self.folder = Folder()
        self._file = file
        self._functions = {(_domain(f.domain), f.name, f.overload): f for f in file.model.functions}
        self._surveyed: set[int] = set()
        self._inlined = 0

    def add_input(self, value: ValueInfoProto, shape: Shape | None, scope: Scope) -> None:
        name = text(value.name)
        scope.values[value.name] = None
        with self._at(place := f"input '{name}'"):
            dtype = dtype_of(element_type(value))
            if shape is None:
                raise ModelError(
                    f"its rank is unknown. Give its shape with shapes={{'{name}': ...}}"
                )
            [scope.values[value.name]] = self.folder.finish(
                [ops.graph_input(name, dtype, shape)], place
            )

    def add_graph(self, graph: GraphProto, scope: Scope, wanted: Sequence[str] | None) -> None:
        """Give values to the graph's names: all of them, or those that the `wanted` ones need."""
        for tensor in graph.initializer:
            scope.values[tensor.name] = None
            with self._at(place := f"initializer '{text(tensor.name)}'"):
                weights = ops.constant(read_tensor(tensor, self._file))
                [scope.values[tensor.name]] = self.folder.finish([weights], place)
        for sparse in graph.sparse_initializer:
            scope.values[sparse.values.name] = None
            self.report.add("sparse tensors", f"initializer '{text(sparse.values.name)}'")
        self._add_nodes(in_order(graph.node, scope.values, wanted), scope)

    @contextmanager
    def _at(self, place: str, operands: Sequence[Node | None] = ()) -> Iterator[None]:
        """Put what is unsupported in the report, and say where an invalid model is at fault."""
        try:
            yield
        except _BlockedError:
            pass
        except UnsupportedError as error:
            self.report.add(str(error), place)
        except _PlacedError:
            raise
        except (ModelError, OverflowError, ValueError) as error:
            # NumPy raises the last two for absurd sizes and for numbers that a dtype can't hold.
            types = ", ".join("nothing" if x is None else str(x.type) for x in operands)
            given = f"\n  Its inputs are {types}." if operands else ""
            raise _PlacedError(f"{place}: {error}.{given}") from error

    def _add_nodes(self, nodes: Iterable[NodeProto], scope: Scope) -> None:
        for node in nodes:
            place = scope.place(node)
            operands = [scope.values[name] if name else None for name in node.input]
            blocked = any(name and x is None for name, x in zip(node.input, operands, strict=True))
            scope.values.update(dict.fromkeys(filter(None, node.output)))
            with self._at(place, operands):
                if blocked:
                    self._survey(node, scope)
                else:
                    scope.values.update(self._convert(node, operands, scope, place))

    def _convert(
        self, node: NodeProto, operands: list[Node | None], scope: Scope, place: str
    ) -> dict[str, Node | None]:
        attributes = _bound_attributes(node, scope)
        meaning = self._meaning(node, scope)
        if not isinstance(meaning, Converter):
            if not isinstance(meaning, FunctionProto):
                meaning = schema_body(
                    meaning, scope.opsets[""], attributes.values(), node, operands
                )
            return self._inline(meaning, node, operands, attributes, scope)

        names = list(node.output)
        decoded = {name: self._decode(each, scope) for name, each in attributes.items()}
        results = meaning(operands, decoded, len(names))
        if any(names[len(results) :]):
            raise ModelError(f"it can't have {len(names)} outputs")
        named = {name: result for name, result in zip(names, results, strict=False) if name}
        return dict(zip(named, self.folder.finish(list(named.values()), place), strict=True))

    def _meaning(self, node: NodeProto, scope: Scope) -> Any:
        """A converter, a function of the model's own, or the schema of a standard function."""
        domain, op_type = _domain(node.domain), text(node.op_type)
        if function := self._functions.get((domain, node.op_type, node.overload)):
            return function
        if not domain:
            if "" not in scope.opsets:
                raise ModelError("the model doesn't say which opset it uses")
            opset = scope.opsets[""]
            if opset < OLDEST_OPSET:
                raise UnsupportedError(f"opset {opset} (onnx.version_converter can upgrade it)")
            if meaning := find_converter(op_type, opset) or function_schema(op_type, opset):
                return meaning
        self._survey_subgraphs(node, scope)
        raise UnsupportedError(f"the operator {domain}{'.' if domain else ''}{op_type}")

    def _inline(
        self,
        function: FunctionProto,
        node: NodeProto,
        operands: list[Node | None],
        attributes: Mapping[str, AttributeProto],
        scope: Scope,
    ) -> dict[str, Node | None]:
        self._inlined += len(function.node) + 1
        if self._inlined > MOST_INLINED_NODES:
            raise ModelError(f"the functions expand to more than {MOST_INLINED_NODES} nodes")
        if len(operands) > len(function.input) or len(node.output) > len(function.output):
            counts = f"{len(function.input)} inputs and {len(function.output)} outputs"
            raise ModelError(f"the function has only {counts}")
        given = {name: x for name, x in zip(function.input, operands, strict=False) if x}
        inner = Scope(
            opsets={**scope.opsets, **opsets_of(function.opset_import)},
            values=ChainMap(dict(given)),
            attributes={**{text(a.name): a for a in function.attribute_proto}, **attributes},
            caller=scope.caller or describe(node),
            depth=_deeper(scope),
        )
        body = _without(function.node, omitted=set(function.input) - given.keys())
        self._add_nodes(in_order(body, inner.values), inner)
        named = {
            outer: own for outer, own in zip(node.output, function.output, strict=False) if outer
        }
        return dict(zip(named, inner.require(named.values()), strict=True))

    def _decode(self, attribute: AttributeProto, scope: Scope) -> Any:
        """The attribute as a converter takes it."""
        match attribute.type:
            case AttributeProto.INT:
                return attribute.i
            case AttributeProto.FLOAT:
                return attribute.f
            case AttributeProto.STRING:
                return text(attribute.s)
            case AttributeProto.INTS:
                return tuple(attribute.ints)
            case AttributeProto.FLOATS:
                return tuple(attribute.floats)
            case AttributeProto.STRINGS:
                return tuple(map(text, attribute.strings))
            case AttributeProto.TENSOR:
                return read_tensor(attribute.t, self._file)
            case AttributeProto.GRAPH:
                return lambda: self._branch(attribute.g, scope)
            case AttributeProto.UNDEFINED:
                raise ModelError(f"the attribute '{text(attribute.name)}' has no type")
        kind = AttributeProto.AttributeType.Name(attribute.type)
        raise UnsupportedError(f"attributes of type {kind.lower()}")

    def _branch(self, graph: GraphProto, scope: Scope) -> list[Node]:
        inner = replace(scope, values=scope.values.new_child(), depth=_deeper(scope))
        self.add_graph(graph, inner, None)
        return inner.require(output.name for output in graph.output)

    def _survey(self, node: NodeProto, scope: Scope) -> None:
        """Report what can be seen to be unsupported in a node without having its operands."""
        meaning = self._meaning(node, scope)
        self._survey_subgraphs(node, scope)
        if isinstance(meaning, Converter):
            attributes = _bound_attributes(node, scope).items()
            meaning.check_attributes({name: self._decode(a, scope) for name, a in attributes})
        elif isinstance(meaning, FunctionProto) and id(meaning) not in self._surveyed:
            self._surveyed.add(id(meaning))
            opsets = {**scope.opsets, **opsets_of(meaning.opset_import)}
            caller = scope.caller or describe(node)
            self._survey_all(meaning.node, Scope(opsets, caller=caller, depth=_deeper(scope)))

    def _survey_subgraphs(self, node: NodeProto, scope: Scope) -> None:
        for graph in subgraphs(node):
            self._survey_all(graph.node, replace(scope, depth=_deeper(scope)))

    def _survey_all(self, nodes: Iterable[NodeProto], scope: Scope) -> None:
        for node in nodes:
            with self._at(scope.place(node)):
                self._survey(node, scope)


def _deeper(scope: Scope) -> int:
    if scope.depth >= DEEPEST_NESTING:
        raise ModelError(f"functions and subgraphs nest more than {DEEPEST_NESTING} deep")
    return scope.depth + 1


def _bound_attributes(node: NodeProto, scope: Scope) -> dict[str, AttributeProto]:
    """Inside a function, an attribute may stand for one of the call's, and goes if that is absent."""
    bound = {}
    for attribute in node.attribute:
        if not attribute.ref_attr_name:
            bound[text(attribute.name)] = attribute
        elif (outer := scope.attributes.get(attribute.ref_attr_name)) is not None:
            renamed = bound[text(attribute.name)] = AttributeProto()
            renamed.CopyFrom(outer)
            renamed.name = text(attribute.name)
    return bound


def _without(nodes: Sequence[NodeProto], omitted: set[str]) -> Sequence[NodeProto]:
    """A function's body, with the operands that its caller left out left out in turn."""
    if not omitted:
        return nodes
    copies = [NodeProto.FromString(node.SerializeToString()) for node in nodes]
    pending = list(copies)
    while pending:
        node = pending.pop()
        for position, name in enumerate(node.input):
            if name in omitted:
                node.input[position] = ""
        pending += [inner for graph in subgraphs(node) for inner in graph.node]
    return copies
