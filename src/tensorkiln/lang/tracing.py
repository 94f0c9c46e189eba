"""Launches that become nodes of a graph: in a custom operator, or in a traced function."""

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from tensorkiln import dtypes, ops
from tensorkiln.dtypes import DType
from tensorkiln.errors import InputError
from tensorkiln.graph import Node
from tensorkiln.graph.procedures import Procedure
from tensorkiln.lang.numbers import Kind, Known, as_node
from tensorkiln.lang.specializing import ArgumentType, Constant, is_constant, three_sizes, type_of
from tensorkiln.symbolic import Dim, Expr, Shape
from tensorkiln.tensor import modes
from tensorkiln.tensor.core import Core
from tensorkiln.tensor.variables import Variable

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
    return size if isinstance(size, Expr) else operator.index(size)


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
        types[name] = Kind(dtypes.int64, True) if isinstance(value, Expr) else type_of(name, value)
        if not isinstance(types[name], Constant):
            nodes[name] = node_of(value)
    procedure = specialized(types)
    written = [
        n for n, x in zip(nodes, procedure.parameters, strict=True) if x in procedure.written
    ]
    for name in written:
        if not isinstance(given[name], Operand):
            raise InputError(f"'{name}' is a constant, but the kernel writes it. Use lang.zeros.")
        if sum(given[other] is given[name] for other in written) > 1:
            raise InputError(f"'{name}' is given for two parameters that the kernel writes.")
    results = ops.launch(procedure, three_sizes(grid, "grid", as_size), list(nodes.values()))
    for name, result in zip(written, results, strict=True):
        given[name]._node = result


def node_of(value: object) -> Node:
    if isinstance(value, Operand):
        return value._node
    if isinstance(value, np.ndarray):
        return ops.constant(np.array(value, value.dtype.newbyteorder("=")))
    return ops.dims(value) if isinstance(value, Expr) else as_node(value)
