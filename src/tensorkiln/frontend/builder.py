"""Builds an ONNX model call by call.

Each node goes through the importer as soon as it is made. That gives its results their shapes, and
raises any error from the call that caused it. The finished model is then imported like any other,
so nothing remains of a call that failed, or of one that no output needs.
"""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from onnx import (
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    TypeProto,
    ValueInfoProto,
    defs,
    helper,
    numpy_helper,
)

from tensorkiln import dtypes, ops
from tensorkiln.dtypes import DType
from tensorkiln.errors import InputError, ModelError, UnsupportedError
from tensorkiln.frontend.onnx import import_model, packed_sequences, values
from tensorkiln.frontend.onnx.element_types import code_of
from tensorkiln.frontend.onnx.files import ModelFile
from tensorkiln.frontend.onnx.importer import FIRST_IR_VERSION_WITH_DEFAULTS, Importer
from tensorkiln.frontend.onnx.inputs import Size, input_shapes
from tensorkiln.frontend.onnx.operators import FIRST_MODERN_OPSET, NEWEST_OPSET
from tensorkiln.frontend.onnx.scope import Scope, domain_name
from tensorkiln.frontend.onnx.toposort import in_order, reads, subgraphs
from tensorkiln.frontend.onnx.unsupported import Report
from tensorkiln.frontend.onnx.wire import Span
from tensorkiln.frontend.schemas import Schema, as_array, as_dtype, is_plain
from tensorkiln.graph import Graph, Measured, Node
from tensorkiln.signature import ANY_RANK, Port, Sizes
from tensorkiln.symbolic import Dim, Symbol

ML_DOMAIN = "ai.onnx.ml"
ML_VERSION = 4  # the last in which the trees that exporters write are not deprecated

# A constant larger than this is kept beside its proto, so that it isn't copied along with it.
MAX_INLINE_BYTES = 1024


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """An input, a constant or a result. A `GraphProto` attribute can refer to it by `name`."""

    name: str
    _owner: ModelBuilder
    _meaning: values.Value

    @property
    def dtype(self) -> DType:
        """For a sequence, a map or an optional, that of what it holds."""
        held = self._meaning.content if isinstance(self._meaning, values.Maybe) else self._meaning
        if isinstance(held, values.Map | values.Rows):
            return values.nodes_in([held])[-1].dtype
        return held.dtype

    @property
    def shape(self) -> Sizes:
        """Sizes, as integers and strings. Anything but a tensor of known rank has `("...",)`."""
        if not isinstance(self._meaning, Node):
            return ANY_RANK
        return Port(self.name, self.dtype, self._meaning.shape).spec.shape

    def __repr__(self) -> str:
        return f"<value '{self.name}': {values.describe_type(self._meaning)}>"


class Operators:
    """Has a function for each operator of a domain."""

    def __init__(self, builder: ModelBuilder, domain: str) -> None:
        self._builder, self._domain = builder, domain

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if op_type.startswith("_"):
            raise AttributeError(op_type)
        is_classical = not self._domain and defs.has(op_type, ML_DOMAIN)
        domain = ML_DOMAIN if is_classical else self._domain
        schema = Schema(op_type, domain, self._builder.version_of(domain))

        def call(*operands: Any, outputs: int | None = None, **attributes: Any) -> Any:
            caller = sys._getframe(1)
            line = f"{os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno}"
            results = self._builder.call(schema, operands, attributes, outputs, line)
            is_single = outputs is None and len(results) == 1 and op_type != "Split"
            return results[0] if is_single else results

        return call

    def __dir__(self) -> list[str]:
        return sorted({x.name for x in defs.get_all_schemas() if x.domain == self._domain})


@dataclass
class _Body:
    """The graph or subgraph that calls are being added to."""

    scope: Scope
    nodes: list[NodeProto] = field(default_factory=list)


class ModelBuilder:
    def __init__(self, opset: int) -> None:
        if not isinstance(opset, int) or not FIRST_MODERN_OPSET <= opset <= NEWEST_OPSET:
            raise UnsupportedError(
                f"opset must be {FIRST_MODERN_OPSET} to {NEWEST_OPSET}, not {opset!r}."
            )
        self._opsets = {"": opset}
        self._file = ModelFile(ModelProto())
        self._importer = Importer(self._file)
        self._main = self._body = _Body(Scope(self._opsets))
        self._inputs: dict[str, ValueInfoProto] = {}
        self._constants: dict[str, TensorProto] = {}
        self._names: set[str] = set()
        self._numbers = itertools.count()

    def operators(self, domain: str, version: int | None = None) -> Operators:
        domain = domain_name(domain)
        if version is not None and (known := self._opsets.setdefault(domain, version)) != version:
            raise ModelError(f"This builder has version {known} of '{domain}' already.")
        return Operators(self, domain)

    def version_of(self, domain: str) -> int:
        return self._opsets.get(domain, ML_VERSION if domain == ML_DOMAIN else 1)

    def input(self, name: str, dtype: Any, shape: Sequence[Size]) -> Value:
        _check_name(name)
        if name in self._names:
            raise ModelError(f"The name '{name}' is taken.")
        if isinstance(shape, str) or not isinstance(shape, Iterable):
            raise ModelError(f"The shape of '{name}' must be a tuple of sizes, not {shape!r}.")
        dtype = as_dtype(dtype)
        declared = helper.make_tensor_value_info(name, code_of(dtype), None)
        try:
            sizes = input_shapes([declared], {}, {name: shape})[name]
        except InputError as error:
            raise ModelError(f"The shape of '{name}' is wrong: {error}.") from None
        node = self._main.scope.values[name] = ops.graph_input(name, dtype, sizes)
        self._inputs[name] = helper.make_value_info(name, _type_proto(node))
        self._names.add(name)
        return Value(name, self, node)

    def constant(self, value: Any, dtype: Any = None) -> Value:
        array = as_array(value, None if dtype is None else as_dtype(dtype))
        name = self._fresh("constant")
        tensor = numpy_helper.from_array(array, name)
        if len(data := tensor.raw_data) > MAX_INLINE_BYTES:
            # A new message, since protobuf doesn't free a field until its message goes.
            key = os.urandom(16)
            tensor = TensorProto(
                name=name, data_type=tensor.data_type, dims=array.shape, raw_data=key
            )
            self._file.spans[key] = Span(data, 0, len(data))
        self._constants[name] = tensor
        graph = GraphProto(initializer=[tensor], output=[ValueInfoProto(name=name)])
        return self._import(graph, self._main.scope, [name])[0]

    def call(
        self,
        schema: Schema,
        operands: Sequence[Any],
        attributes: Mapping[str, Any],
        count: int | None,
        line: str,
    ) -> tuple[Value, ...]:
        """Add a node. Its name tells the `line`, for errors that arise only when the model runs."""
        operands = list(operands)
        while operands and operands[-1] is None:
            operands.pop()
        schema.check_counts(len(operands), schema.min_outputs if count is None else count)
        inputs = self._operands(schema, operands)
        meanings = [None if x is None else x._meaning for x in inputs]
        node = NodeProto(op_type=schema.op_type, input=[x.name if x else "" for x in inputs])
        given = {name: value for name, value in attributes.items() if value is not None}
        for name, value in given.items():
            if callable(value) and not isinstance(value, type):
                value = self._subgraph(value, _body_parameters(schema.op_type, meanings, given))
            node.attribute.append(schema.attribute(name, value))
        count = count or _implied_outputs(node, inputs) or schema.min_outputs
        is_even_split = schema.op_type == "Split" and schema.version >= 18 and len(inputs) == 1
        if is_even_split and "num_outputs" not in given:
            node.attribute.append(schema.attribute("num_outputs", count))
        node.output.extend(self._fresh(schema.op_type) for _ in range(count))
        node.name = f"{node.output[0]} at {line}"
        if schema.domain:
            node.domain = schema.domain
            self._opsets.setdefault(schema.domain, schema.version)
        results = self._import(GraphProto(node=[node]), self._body.scope, node.output)
        self._body.nodes.append(node)
        return results

    def _operands(self, schema: Schema, operands: Sequence[Any]) -> list[Value | None]:
        given = {n: x for n, x in enumerate(operands) if x is not None}
        made = {n: self._value(x) for n, x in given.items() if not is_plain(x)}
        typed = {n: x.dtype for n, x in made.items() if isinstance(x._meaning, values.Tensor)}
        for position in sorted(given.keys() - made.keys()):
            typed[position] = schema.plain_dtype(position, operands, typed)
            made[position] = self.constant(given[position], typed[position])
        schema.check_dtypes(typed)
        return [made.get(position) for position in range(len(operands))]

    def _value(self, given: Any) -> Value:
        if isinstance(given, list | tuple) and any(isinstance(x, Value) for x in given):
            raise ModelError("A list of values isn't an operand. Spread it, as in Concat(*values).")
        if not isinstance(given, Value):
            return self.constant(given)
        if given._owner is not self:
            raise ModelError(f"{given} belongs to another builder.")
        if given.name not in self._body.scope.values:
            raise ModelError(f"{given} was made inside a subgraph, and can't be used outside it.")
        return given

    def _import(self, graph: GraphProto, scope: Scope, names: Iterable[str]) -> tuple[Value, ...]:
        self._importer.report = Report()
        self._importer.add_graph(graph, scope, None)
        self._importer.report.raise_if_any()
        names = list(names)
        return tuple(map(Value, names, itertools.repeat(self), scope.outputs(names)))

    def _fresh(self, stem: str) -> str:
        while (name := f"{stem}_{next(self._numbers)}") in self._names:
            pass
        self._names.add(name)
        return name

    def _subgraph(self, function: Callable[..., Any], given: Sequence[values.Value]) -> GraphProto:
        outer = self._body
        body = self._body = _Body(outer.scope.for_subgraph())
        try:
            inputs = [Value(self._fresh("parameter"), self, meaning) for meaning in given]
            body.scope.values.update((x.name, x._meaning) for x in inputs)
            returned = function(*inputs)
            several = returned if isinstance(returned, list | tuple) else [returned]
            results = {self._fresh("result"): self._value(x) for x in several}
        finally:
            self._body = outer
        return helper.make_graph(
            _nodes_for(body, results),
            self._fresh("body"),
            [_declared(x.name, x, with_sizes=False) for x in inputs],
            [_declared(name, x, with_sizes=False) for name, x in results.items()],
        )

    def _model(self, outputs: Mapping[str, Any], metadata: Mapping[str, str]) -> ModelProto:
        """The model, with its large constants still in the file's spans."""
        if self._body is not self._main:
            raise ModelError("A model can't be finished from inside one of its subgraphs.")
        if not isinstance(outputs, Mapping) or not outputs:
            raise ModelError("The outputs must be a dict from names to values, with at least one.")
        results = {name: self._value(value) for name, value in outputs.items()}
        for name, value in results.items():
            _check_name(name)
            if name in self._names and name != value.name:
                raise ModelError(f"An output can't be named '{name}': another value is.")
        nodes = _nodes_for(self._main, results)
        read = {name for node in nodes for name in reads(node)} | results.keys()
        graph = helper.make_graph(
            nodes,
            "main",
            list(self._inputs.values()),
            [_declared(name, value) for name, value in results.items()],
            [tensor for name, tensor in self._constants.items() if name in read],
        )
        opsets = [helper.make_opsetid(*pair) for pair in self._opsets.items()]
        version = max(helper.find_min_ir_version_for(opsets, True), FIRST_IR_VERSION_WITH_DEFAULTS)
        model = helper.make_model(
            graph, opset_imports=opsets, ir_version=version, producer_name="tensorkiln"
        )
        helper.set_model_props(model, dict(metadata))
        return model

    def to_onnx(self, outputs: Mapping[str, Any], metadata: Mapping[str, str]) -> ModelProto:
        model = self._model(outputs, metadata)
        for tensor in model.graph.initializer:
            if span := self._file.spans.get(tensor.raw_data):
                tensor.raw_data = bytes(span.buffer)
        return model

    def finish(self, outputs: Mapping[str, Any], metadata: Mapping[str, str]) -> Graph:
        return import_model(ModelFile(self._model(outputs, metadata), spans=self._file.spans))


def _check_name(name: object) -> None:
    if not isinstance(name, str) or not name:
        raise ModelError(f"A name must be a string that isn't empty, not {name!r}.")


def _declared(name: str, value: Value, *, with_sizes: bool = True) -> ValueInfoProto:
    return helper.make_value_info(name, _type_proto(value._meaning, with_sizes=with_sizes))


def _implied_outputs(node: NodeProto, inputs: Sequence[Value | None]) -> int | None:
    """How many results a body or a list of pieces calls for."""
    if graphs := subgraphs(node):
        return len(graphs[0].output) - (node.op_type == "Loop")  # not counting its condition
    if node.op_type != "Split":
        return None
    for attribute in node.attribute:
        if attribute.name in ("split", "num_outputs"):
            return max(len(attribute.ints), attribute.i, 1)
    pieces = inputs[1].shape if len(inputs) > 1 and inputs[1] else ()
    if len(pieces) != 1 or not isinstance(pieces[0], int):
        raise ModelError("Split must be told how many pieces to give, as in outputs=2.")
    return pieces[0]


def _nodes_for(body: _Body, results: Mapping[str, Value]) -> list[NodeProto]:
    """Copies of the nodes that the results need, giving them those names."""
    needed = in_order(body.nodes, body.scope.values, [value.name for value in results.values()])
    nodes = list(GraphProto(node=needed).node)
    # Renaming is preferred because Identity doesn't take every type.
    free = {name for node in nodes for name in node.output} - results.keys()
    new = {value.name: name for name, value in results.items() if value.name in free}
    for name, value in results.items():
        if new.get(value.name, value.name) != name:
            nodes.append(helper.make_node("Identity", [value.name], [name]))
    _rename(nodes, new)
    return nodes


def _rename(nodes: Iterable[NodeProto], new: Mapping[str, str]) -> None:
    for node in nodes:
        node.input[:] = [new.get(name, name) for name in node.input]
        node.output[:] = [new.get(name, name) for name in node.output]
        for graph in subgraphs(node):
            _rename(graph.node, new)
            for output in graph.output:
                output.name = new.get(output.name, output.name)


def _type_proto(value: values.Value, *, with_sizes: bool = True) -> TypeProto:
    match value:
        case Node():
            sizes = [_declared_size(size) if with_sizes else None for size in value.shape]
            return helper.make_tensor_type_proto(code_of(value.dtype), sizes)
        case values.Maybe():
            return helper.make_optional_type_proto(_type_proto(value.content, with_sizes=False))
        case values.Rows():
            key = dtypes.string if isinstance(value.keys[0], str) else dtypes.int64
            item = helper.make_tensor_type_proto(code_of(value.matrix.dtype), None)
            return helper.make_sequence_type_proto(helper.make_map_type_proto(code_of(key), item))
        case values.Map():
            item = helper.make_tensor_type_proto(code_of(value.values.dtype), None)
            return helper.make_map_type_proto(code_of(value.keys.dtype), item)
    tensor = helper.make_tensor_type_proto(code_of(value.dtype), None)
    return tensor if isinstance(value, values.Unranked) else helper.make_sequence_type_proto(tensor)


def _declared_size(size: Dim) -> int | str | None:
    if isinstance(size, Symbol) and not isinstance(size, Measured):
        return size.name
    return size if isinstance(size, int) else None


def _body_parameters(
    op_type: str, operands: Sequence[values.Value | None], attributes: Mapping[str, Any]
) -> list[values.Value]:
    """Stand-ins for what an operator gives its body. A loop's have the first trip's shapes."""
    given = [operand for operand in operands if operand is not None]
    match op_type:
        case "Loop":
            state = [_like(operand) for operand in operands[2:] if operand is not None]
            return [_tensor(dtypes.int64, ()), _tensor(dtypes.bool_, ()), *state]
        case "Scan":
            count = attributes.get("num_scan_inputs", 0)
            if not 0 < count <= len(given):
                raise ModelError(f"Scan's num_scan_inputs must be from 1 to {len(given)}.")
            axes = [*attributes.get("scan_input_axes", ()), *[0] * count]
            slices = (_slice(x, axis) for x, axis in zip(given[-count:], axes, strict=False))
            return [*map(_like, given[:-count]), *slices]
        case "SequenceMap":
            return list(map(_item, given))
    return []


def _tensor(dtype: dtypes.DType, shape: Sequence[Dim]) -> Node:
    return ops.graph_input("a body's input", dtype, shape)


def _like(value: values.Value) -> values.Value:
    general = packed_sequences.pack(value) if isinstance(value, values.Listed) else value
    like: values.Value = values.map_nodes(general, lambda node: _tensor(node.dtype, node.shape))
    return like


def _slice(value: values.Value, axis: int) -> Node:
    if not isinstance(value, Node):
        raise ModelError(f"Scan takes tensors, not {values.describe_type(value)}.")
    axis = ops.normalize_axis(axis, value.rank)
    return _tensor(value.dtype, (*value.shape[:axis], *value.shape[axis + 1 :]))


def _item(value: values.Value) -> values.Value:
    if not isinstance(value, values.Listed | values.Packed):
        return _like(value)
    outlines = values.outlines_of(value)
    if not outlines or len(outlines) > 1:
        raise UnsupportedError("A function can't take tensors of unknown rank. Give a GraphProto.")
    return _tensor(value.dtype, [Measured.fresh() if n is None else n for n in outlines[0]])
