"""A CPU kernel's parameters, its scratch memory and its stop points."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from tensorkiln import dtypes
from tensorkiln.abi import HEADER_BYTES
from tensorkiln.backends.kernels.context import Context
from tensorkiln.backends.kernels.polling import FUEL, StopPoints
from tensorkiln.dtypes import DType
from tensorkiln.graph import Group, Layout, Node
from tensorkiln.loops import Value, pointer_to
from tensorkiln.symbolic import Dim, minimum, product, prove_at_most, round_up
from tensorkiln.targets import CACHE_LINE, Target


class CpuContext(Context):
    """The kernel is `function(arguments, task, scratch)`, and does one task.

    The arguments are int64s: the addresses of the workspace, of the group's inputs and of its
    root, and then the values of its symbols. `scratch` belongs to the calling thread.
    """

    def __init__(
        self,
        name: str,
        group: Group,
        layouts: Mapping[Node, Layout],
        target: Target,
        is_checked: bool = False,
    ) -> None:
        self._is_checked = is_checked
        super().__init__(name, group, layouts, target)

    def _take_parameters(self, stored: Sequence[Node]) -> tuple[Value, list[Value]]:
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
        head = self._bounded(b.pointer(head, dtypes.int64), HEADER_BYTES // 8)
        self._stop_points = StopPoints(b, head, self.thread_scratch)
        return head, pointers

    def _bounded(self, pointer: Value, count: Dim) -> Value:
        return self.b.bounded(pointer, count) if self._is_checked else pointer

    def scratch(self, dtype: DType, count: Dim) -> Value:
        """An array for this task alone. Its size mustn't depend on which task that is."""
        start = self.b.offset(self.thread_scratch, self._scratch_bytes)
        self._scratch_bytes += round_up(count * dtype.itemsize, CACHE_LINE)
        return self._bounded(self.b.pointer(start, dtype), count)

    def has_scattered_access(self) -> bool:
        """Whether the code so far reads or writes a vector's lanes one by one."""
        return any(value.op in ("gather", "scatter") for value in self.b.function.instructions())

    def allow_stop(self, cost: Dim) -> None:
        """The run may be stopped here, in a task that has just done about that much work."""
        self._stop_points.after(cost)

    @contextmanager
    def long_range(self, stop: Dim, *, start: Dim = 0, cost: int = 1) -> Iterator[Dim]:
        """It allows stops between stretches."""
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
