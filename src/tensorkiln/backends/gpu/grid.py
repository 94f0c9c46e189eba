"""A GPU kernel's parameters, and ways to share work out among its threads."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tensorkiln import dtypes
from tensorkiln.abi import FAULT_BYTES
from tensorkiln.backends.kernels.context import Context, Schedule
from tensorkiln.dtypes import DType
from tensorkiln.graph import Node, unflatten
from tensorkiln.loops import Builder, Value, pointer_to
from tensorkiln.symbolic import Dim, Shape, Symbol, ceil_div, product, round_up
from tensorkiln.targets import CACHE_LINE

GROUP = 256  # threads in a group: enough to hide latency, and few enough for 255 registers each

# The driver sets these for each launch of a kernel that works in stages.
STAGE, TWO_TO_THE_STAGE = Symbol("\0stage"), Symbol("\0two to the stage", low=1)
SCRATCH = Symbol("\0scratch")  # an address


@dataclass(frozen=True)
class Stages(Schedule):
    """The kernel is launched again while `remaining` is positive, with `arguments` after its sizes.

    Groups can't wait for each other, so they pass their results on through scratch, to a later
    stage. `tasks`, `remaining` and `arguments` may depend on the stage.
    """

    remaining: Dim = 0
    arguments: tuple[Dim, ...] = ()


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
        self._arguments: list[Dim] = []
        return fault, pointers

    def argument(self, name: str, size: Dim) -> Dim:
        """A size that the driver works out for each stage, which spares every thread doing so."""
        if isinstance(size, int):
            return size
        self._arguments.append(size)
        return self.b.size_parameter(name)

    def scratch(self, dtype: DType, count: Dim) -> Value:
        """An array in global memory that lasts through the kernel's stages."""
        pointer = self.b.parameter(f"scratch{len(self._arguments)}", pointer_to(dtype))
        self.b.extent(pointer, count)
        self._arguments.append(SCRATCH + self._scratch_bytes)
        self._scratch_bytes += round_up(count * dtype.itemsize, CACHE_LINE)
        return pointer

    def in_stages(self, tasks: Dim, remaining: Dim) -> Schedule:
        if not self._arguments:
            return Schedule(tasks)
        return Stages(tasks, remaining=remaining, arguments=tuple(self._arguments))


def thread_of(b: Builder) -> Symbol:
    return b.let("thread", pinned_here(b, b.local_id()), limit=GROUP)


def pinned_here(b: Builder, value: Value) -> Value:
    """The same value, but what is made from it isn't hoisted out of this block."""
    return b.variable(value).get()


def index_at(position: Dim, shape: Shape, axes: Sequence[int]) -> dict[int, Dim]:
    """Where along each of some axes, outermost first, the element at a position is."""
    return dict(zip(axes, unflatten(position, [shape[axis] for axis in axes]), strict=True))


def axes_of(k: Context, shape: Shape) -> list[int]:
    """Those that aren't of size 1, outermost first, as they lie in the result if it has them."""
    order = k.output.layout.order if k.group.root.rank == len(shape) else range(len(shape))
    return [axis for axis in order if shape[axis] != 1]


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
