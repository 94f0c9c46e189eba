"""What a name in a model can stand for, when that is not simply a tensor's node.

Each is a few nodes and some facts about them, so none of them outlives the front end.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from tensorkiln.dtypes import DType
from tensorkiln.graph import Node
from tensorkiln.symbolic import Dim

Outline = tuple[Dim | None, ...]  # a shape, with None for each size that varies
# Each of some tensors fits one of these, and no two have one rank. None if nothing is known.
Outlines = tuple[Outline, ...] | None


@dataclass(frozen=True, eq=False)
class Listed:
    """A sequence whose length is known. It costs nothing at run time."""

    dtype: DType
    items: tuple[Node, ...]


@dataclass(frozen=True, eq=False)
class Packed:
    """Any sequence: its tensors' elements, one after another, and the table of their shapes."""

    elements: Node
    table: Node
    outlines: Outlines

    @property
    def dtype(self) -> DType:
        return self.elements.dtype

    @property
    def length(self) -> Dim:
        return self.table.shape[0]


@dataclass(frozen=True, eq=False)
class Unranked:
    """A tensor whose rank is only known at run time, held as a sequence of just itself."""

    alone: Packed

    @property
    def dtype(self) -> DType:
        return self.alone.dtype


@dataclass(frozen=True, eq=False)
class Map:
    keys: Node
    values: Node


@dataclass(frozen=True, eq=False)
class Rows:
    """A sequence of maps that all have the same keys: one for each row of a matrix."""

    keys: tuple[int, ...] | tuple[str, ...]
    matrix: Node


Tensor = Node | Unranked
Tensors = Listed | Packed


@dataclass(frozen=True, eq=False)
class Maybe:
    """An optional. The content means nothing unless the bool scalar is true."""

    present: Node
    content: Tensor | Tensors


Value = Tensor | Tensors | Maybe | Map | Rows


def merged(*groups: Outlines) -> Outlines:
    """What is still known of a tensor that may come from any of the groups."""
    by_rank: dict[int, Outline] = {}
    for group in groups:
        if group is None:
            return None
        for outline in group:
            sizes = zip(outline, by_rank.get(len(outline), outline), strict=True)
            by_rank[len(outline)] = tuple(a if a == b else None for a, b in sizes)
    return tuple(by_rank[rank] for rank in sorted(by_rank))


def outlines_of(value: Tensor | Tensors) -> Outlines:
    match value:
        case Node():
            return (value.shape,)
        case Listed():
            return merged(tuple(item.shape for item in value.items))
        case Packed():
            return value.outlines
        case Unranked():
            return value.alone.outlines


def map_nodes(value: Value, new: Callable[[Node], Node]) -> Any:
    """A value of the same kind, made of other nodes."""
    match value:
        case Node():
            return new(value)
        case Listed():
            return Listed(value.dtype, tuple(map(new, value.items)))
        case Packed():
            return Packed(new(value.elements), new(value.table), value.outlines)
        case Map():
            return Map(new(value.keys), new(value.values))
        case Rows():
            return Rows(value.keys, new(value.matrix))
        case Unranked():
            return Unranked(map_nodes(value.alone, new))
        case Maybe():
            return Maybe(new(value.present), map_nodes(value.content, new))


def nodes_in(values: Iterable[Value]) -> list[Node]:
    found: list[Node] = []

    def note(node: Node) -> Node:
        found.append(node)
        return node

    for value in values:
        map_nodes(value, note)
    return found


def describe_type(value: Value) -> str:
    match value:
        case Node():
            return str(value.type)
        case Listed() | Packed():
            return f"a sequence of {value.dtype}"
        case Unranked():
            return f"{value.dtype}[...]"
        case Maybe():
            return f"optionally {describe_type(value.content)}"
        case Map():
            return f"a map from {value.keys.dtype} to {value.values.dtype}"
        case Rows():
            return "a sequence of maps"
