"""Launches that become nodes of a graph: in a custom operator, or on a traced function's tensors."""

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
    return size if isinstance(size, Expr) else operator.index(size)


def zeros(shape: Any, dtype: Any) -> Operand:
    """A tensor for the kernels of a custom operator to write."""
    sizes = tuple(map(as_size, shape if isinstance(shape, tuple | list) else [shape]))
    return Operand(
        ops.full(sizes, 0, dtypes.named(dtype) if isinstance(dtype, str) else np.dtype(dtype))
    )


def is_traced(values: Iterable[object]) -> bool:
    return any(isinstance(value, Operand) for value in values)


def launch(
    specialized: Callable[[Mapping[str, ArgumentType]], Procedure],
    grid: object,
    given: Mapping[str, Any],
) -> None:
    """Each operand that the kernel writes stands for its new contents from now on."""
    types: dict[str, ArgumentType] = {}
    nodes: dict[str, Node] = {}
    for name, value in given.items():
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
