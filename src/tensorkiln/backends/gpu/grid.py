"""A GPU kernel's parameters, and ways to share work out among its threads."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tensorkiln import dtypes
from tensorkiln.abi import FAULT_BYTES
from tensorkiln.backends.kernels.context import Context
from tensorkiln.graph import Node, unflatten
from tensorkiln.loops import Builder, Value, pointer_to
from tensorkiln.symbolic import Dim, Shape, Symbol, ceil_div, product

GROUP = 256  # threads in a group: enough to hide latency, and few enough for 255 registers each


class GpuContext(Context):
    """A task is a group. The kernel takes its fault record, its inputs, its root and its sizes."""

    def _take_parameters(self, stored: Sequence[Node]) -> tuple[Value, list[Value]]:
        b = self.b
        b.function.group = (GROUP, 1, 1)
        fault = b.parameter("fault", pointer_to(dtypes.int64))
        types = (pointer_to(dtypes.carrier(self.stored(node))) for node in stored)
        pointers = [b.parameter(f"tensor{number}", type) for number, type in enumerate(types)]
        for number, symbol in enumerate(self._symbols[1:]):
            b.bind(symbol, b.parameter(f"size{number}"))
        b.extent(fault, FAULT_BYTES // 8)
        for pointer, node in zip(pointers, stored, strict=True):
            b.extent(pointer, node.size)
        self.task = b.let("task", b.group_id())
        return fault, pointers


def thread_of(b: Builder) -> Symbol:
    return b.let("thread", pinned_here(b, b.local_id()), limit=GROUP)


def pinned_here(b: Builder, value: Value) -> Value:
    """The same value, but what is made from it isn't hoisted out of this block."""
    return b.variable(value).get()


def index_at(position: Dim, shape: Shape, axes: Sequence[int]) -> dict[int, Dim]:
    """Where along each of some axes, outermost first, the element at a position is."""
    return dict(zip(axes, unflatten(position, [shape[axis] for axis in axes]), strict=True))


def groups_for(shape: Shape, axes: Sequence[int], each: int = 1) -> Dim:
    return ceil_div(product(shape[axis] for axis in axes), GROUP * each)


@contextmanager
def positions_of_thread(
    k: Context, shape: Shape, axes: Sequence[int], each: int = 1
) -> Iterator[dict[int, Dim]]:
    """Loop over a thread's `each` positions. Neighbouring threads take neighbouring ones."""
    b, thread, count = k.b, thread_of(k.b), product(shape[axis] for axis in axes)
    with b.range(each, name="turn") as turn:
        position = (k.task * each + turn) * GROUP + thread
        with b.when(b.below(position, count)):
            yield index_at(b.let("position", position, limit=count), shape, axes)


def only_if(condition: Value, compute: Callable[[], Value], otherwise: Value) -> Value:
    """Like a select, but memory is only read if the condition holds."""
    result = condition.builder.variable(otherwise)
    with condition.builder.when(condition):
        result.set(compute())
    return result.get()
