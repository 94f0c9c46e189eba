"""Walks the nodes of a model, its subgraphs and its functions, and converts each."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from tensorkiln import ops
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontend.onnx.element_types import dtype_of
from tensorkiln.frontend.onnx.files import ModelFile
from tensorkiln.frontend.onnx.finisher import Finisher
from tensorkiln.frontend.onnx.functions import StandardFunction, body_without, is_unchanged
from tensorkiln.frontend.onnx.inputs import element_type
from tensorkiln.frontend.onnx.operators import OLDEST_OPSET, Converter, find_converter
from tensorkiln.frontend.onnx.ordering import in_order, reads, subgraphs, weight_names
from tensorkiln.frontend.onnx.protos import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    NodeProto,
    ValueInfoProto,
    text,
)
from tensorkiln.frontend.onnx.report import Report
from tensorkiln.frontend.onnx.scope import BlockedError, Scope, domain_name
from tensorkiln.frontend.onnx.tensors import read_tensor
from tensorkiln.graph import Node
from tensorkiln.symbolic import Shape

# Functions that each call the next one twice would let a tiny file ask for billions of nodes.
MOST_INLINED_NODES = 200_000

Operands = Sequence[Node | None]
T = TypeVar("T")


class Importer:
    """Goes on past whatever is unsupported, so that `report` ends up with all of it."""

    def __init__(self, file: ModelFile) -> None:
        self.report = Report()
        self.finisher = Finisher()
        self._file = file
        self._functions: dict[tuple[str, str, str], FunctionProto] = {
            (domain_name(function.domain), function.name, function.overload): function
            for function in file.model.functions
        }
        self._surveyed: set[int] = set()
        self._inlined = 0
        self._placed: ModelError | None = None  # names the innermost node, and passes the others

    def add_input(self, value: ValueInfoProto, shape: Shape | None, scope: Scope) -> None:
        name = text(value.name)
        scope.values[value.name] = None
        with self._at(place := f"input '{name}'"):
            dtype = dtype_of(element_type(value))
            if shape is None:
                raise ModelError(f"its rank is unknown. Give its shape: shapes={{'{name}': (...)}}")
            node = ops.graph_input(name, dtype, shape)
            [scope.values[value.name]] = self.finisher.finish([node], place)

    def add_graph(self, graph: GraphProto, scope: Scope, wanted: Sequence[str] | None) -> None:
        """Give values to the graph's names: all of them, or those that the `wanted` ones need."""
        scope.values.update(dict.fromkeys(weight_names(graph)))
        nodes = in_order(graph.node, scope.values, wanted)
        # A weight that nothing reads may be of any type.
        read = {name for node in nodes for name in reads(node)}
        read.update(wanted or (output.name for output in graph.output))
        for tensor in graph.initializer:
            if tensor.name in read:
                with self._at(place := f"initializer '{text(tensor.name)}'"):
                    weights = ops.constant(read_tensor(tensor, self._file))
                    [scope.values[tensor.name]] = self.finisher.finish([weights], place)
        for sparse in graph.sparse_initializer:
            self.report.add("sparse tensors", f"initializer '{text(sparse.values.name)}'")
        self._add_nodes(nodes, scope)

    @contextmanager
    def _at(self, place: str, operands: Operands = ()) -> Iterator[None]:
        """Put what is unsupported in the report, and say where an invalid model is at fault."""
        try:
            yield
        except BlockedError:
            pass
        except UnsupportedError as error:
            self.report.add(str(error), place)
        except (ModelError, OverflowError, ValueError) as error:
            # NumPy raises the last two for absurd sizes, and for numbers that a dtype can't hold.
            if error is self._placed:
                raise
            types = ", ".join("omitted" if x is None else str(x.type) for x in operands)
            given = f"\n  Its inputs are {types}." if operands else ""
            self._placed = ModelError(f"{place}: {str(error).rstrip('.')}.{given}")
            raise self._placed from error

    def _add_nodes(self, nodes: Iterable[NodeProto], scope: Scope) -> None:
        for node in nodes:
            names, place = list(node.input), scope.place(node)
            operands = [scope.values[name] if name else None for name in names]
            outputs = [name for name in node.output if name]
            scope.values.update(dict.fromkeys(outputs))
            if any(name and x is None for name, x in zip(names, operands, strict=True)):
                self._survey([node], scope)
                continue
            with self._at(place, operands):
                results = self.finisher.finish(self._convert(node, operands, scope), place)
                scope.values.update(zip(outputs, results, strict=True))

    def _convert(self, node: NodeProto, operands: Operands, scope: Scope) -> list[Node]:
        """The values of those outputs that have names."""
        meaning = self._meaning(node, scope)
        if isinstance(meaning, StandardFunction):
            meaning = meaning.body(node, scope.attributes_of(node), operands)
        if not isinstance(meaning, Converter):
            return self._inline(meaning, node, operands, scope)
        results = meaning(operands, self._attributes(node, scope), len(node.output))
        return _named(node, results)

    def _meaning(
        self, node: NodeProto, scope: Scope
    ) -> Converter | FunctionProto | StandardFunction:
        domain, op_type = domain_name(node.domain), text(node.op_type)
        if function := self._functions.get((domain, node.op_type, node.overload)):
            return function
        if not domain:
            if "" not in scope.opsets:
                raise ModelError("the model doesn't say which opset it uses")
            opset = scope.opsets[""]
            if opset < OLDEST_OPSET and not is_unchanged(op_type, opset, OLDEST_OPSET):
                raise UnsupportedError(f"opset {opset} (onnx.version_converter can upgrade it)")
            if meaning := find_converter(op_type, opset) or StandardFunction.find(op_type, opset):
                return meaning
        elif converter := find_converter(f"{domain}.{op_type}", scope.opsets.get(domain, 1)):
            return converter
        self._survey_subgraphs(node, scope)
        raise UnsupportedError(f"the operator {domain}{'.' if domain else ''}{op_type}")

    def _inline(
        self, function: FunctionProto, node: NodeProto, operands: Operands, scope: Scope
    ) -> list[Node]:
        self._inlined += len(function.node) + 1
        if self._inlined > MOST_INLINED_NODES:
            raise ModelError(f"the functions expand to more than {MOST_INLINED_NODES} nodes")
        if len(operands) > len(function.input):
            raise ModelError(f"it has {len(operands)} inputs, but takes {len(function.input)}")
        inner = scope.for_call(node, function)
        inner.values.update((n, x) for n, x in zip(function.input, operands, strict=False) if x)
        body = body_without(function, omitted=set(function.input) - inner.values.keys())
        self._add_nodes(in_order(body, inner.values), inner)
        return inner.outputs(_named(node, function.output))

    def _branch(self, graph: GraphProto, scope: Scope) -> list[Node]:
        inner = scope.for_subgraph()
        self.add_graph(graph, inner, None)
        return inner.outputs(output.name for output in graph.output)

    def _attributes(self, node: NodeProto, scope: Scope) -> dict[str, Any]:
        return {name: self._decode(each, scope) for name, each in scope.attributes_of(node).items()}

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

    def _survey(self, nodes: Iterable[NodeProto], scope: Scope) -> None:
        """Report what can be seen to be unsupported in nodes without having their operands."""
        for node in nodes:
            with self._at(scope.place(node)):
                meaning = self._meaning(node, scope)
                self._survey_subgraphs(node, scope)
                if isinstance(meaning, Converter):
                    meaning.check_attributes(self._attributes(node, scope))
                elif isinstance(meaning, FunctionProto) and id(meaning) not in self._surveyed:
                    self._surveyed.add(id(meaning))
                    self._survey(meaning.node, scope.for_call(node, meaning))

    def _survey_subgraphs(self, node: NodeProto, scope: Scope) -> None:
        for graph in subgraphs(node):
            self._survey(graph.node, scope.for_subgraph())


def _named(node: NodeProto, results: Sequence[T]) -> list[T]:
    """Of what an operator can give, the results that the node has names for."""
    if any(node.output[len(results) :]):
        raise ModelError(f"it has {len(node.output)} outputs, but gives at most {len(results)}")
    return [result for name, result in zip(node.output, results, strict=False) if name]
