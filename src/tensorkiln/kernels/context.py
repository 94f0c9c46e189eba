"""What a template works with: a builder, the group's buffers, scratch memory and the hooks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property

from tensorkiln import dtypes
from tensorkiln.abi import HEAD_BYTES, THREADS
from tensorkiln.dtypes import DType
from tensorkiln.graph import Group, Layout, Node, map_dims
from tensorkiln.kernels.elements import Buffer, Elements
from tensorkiln.kernels.indexing import Index, source_index, view_index
from tensorkiln.kernels.kernel import Kernel, Schedule
from tensorkiln.kernels.polling import FUEL, StopPoints
from tensorkiln.loops import Builder, Value, pointer_to
from tensorkiln.symbolic import (
    Atom,
    Dim,
    Symbol,
    cancel_remainders,
    leaves_of,
    minimum,
    product,
    prove_at_most,
    round_up,
)
from tensorkiln.targets import CACHE_LINE, Target


def symbols_of_group(group: Group, layouts: Mapping[Node, Layout]) -> tuple[Atom, ...]:
    """In an order that groups of the same structure share. The driver works out derived sizes."""
    described = [(node.shape, layouts[node].room) for node in (*group.inputs, group.root)]
    found: list[Atom] = [THREADS]
    map_dims(
        (*described, *((x.shape, x.attrs) for x in group.nodes)),
        lambda size: found.extend(sorted(leaves_of(size), key=str)),
    )
    return tuple(dict.fromkeys(found))


class Context:
    def __init__(
        self,
        name: str,
        group: Group,
        layouts: Mapping[Node, Layout],
        target: Target,
        is_checked: bool = False,
    ) -> None:
        self.name, self.group, self.layouts, self.target = name, group, layouts, target
        self.b, self._is_checked = Builder(name), is_checked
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

    def _take_parameters(self, stored: Sequence[Node]) -> tuple[Value, list[Value]]:
        """Set the task and the symbols. Gives pointers to the fault record and to the tensors."""
        b = self.b
        count = 1 + len(stored) + len(self._symbols)
        arguments = self._bounded(b.parameter("arguments", pointer_to(dtypes.int64)), count)
        self.task = b.size_parameter("task")
        self.thread_scratch = b.parameter("scratch", pointer_to(dtypes.uint8))
        head, *words = (b.load(arguments, n) for n in range(count))
        for symbol, word in zip(self._symbols, words[len(stored) :], strict=True):
            b.bind(symbol, word)
        pointers = []
        for node, word in zip(stored, words, strict=False):
            pointer = b.pointer(word, dtypes.carrier(self.stored(node)))
            size = product(self.layouts[node].stored_shape(node.shape))
            pointers.append(self._bounded(pointer, size))
        head = self._bounded(b.pointer(head, dtypes.int64), HEAD_BYTES // 8)
        self._stop_points = StopPoints(b, head, self.thread_scratch)
        return head, pointers

    def _bounded(self, pointer: Value, count: Dim) -> Value:
        return self.b.bounded(pointer, count) if self._is_checked else pointer

    @property
    def anchor(self) -> Node:
        assert self.group.anchor
        return self.group.anchor

    def stored(self, node: Node) -> DType:
        """The dtype that a tensor has in memory."""
        return self.layouts[node].dtype or node.dtype

    def trial(self) -> "Context":
        """A context for code that will only be looked at."""
        return type(self)(self.name, self.group, self.layouts, self.target)

    def kernel(self, schedule: Schedule) -> Kernel:
        checks = tuple(self._checks)
        return Kernel(self.b.function, self._symbols, schedule, self._scratch_bytes, checks)

    def scratch(self, dtype: DType, count: Dim) -> Value:
        """An array for this task alone. Its size mustn't depend on which task that is."""
        start = self.b.offset(self.thread_scratch, self._scratch_bytes)
        self._scratch_bytes += round_up(count * dtype.itemsize, CACHE_LINE)
        return self._bounded(self.b.pointer(start, dtype), count)

    def allow_stop(self, cost: Dim) -> None:
        """The run may be stopped here, in a task that has just done about that much work."""
        self._stop_points.after(cost)

    @contextmanager
    def long_range(self, stop: Dim, *, start: Dim = 0, cost: int = 1) -> Iterator[Dim]:
        """A loop that may take seconds, at `cost` a trip, and so allows stops between stretches."""
        b, stretch = self.b, FUEL // cost // 16
        if prove_at_most(stop - start, stretch):
            with b.range(stop, start=start) as i:
                yield i
            return
        with b.range(stop, start=start, step=stretch, name="stretch") as first:
            end = minimum(first + stretch, stop)
            with b.range(end, start=first) as i:
                yield b.let("i", i, limit=stop)
            self.allow_stop((end - first) * cost)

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


Template = Callable[[Context], Schedule]
