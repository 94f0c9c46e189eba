"""From a model to a graph: walks its nodes, subgraphs and functions, and converts each."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, TypeVar

from tensorkiln import ops
from tensorkiln.errors import InputError, ModelError, UnsupportedError
from tensorkiln.frontend.onnx import flow
from tensorkiln.frontend.onnx.constant_folding import ConstantFolder
from tensorkiln.frontend.onnx.files import ModelFile, Source, open_model
from tensorkiln.frontend.onnx.functions import StandardFunction, body_without
from tensorkiln.frontend.onnx.initializers import TensorReader
from tensorkiln.frontend.onnx.inputs import Size, input_shapes
from tensorkiln.frontend.onnx.operators import NEWEST_OPSET, Converter, Subgraph, find_converter
from tensorkiln.frontend.onnx.ports import Ports, empty_optional
from tensorkiln.frontend.onnx.protos import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    ValueInfoProto,
    text,
)
from tensorkiln.frontend.onnx.scope import Scope, domain_name, opsets_of
from tensorkiln.frontend.onnx.toposort import (
    appends,
    in_order,
    reads,
    subgraphs,
    weight_names,
    weights_of,
)
from tensorkiln.frontend.onnx.unsupported import BlockedError, FatalError, FreeSizeError, Report
from tensorkiln.frontend.onnx.values import Unranked, Value, describe_type
from tensorkiln.graph import Graph, Measured, Node
from tensorkiln.symbolic import Shape, symbols_of

NEWEST_IR_VERSION = 14
FIRST_IR_VERSION_WITH_OPSETS = 3
FIRST_IR_VERSION_WITH_DEFAULTS = 4  # before it, every weight had to be listed among the inputs


def import_model(
    source: Source | ModelFile,
    *,
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[Size]] | None = None,
    outputs: Sequence[str] | None = None,
    share_dim_names: bool = True,
    fold_defaults: bool = False,
    as_inputs: Sequence[str] = (),
) -> Graph:
    """Read an ONNX model from a path, from bytes or from a ModelProto.

    `dims` pins named dimensions, and `shapes` gives inputs' shapes in numbers and names. `outputs`
    picks the values to compute, which may be intermediate ones; the inputs stay the same. A fault
    in any of these is an `InputError`. Large constants view the file.

    Without `share_dim_names`, two inputs may give one name two sizes. An initializer that is also
    an input is that input's default, unless `fold_defaults` makes it a constant. Those that are
    named in `as_inputs` become such inputs.
    """
    file = open_model(source)
    model, graph = file.model, file.model.graph
    _warn_if_newer("IR version", model.ir_version, NEWEST_IR_VERSION)
    _warn_if_newer("opset", opsets_of(model).get("", 0), NEWEST_OPSET)

    declared, weights = _distinct_inputs(graph), weight_names(graph)
    required = [value for value in declared if value.name not in weights]
    has_defaults = model.ir_version >= FIRST_IR_VERSION_WITH_DEFAULTS and not fold_defaults
    inputs = declared if has_defaults else required
    shape_of = input_shapes(inputs, dims or {}, shapes or {}, share_dim_names=share_dim_names)
    wanted = None if outputs is None else _chosen_outputs(graph, outputs)
    if as_inputs:
        listed = {value.name: value for value in inputs}
        chosen = [listed.get(name) or ValueInfoProto(name=name) for name in as_inputs]
        required, inputs = required + chosen, inputs + [x for x in chosen if x.name not in listed]
    try:
        if len(inputs) > len(required):
            # Some operands must be known now. The model is more useful with constants than refused.
            with suppress(UnsupportedError):
                return _import_graph(file, inputs, shape_of, wanted)
        return _import_graph(file, required, shape_of, wanted)
    except FatalError as error:
        raise ModelError(str(error)) from None


def _import_graph(
    file: ModelFile,
    inputs: Sequence[ValueInfoProto],
    shapes: Mapping[str, Shape],
    wanted: Sequence[str] | None,
) -> Graph:
    implied = {"": 1} if 0 < file.model.ir_version < FIRST_IR_VERSION_WITH_OPSETS else {}
    graph, scope = file.model.graph, Scope(implied | opsets_of(file.model))
    names = wanted or [output.name for output in graph.output]
    ports = Ports(map(text, [*names, *(value.name for value in inputs)]))
    importer = Importer(file)
    importer.add_inputs(inputs, shapes, ports, scope)
    with suppress(BlockedError):  # then the report has the cause
        results = importer.add_graph(graph, scope, wanted)
    plain = [text(value.name) for value in inputs if value.type.HasField("tensor_type")]
    importer.report.raise_if_any({name: shapes[name] for name in plain if name in shapes})

    if not names:
        raise ModelError("the model has no outputs")
    for name, value in dict(zip(names, results, strict=True)).items():
        ports.add_output(text(name), value)
    requirements = importer.folder.requirements
    flat = Graph.of(ports.inputs, ports.outputs, requirements, _metadata(file.model))
    return replace(flat, interface=ports.interface)


def _warn_if_newer(what: str, version: int, newest: int) -> None:
    if version > newest:
        message = f"The model has {what} {version}. It is read as {newest}, the newest known."
        warnings.warn(message, stacklevel=3)


def _distinct_inputs(graph: GraphProto) -> list[ValueInfoProto]:
    inputs: dict[str, ValueInfoProto] = {}
    for value in graph.input:
        if (name := text(value.name)) in inputs:
            raise ModelError(f"two inputs are named '{name}'")
        inputs[name] = value
    return list(inputs.values())


def _chosen_outputs(graph: GraphProto, outputs: Sequence[str]) -> list[str]:
    names = [outputs] if isinstance(outputs, str) else list(outputs)
    if not names:
        raise InputError("outputs= must name at least one value.")
    values = {name for node in graph.node for name in node.output if name}
    values.update(weight_names(graph), (value.name for value in graph.input))
    for name in names:
        if name not in values:
            declared = ", ".join(f"'{text(output.name)}'" for output in graph.output)
            raise InputError(
                f"outputs= names '{name}', which is no value in the model. Its own are: {declared}."
            )
    return names


def _metadata(model: ModelProto) -> dict[str, str]:
    return {text(entry.key): text(entry.value) for entry in model.metadata_props}


# Functions that each call the next one twice would let a tiny file ask for billions of nodes. So
# would loops within loops, since a body is converted several times.
MAX_INLINED_NODES = 200_000
# What depends on a tensor whose rank varies is compiled once for each rank. Those copies multiply.
MAX_COPIES_FOR_RANKS = 256
# Past this many tensors of varying rank, an operator that can assume its usual rank does so.
MAX_VARYING_RANKS = 3

Operands = Sequence[Value | None]
T = TypeVar("T")


class Importer:
    """Goes on past whatever is unsupported, so that `report` ends up with all of it."""

    def __init__(self, file: ModelFile) -> None:
        self.report = Report()
        self.folder = ConstantFolder()
        self._graph = file.model.graph
        self._weights = TensorReader(file, self.folder)
        self._functions: dict[tuple[str, str, str], FunctionProto] = {
            (domain_name(function.domain), function.name, function.overload): function
            for function in file.model.functions
        }
        self._surveyed: set[int] = set()
        self._inlined = self._copies = self._varying_ranks = 0
        self._placed: set[Exception] = set()  # each names the innermost node, and passes the others

    def add_inputs(
        self,
        inputs: Iterable[ValueInfoProto],
        shapes: Mapping[str, Shape],
        ports: Ports,
        scope: Scope,
    ) -> None:
        defaults = weights_of(self._graph)
        for declared in inputs:
            name, default = text(declared.name), None
            scope.values[declared.name] = None
            with self._at(place := f"input '{name}'"):
                if declared.name in defaults:
                    default = self._weights.read(defaults[declared.name])
                value = ports.add_input(name, declared.type, shapes.get(name), default)
                [scope.values[declared.name]] = self.folder.finish_values([value], place)

    def add_graph(
        self, graph: GraphProto, scope: Scope, wanted: Sequence[str] | None = None
    ) -> list[Value]:
        """The graph's outputs, for which all nodes are converted, or else just the `wanted` values.

        Its inputs must be in the scope already.
        """
        own = scope.values.maps[0]
        weights = {name: tensor for name, tensor in weights_of(graph).items() if name not in own}
        own.update(dict.fromkeys(weights))
        outputs = wanted or [output.name for output in graph.output]
        with _blaming_the_file():
            nodes = in_order(graph.node, scope.values, wanted)
            # A weight that nothing reads may be of any type.
            read = {*outputs, *(name for node in nodes for name in reads(node))}
            for name in filter(read.__contains__, weights):
                with self._at(place := f"initializer '{text(name)}'"):
                    array = self._weights.read(weights[name], share=scope.depth > 0)
                    [own[name]] = self.folder.finish([ops.constant(array)], place)
        return self._add_nodes(nodes, scope, outputs)

    @contextmanager
    def _at(self, place: str, operands: Operands = ()) -> Iterator[None]:
        """Put what is unsupported in the report, and say where an invalid model is at fault."""
        try:
            yield
        except BlockedError:
            pass
        except UnsupportedError as error:
            self.report.add(error, place)
        except (ModelError, OverflowError, ValueError) as error:
            # NumPy raises the last two for absurd sizes, and for numbers that a dtype can't hold.
            if error in self._placed:
                raise
            types = ", ".join("omitted" if x is None else describe_type(x) for x in operands)
            given = f"\n  Its inputs are {types}." if operands else ""
            placed = ModelError(f"{place}: {str(error).rstrip('.')}.{given}")
            self._placed.add(placed)
            raise placed from error

    def _add_nodes(
        self, nodes: Iterable[NodeProto], scope: Scope, outputs: Sequence[str]
    ) -> list[Value]:
        """Nodes that need a rank which only a run can tell wait until the others are done."""
        waiting: list[NodeProto] = []
        late: set[str] = set()
        for node in nodes:
            if (late and not late.isdisjoint(reads(node))) or self._lacks_rank(node, scope):
                waiting.append(node)
                late.update(filter(None, node.output))
            else:
                self._add_node(node, scope)
        if waiting:
            self._add_for_each_rank(waiting, scope, [name for name in outputs if name in late])
        return scope.outputs(outputs)

    def _lacks_rank(self, node: NodeProto, scope: Scope) -> str | None:
        """The name of an operand whose rank varies, if the operator can't take it that way."""
        for position, name in enumerate(node.input):
            if isinstance(value := scope.values.get(name), Unranked):
                with self._at(scope.place(node)):
                    meaning = self._meaning(node, scope)
                    if isinstance(meaning, StandardFunction) or (
                        isinstance(meaning, Converter) and not meaning.takes(position, value)
                    ):
                        return str(name)
        return None

    def _add_for_each_rank(
        self, nodes: Sequence[NodeProto], scope: Scope, outputs: Sequence[str]
    ) -> None:
        """Branch on the rank that the first node lacks, and convert all the nodes in each side."""
        name, place = self._lacks_rank(nodes[0], scope) or "", scope.place(nodes[0])
        operand = scope.values[name]
        assert isinstance(operand, Unranked)

        def convert(x: Node) -> list[Value]:
            if self._copies >= MAX_COPIES_FOR_RANKS:
                raise UnsupportedError(
                    f"more than {MAX_COPIES_FOR_RANKS} cases of ranks that vary from run to run "
                    "(pin the sizes that decide them, with dims= or shapes=)"
                )
            self._count(len(nodes))
            inner = scope.for_subgraph()
            with self.folder.in_body():
                [inner.values[name]] = self.folder.finish([x], place)
                results = self._add_nodes(nodes, inner, outputs)
            self._copies += 1
            return results

        scope.values.update(dict.fromkeys(outputs))
        with self._at(place, [operand]):
            results = self.folder.finish_values(flow.for_each_rank(operand, convert), place)
            scope.values.update(zip(outputs, results, strict=True))

    def _add_node(self, node: NodeProto, scope: Scope) -> None:
        names, place = list(node.input), scope.place(node)
        operands = [scope.values[name] if name else None for name in names]
        outputs = [name for name in node.output if name]
        scope.values.update(dict.fromkeys(outputs))
        if any(name and x is None for name, x in zip(names, operands, strict=True)):
            self._survey([node], scope)
            return
        with self._at(place, operands):
            results = self.folder.finish_values(self._convert(node, operands, scope), place)
            scope.values.update(zip(outputs, results, strict=True))

    def _convert(self, node: NodeProto, operands: Operands, scope: Scope) -> list[Value]:
        """The values of those outputs that have names."""
        meaning = self._meaning(node, scope)
        if isinstance(meaning, StandardFunction):
            tensors = [x for x in operands if x is None or isinstance(x, Node)]
            if len(tensors) < len(operands):
                raise ModelError("it takes only tensors")
            meaning = meaning.body(node, scope.attributes_of(node), tensors)
        if not isinstance(meaning, Converter):
            return self._inline(meaning, node, operands, scope)
        rank_may_vary = scope.depth == 0 and self._varying_ranks < MAX_VARYING_RANKS
        attributes = self._attributes(node, scope)

        def convert(given: Operands) -> Sequence[Value]:
            return meaning(given, attributes, _output_count(node), rank_may_vary)

        try:
            results = convert(operands)
        except FreeSizeError as error:
            if (listed := _of_measured_length(operands, error.sizes)) is None:
                raise
            results = flow.for_each_length(
                listed, lambda fixed: convert([fixed if x is listed else x for x in operands])
            )
        self._varying_ranks += rank_may_vary and any(isinstance(x, Unranked) for x in results)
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
            if (opset := scope.opsets[""]) < 1:
                raise ModelError(f"there is no opset {opset}")
            if meaning := find_converter(op_type, opset) or StandardFunction.find(op_type, opset):
                return meaning
        elif converter := find_converter(f"{domain}.{op_type}", scope.opsets.get(domain, 1)):
            return converter
        elif domain.startswith("ai.onnx.") and (
            standard := StandardFunction.find(op_type, scope.opsets.get(domain, 1), domain)
        ):
            return standard
        self._survey_subgraphs(node, scope)
        raise UnsupportedError(f"the operator {domain}{'.' if domain else ''}{op_type}")

    def _inline(
        self, function: FunctionProto, node: NodeProto, operands: Operands, scope: Scope
    ) -> list[Value]:
        self._count(len(function.node))
        if len(operands) > len(function.input):
            raise ModelError(f"it has {len(operands)} inputs, but takes {len(function.input)}")
        inner = scope.for_call(node, function)
        inner.values.update((n, x) for n, x in zip(function.input, operands, strict=False) if x)
        body = body_without(function, omitted=set(function.input) - inner.values.keys())
        return self._add_nodes(in_order(body, inner.values), inner, _named(node, function.output))

    def _count(self, nodes: int) -> None:
        self._inlined += nodes + 1
        if self._inlined > MAX_INLINED_NODES:
            raise FatalError(
                f"the functions and subgraphs expand to more than {MAX_INLINED_NODES} nodes"
            )

    def _subgraph(self, graph: GraphProto, scope: Scope, place: str) -> Subgraph:
        def inline(arguments: Sequence[Value]) -> list[Value]:
            self._count(len(graph.node))
            names = [value.name for value in graph.input]
            # Old exporters list a subgraph's weights after its inputs.
            if len(names) < len(arguments) or {*names[len(arguments) :]} - {*weights_of(graph)}:
                raise ModelError(f"its subgraph takes {len(names)} inputs, not {len(arguments)}")
            inner = scope.for_subgraph()
            finished = self.folder.finish_values(arguments, place)
            inner.values.update(zip(names, finished, strict=False))
            return self.add_graph(graph, inner)

        def trace(arguments: Sequence[Value]) -> list[Value]:
            with self.folder.in_body():
                return inline(arguments)

        ranks = tuple(len(value.type.tensor_type.shape.dim) for value in graph.input)
        types = tuple(value.type.tensor_type.elem_type for value in graph.output)
        shapes = tuple(
            tuple(max(size.dim_value, 0) for size in value.type.tensor_type.shape.dim)
            for value in graph.output
        )
        return Subgraph(inline, trace, ranks, types, shapes, appends(graph))

    def _attributes(self, node: NodeProto, scope: Scope) -> dict[str, Any]:
        attributes = scope.attributes_of(node)
        return {name: self._decode(each, node, scope) for name, each in attributes.items()}

    def _decode(self, attribute: AttributeProto, node: NodeProto, scope: Scope) -> Any:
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
                return self._weights.read(attribute.t, share=scope.depth > 0)
            case AttributeProto.SPARSE_TENSOR:
                return self._weights.read(attribute.sparse_tensor, share=scope.depth > 0)
            case AttributeProto.TYPE_PROTO:
                return empty_optional(attribute.tp)
            case AttributeProto.GRAPH:
                return self._subgraph(attribute.g, scope, scope.place(node))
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


@contextmanager
def _blaming_the_file() -> Iterator[None]:
    """Bad wiring and damaged weights are refused at once, even inside a branch."""
    try:
        yield
    except ModelError as error:
        raise FatalError(str(error)) from None


def _of_measured_length(operands: Operands, sizes: Shape) -> Node | None:
    """An operand whose last size is one of these and comes from data, so nobody can pin it."""
    measured = [n for n in sizes if any(isinstance(each, Measured) for each in symbols_of(n))]
    tensors = (x for x in reversed(operands) if isinstance(x, Node) and x.rank)
    return next((x for x in tensors if x.shape[-1] in measured), None)


def _output_count(node: NodeProto) -> int:
    """Blank names at the end stand for outputs that are left out, but Split counts its pieces."""
    count = len(node.output)
    while count > 1 and not node.output[count - 1] and node.op_type != "Split":
        count -= 1
    return count


def _named(node: NodeProto, results: Sequence[T]) -> list[T]:
    """Of what an operator can give, the results that the node has names for."""
    if any(node.output[len(results) :]):
        raise ModelError(f"it has {len(node.output)} outputs, but gives at most {len(results)}")
    return [result for name, result in zip(node.output, results, strict=False) if name]
