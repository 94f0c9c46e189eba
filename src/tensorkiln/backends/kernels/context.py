"""What a template works with: a builder, the group's buffers and the hooks."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from tensorkiln import ops
from tensorkiln.abi import THREADS
from tensorkiln.backends.kernels.elements import Buffer, Elements
from tensorkiln.backends.kernels.index_maps import Index, source_index, view_index
from tensorkiln.dtypes import DType
from tensorkiln.graph import Group, Layout, Node, map_dims
from tensorkiln.loops import Builder, Function, Value
from tensorkiln.symbolic import Atom, Dim, Symbol, cancel_remainders, leaves_of
from tensorkiln.targets import Target


@dataclass(frozen=True)
class Schedule:
    """How a kernel's work divides into independent tasks.

    `cost` is a rough count of vector instructions, to tell whether threads are worth waking.
    """

    tasks: Dim
    cost: Dim = 0
    flops: Dim = 0


@dataclass(frozen=True)
class Kernel:
    """`checks` gives, for each index check, its node's position in the group, and any more to say.

    Each back end's `Context` says what the function takes.
    """

    function: Function
    symbols: tuple[Atom, ...]
    schedule: Schedule
    scratch_bytes: Dim
    checks: tuple[tuple[int, str], ...]


def symbols_of_group(group: Group, layouts: Mapping[Node, Layout]) -> tuple[Atom, ...]:
    """In an order that groups of the same structure share. The driver works out derived sizes."""
    described = [(node.shape, layouts[node].capacity) for node in (*group.inputs, group.root)]
    found: list[Atom] = [THREADS]
    map_dims(
        (*described, *((x.shape, x.attrs) for x in group.nodes)),
        lambda size: found.extend(sorted(leaves_of(size), key=str)),
    )
    return tuple(dict.fromkeys(found))


class Context(ABC):
    task: Dim

    def __init__(
        self, name: str, group: Group, layouts: Mapping[Node, Layout], target: Target
    ) -> None:
        self.name, self.group, self.layouts, self.target = name, group, layouts, target
        self.b = Builder(name)
        self._scratch_bytes: Dim = 0
        self._checks: dict[tuple[int, str], int] = {}
        self._symbols = symbols_of_group(group, layouts)
        stored = (*group.inputs, group.root)
        self.fault, pointers = self._take_parameters(stored)
        self._buffers = {
            node: Buffer(pointer, node.shape, layouts[node])
            for node, pointer in zip(stored, pointers, strict=True)
        }
        self.output = self._buffers.pop(group.root)

    @abstractmethod
    def _take_parameters(self, stored: Sequence[Node]) -> tuple[Value, list[Value]]:
        """Set the task and the symbols. Gives pointers to the fault record and to the tensors."""

    def long_range(
        self, stop: Dim, *, start: Dim = 0, cost: int = 1
    ) -> AbstractContextManager[Dim]:
        """A loop that may take seconds, at `cost` a trip."""
        return self.b.range(stop, start=start)

    @property
    def anchor(self) -> Node:
        assert self.group.anchor
        return self.group.anchor

    def stored(self, node: Node) -> DType:
        """The dtype that a tensor has in memory."""
        return self.layouts[node].dtype or node.dtype

    def trial(self) -> Self:
        """A context for code that will only be looked at."""
        return type(self)(self.name, self.group, self.layouts, self.target)

    def kernel(self, schedule: Schedule) -> Kernel:
        checks = tuple(self._checks)
        return Kernel(self.b.function, self._symbols, schedule, self._scratch_bytes, checks)

    def elements(self, given: Mapping[Node, Value] | None = None) -> Elements:
        return Elements(self.b, self._buffers, self._report, given or {})

    def _report(self, node: Node) -> tuple[Value, int]:
        return self.fault, self.check(node)

    def check(self, node: Node, detail: str = "") -> int:
        """The number that goes in the fault record when one of a node's checks fails."""
        return self._checks.setdefault((self.group.nodes.index(node), detail), len(self._checks))

    def load(self, node: Node, index: Sequence[Dim]) -> Value:
        """The load hook: an element of an operand, with whatever was fused into making it."""
        return self.elements().at(node, tuple(index))

    def depends_on(self, symbol: Symbol, node: Node, index: Index) -> bool:
        """Whether an element may differ for different values of a symbol in its index."""
        if symbol not in leaves_of(*index):
            return False
        if node not in self._buffers and node.op.kind == "view":
            return self.depends_on(symbol, node.inputs[0], source_index(self.b, node, index))
        if node not in self._buffers and node.op.kind == "elementwise":
            return any(self.depends_on(symbol, x, index) for x in dict.fromkeys(node.inputs))
        return True

    def locate(self, node: Node, index: Sequence[Dim]) -> Value:
        """A pointer to an element of an operand that the layout pass has put in memory."""
        index = tuple(index)
        while node not in self._buffers:
            node, index = node.inputs[0], source_index(self.b, node, index)
        buffer = self._buffers[node]
        return self.b.offset(buffer.pointer, cancel_remainders(buffer.offset(index)))

    def store(self, index: Index, given: Mapping[Node, Value]) -> None:
        """Compute and store an element of the root."""
        value = self.elements(given).at(self.group.root, index)
        self.b.store(self.output.pointer, self.output.offset(index), value)

    def finish(self, index: Sequence[Dim], value: Value) -> None:
        """The epilogue hook: do the rest of the group's work on an element of the anchor."""
        index = tuple(index)
        for view in self._views_after_anchor:
            index = view_index(self.b, view, index)
        self.store(index, {self.anchor: value})

    @cached_property
    def _views_after_anchor(self) -> list[Node]:
        """Fusion has made sure that every path from the anchor to the root has the same ones."""
        views: dict[Node, list[Node]] = {self.anchor: []}
        for node in self.group.nodes:
            for operand in node.inputs:
                if operand in views:
                    views[node] = views[operand] + [node] * (node.op.kind == "view")
        return views[self.group.root]


def nothing(_: Context) -> Schedule:
    """The template for an empty result, so that no other has to divide its work by zero."""
    return Schedule(tasks=0)


def template_name(group: Group) -> str:
    """That of the anchor's operator, or else the kind of the group."""
    if group.root.size == 0:
        return "nothing"
    if (anchor := group.anchor) is None:
        return "reduce" if any(x.op is ops.REDUCE for x in group.nodes) else "elementwise"
    return "depthwise" if anchor.op is ops.CONV and ops.is_channelwise(anchor) else anchor.op.name
