"""One form for graphs that differ only by accident, and equality that sees past the accidents.

Nodes are in order already: `Graph.nodes` follows from the outputs, however they were built. The
nodes that set sizes keep their order, which is part of the meaning: later ones rely on the checks
that earlier ones make.
"""

import dataclasses
import struct
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import xxhash

from tensorkiln.dtypes import Array
from tensorkiln.graph.node import Measured, Node, Region, topological
from tensorkiln.graph.procedures import Procedure, Step, Storage
from tensorkiln.graph.program import Graph
from tensorkiln.symbolic import Atom, Call, Condition, Dim, Expr, Substitution


def canonical(graph: Graph) -> Graph:
    """Sizes from data are numbered as they are set, and what has no order is sorted."""
    measured = (symbol for node in graph.all_nodes() for symbol in node.defines)
    names: dict[Atom, Dim] = {
        old: Measured.named(f"?{number}", old.bounds[0]) for number, old in enumerate(measured)
    }
    rebuilt: Graph = _Rebuilder(names).rebuild(graph)
    return rebuilt


class _Rebuilder:
    def __init__(self, names: Mapping[Atom, Dim]) -> None:
        self._rename = Substitution(names)
        self._new: dict[Node, Node] = {}

    def rebuild(self, value: Any) -> Any:
        match value:
            case Expr():
                return self._rename(value)
            case tuple():
                return tuple(map(self.rebuild, value))
            case Mapping():
                return {name: self.rebuild(item) for name, item in value.items()}
            case Node():
                return self._node(value)
            case Graph():
                graph = self._record(value)
                requirements = tuple(sorted(dict.fromkeys(graph.requirements), key=str))
                metadata = dict(sorted(graph.metadata.items()))
                return dataclasses.replace(graph, requirements=requirements, metadata=metadata)
        return self._record(value) if dataclasses.is_dataclass(value) else value

    def _record(self, record: Any) -> Any:
        fields = {name: self.rebuild(value) for name, value in _fields(record).items()}
        return dataclasses.replace(record, **fields)

    def _node(self, root: Node) -> Node:
        for node in topological([root], known=self._new):
            attrs = self.rebuild(dict(sorted(node.attrs.items())))
            new = self._new[node] = node.op(*(self._new[x] for x in node.inputs), **attrs)
            new.origins = node.origins
            if new.defines:
                Measured.define(new)
        return self._new[root]


def _fields(record: Any) -> dict[str, Any]:
    return {x.name: getattr(record, x.name) for x in dataclasses.fields(record) if x.init}


def are_equal(a: Graph, b: Graph) -> bool:
    """Whether they have one structure and the same bits. Origins are only for messages."""
    numbering = _Numbering()
    return a is b or numbering.key(canonical(a)) == numbering.key(canonical(b))


class _Numbering:
    """Gives nodes that compute the same thing in the same way the same number."""

    def __init__(self) -> None:
        self._by_structure: dict[Hashable, int] = {}
        self._numbers: dict[Node, int] = {}

    def key(self, value: Any) -> Hashable:
        match value:
            case Node():
                return self._number(value)
            case Call():
                return value.function, self.key(value.left), self.key(value.right)
            case Atom():
                return value.text, value.bounds
            case Expr():
                return frozenset((self.key(atoms), n) for atoms, n in value.terms.items())
            case tuple() | list():
                return tuple(map(self.key, value))
            case Mapping():
                return tuple((name, self.key(item)) for name, item in value.items())
            case np.ndarray():
                return value.dtype, value.shape, _bits(value)
            case float():
                return struct.pack("d", value)  # which tells zeros apart, and NaNs
            case np.generic():
                return value.dtype, value.tobytes()
            case Condition():
                return self.key((value.left, value.relation, value.right))
            case Region():  # its parameters are alike but for their positions
                self._numbers.update((x, -1 - n) for n, x in enumerate(value.parameters))
                return self.key(([x.dtype for x in value.parameters], value.result))
            case Procedure():
                self._numbers.update((x, -1 - n) for n, x in enumerate(value.variables))
                return self.key(([x.dtype for x in value.variables], _fields(value)))
            case Step() | Storage():
                return self.key(_fields(value) | {"line": ""})
        return self.key(_fields(value)) if dataclasses.is_dataclass(value) else (value,)

    def _number(self, root: Node) -> int:
        for node in topological([root], known=self._numbers):
            # `needs` are the node's requirements again, with the wording of their messages.
            attrs = {name: value for name, value in node.attrs.items() if name != "needs"}
            structure = (node.op, self.key((node.inputs, attrs, node.requires)))
            self._numbers[node] = self._by_structure.setdefault(structure, len(self._by_structure))
        return self._numbers[root]


def _bits(array: Array) -> Hashable:
    if array.dtype.hasobject:
        return tuple(array.flat)
    return xxhash.xxh3_128_digest(array.ravel().view(np.uint8).data)
