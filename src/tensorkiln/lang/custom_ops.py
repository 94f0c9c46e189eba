"""Custom ONNX operators, and launches that become nodes of a graph, there or in a trace."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from operator import index
from typing import Any, TypeVar

import numpy as np

from tensorkiln import dtypes, ops
from tensorkiln.api import model_cache
from tensorkiln.dtypes import DType
from tensorkiln.errors import InputError
from tensorkiln.graph import Node
from tensorkiln.graph.procedures import Procedure
from tensorkiln.lang.reports import launch_node
from tensorkiln.lang.scalars import Known, ScalarType, as_node
from tensorkiln.lang.specialization import ArgumentType, Constant, is_constant, three_sizes, type_of
from tensorkiln.symbolic import Dim, Expr, Shape
from tensorkiln.tensor import modes
from tensorkiln.tensor.core import Core
from tensorkiln.tensor.variables import Variable

Function = TypeVar("Function", bound=Callable[..., Any])

RESERVED_DOMAINS = ("ai.onnx", "com.microsoft")


def operator(name: str) -> Callable[[Function], Function]:
    """Make a function the meaning of an operator, such as "com.example.Scale", in this process.

    It is called for each such node as a model is read, with the inputs by position and the
    attributes by keyword. It launches kernels or calls vectorized functions, and returns outputs.
    """
    domain, _, op_type = str(name).rpartition(".")
    if not (domain and op_type) or f"{domain}.".startswith(
        tuple(f"{x}." for x in RESERVED_DOMAINS)
    ):
        raise ValueError(
            f"Name an operator in your own domain, like 'com.example.Scale', not {name!r}."
        )

    def register(function: Function) -> Function:
        from tensorkiln.frontend.onnx.operators.registry import CONVERTERS, Converter

        CONVERTERS[name] = [Converter(name, 1, _converter(name, function))]
        return function

    return register


def _converter(name: str, function: Callable[..., Any]) -> Callable[..., list[Node]]:
    def convert(*nodes: Node | None, **attributes: Any) -> list[Node]:
        model_cache.note_python_operator()
        results = function(*(node and Operand(node) for node in nodes), **attributes)
        results = results if isinstance(results, tuple | list) else [results]
        if not all(isinstance(result, Operand) for result in results):
            raise TypeError(f"The function for {name} must return tensors, not {results!r}.")
        return [result._node for result in results]

    parameters = inspect.signature(function).parameters.values()
    convert.__signature__ = inspect.Signature(list(map(_as_schema, parameters)))  # type: ignore[attr-defined]
    return convert


def _as_schema(parameter: inspect.Parameter) -> inspect.Parameter:
    """The importer checks a node against these annotations."""
    if parameter.kind is parameter.VAR_KEYWORD:
        raise TypeError(f"An operator must name each of its attributes, unlike {parameter}.")
    if parameter.kind is parameter.KEYWORD_ONLY:
        return parameter.replace(annotation=object)
    return parameter.replace(annotation=Node | None if parameter.default is None else Node)


Specializer = Callable[[Mapping[str, ArgumentType]], Procedure]


class Operand:
    """A tensor inside a custom operator. A size that only a run can tell is an expression."""

    def __init__(self, node: Node) -> None:
        self._node = node

    @property
    def shape(self) -> Shape:
        return self._node.shape

    @property
    def dtype(self) -> DType:
        return self._node.dtype

    @property
    def ndim(self) -> int:
        return self._node.rank

    @property
    def size(self) -> Dim:
        return self._node.size

    def __repr__(self) -> str:
        return f"<tensorkiln.lang.Operand {self._node.type}>"


def as_size(size: Any) -> Dim:
    if isinstance(size, Variable):
        return size._size
    return size if isinstance(size, Expr) else index(size)


def zeros(shape: Any, dtype: Any) -> Operand:
    """A tensor for the kernels of a custom operator to write."""
    sizes = tuple(map(as_size, shape if isinstance(shape, tuple | list) else [shape]))
    return Operand(
        ops.full(sizes, 0, dtypes.named(dtype) if isinstance(dtype, str) else np.dtype(dtype))
    )


def is_traced(values: Iterable[object]) -> bool:
    kinds = Operand | Core if modes.tracing.get() else Operand
    return any(isinstance(value, kinds) for value in values)


def launch(specialized: Specializer, grid: object, given: Mapping[str, Any]) -> None:
    if not (tensors := list({id(x): x for x in given.values() if isinstance(x, Core)}.values())):
        return _launch_on_operands(specialized, grid, given)
    written: list[Any] = []

    def add_to_graph(*nodes: Node) -> list[Node]:
        operands = {id(x): Operand(node) for x, node in zip(tensors, nodes, strict=True)}
        _launch_on_operands(
            specialized, grid, {n: operands.get(id(x), x) for n, x in given.items()}
        )
        pairs = zip(tensors, nodes, strict=True)
        written[:] = (x for x, old in pairs if operands[id(x)]._node is not old)
        return [operands[id(x)]._node for x in written]

    results = tensors[0]._apply_many(add_to_graph, *tensors)
    for tensor, result in zip(written, results, strict=True):
        tensor.assign(result)
    return None


def _launch_on_operands(specialized: Specializer, grid: object, given: Mapping[str, Any]) -> None:
    """Each operand that the kernel writes stands for its new contents from now on."""
    types: dict[str, ArgumentType] = {}
    nodes: dict[str, Node] = {}
    for name, argument in given.items():
        value = as_size(argument) if isinstance(argument, Variable) else argument
        if not (isinstance(value, Operand | Expr | Known | np.ndarray) or is_constant(value)):
            raise InputError(f"'{name}' is a {type(value).__name__}, which a graph can't hold.")
        types[name] = (
            ScalarType(dtypes.int64, True) if isinstance(value, Expr) else type_of(name, value)
        )
        if not isinstance(types[name], Constant):
            nodes[name] = node_of(value)
    procedure = specialized(types)
    written = [
        n for n, x in zip(nodes, procedure.parameters, strict=False) if x in procedure.written
    ]
    for name in written:
        if not isinstance(given[name], Operand):
            raise InputError(f"'{name}' is a constant, but the kernel writes it. Use lang.zeros.")
        if sum(given[other] is given[name] for other in written) > 1:
            raise InputError(f"'{name}' is given for two parameters that the kernel writes.")
    results = launch_node(procedure, three_sizes(grid, "grid", as_size), list(nodes.values()))
    for name, result in zip(written, results, strict=True):
        given[name]._node = result


def node_of(value: object) -> Node:
    if isinstance(value, Operand):
        return value._node
    if isinstance(value, np.ndarray):
        return ops.constant(np.array(value, value.dtype.newbyteorder("=")))
    return ops.dims(value) if isinstance(value, Expr) else as_node(value)
