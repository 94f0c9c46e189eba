"""The CPU's driver hands each kernel to the thread pool, and waits for it."""

from collections.abc import Mapping
from enum import IntEnum
from functools import cache, reduce

from tensorkiln import dtypes
from tensorkiln.abi import HEADER_BYTES, THREADS, Frame, ProfileCounter, WorkspaceHeader
from tensorkiln.backends.cpu.thread_pool import launch_function
from tensorkiln.backends.driver.driver import Driver
from tensorkiln.backends.driver.memory_plan import SCRATCH_GAP
from tensorkiln.backends.kernels.kernel_cache import Launch
from tensorkiln.backends.kernels.polling import nanoseconds
from tensorkiln.graph import FusedGraph, Group, Node
from tensorkiln.loops import WORDS, Builder, Function, Value
from tensorkiln.symbolic import Condition, Dim, maximum, minimum

# Work that is over in a couple of microseconds isn't worth handing to another core.
MIN_COST_FOR_THREADS = 16384


class Part(IntEnum):
    """One kernel of a merged launch."""

    NUMBER = 0
    KERNEL = 1
    ARGUMENTS = 2
    FLOPS = 3
    COST = 4
    TASKS = 5
    FOLLOWS = 6  # 1 if each of its tasks is done right after the same task of the part before


class CpuDriver(Driver):
    def __init__(
        self, model: FusedGraph, launches: Mapping[Group, Launch], is_checked: bool
    ) -> None:
        super().__init__(model, launches)
        self._is_checked = is_checked
        most = max((len(x.group.inputs) + len(x.symbols) for x in launches.values()), default=0)
        count = max((len(x) for part in model.walk() for x in part.by_launch()), default=1)
        self._arguments = [self.b.local(dtypes.int64, 2 + most) for _ in range(count)]
        for arguments in self._arguments:
            self.b.store(arguments, 0, self._workspace)
        self._parts = self.b.local(dtypes.int64, 1 + count * len(Part))

    def _memory(self) -> Value:
        return self._workspace

    def readable(self, address: Value, size: int) -> Value:
        return address

    def copy(self, destination: Value, source: Value, size: Dim) -> None:
        self.b.call(_copy_function(), destination, source, size)

    def stop_at_faults(self) -> None:
        """The run has returned already, after the launch that met the bad index."""

    def slot_address(self, node: Node, size: Dim) -> Value:
        number, is_growable = self.plan.slot_of[node]
        if self._is_checked and not is_growable:
            self.services.require(Condition(size, "<=", self.plan.slot_bytes[number], "its slot"))
        return super().slot_address(node, size)

    def launch(self, group: Group, addresses: list[Value]) -> None:
        part = self._prepare(group, addresses, self._arguments[0])
        self._call(_step_function(), *self._scratch_for([group]), *part)

    def launch_merged(self, addresses: Mapping[Group, list[Value]]) -> None:
        b, groups = self.b, list(addresses)
        # A bad index is reported by its launch's number.
        if len(groups) == 1 or any(self._launches[group].kernel.checks for group in groups):
            super().launch_merged(addresses)
            return
        b.store(self._parts, 0, len(groups))
        for n, group in enumerate(groups):
            follows = n > 0 and groups[n - 1].root in group.inputs
            part = self._prepare(group, addresses[group], self._arguments[n])
            for field, word in zip(Part, (*part, int(follows)), strict=True):
                b.store(_part(b, self._parts, n), field, word)
        self._call(_merged_step_function(), *self._scratch_for(groups), self._parts)

    def _prepare(self, group: Group, addresses: list[Value], arguments: Value) -> list[Value | Dim]:
        """Fills in the kernel's arguments, and gives the fields of its `Part` but the last."""
        b, launch = self.b, self._launches[group]
        for position, word in enumerate([*addresses, *map(b.index, launch.symbols)], 1):
            b.store(arguments, position, word)
        schedule, kernel = launch.kernel.schedule, b.address_of(launch.kernel.function)
        sizes = map(launch.size, (schedule.flops, schedule.cost, schedule.tasks))
        return [self._numbers[group], kernel, b.address(arguments), *sizes]

    def _scratch_for(self, groups: list[Group]) -> tuple[Value, Dim]:
        """The first thread's scratch, and how far apart the threads' are."""
        size = reduce(maximum, (self._launches[group].scratch_bytes for group in groups))
        if not self.plan.needs_growable_scratch.isdisjoint(groups):
            stride = size + SCRATCH_GAP
            return self.services.reserve(self._growable_scratch, THREADS * stride), stride
        if self._is_checked:
            self.services.require(Condition(size, "<=", self.plan.scratch_bytes, "its scratch"))
        return self._workspace + HEADER_BYTES, self.plan.scratch_bytes

    def _call(self, step: Function, *arguments: Value | Dim) -> None:
        status = self.b.call(step, self._frame, THREADS, *arguments)
        with self.b.when(status.differs(0)):
            self.b.return_(status)


def _part(b: Builder, parts: Value, number: Dim) -> Value:
    """The parts of a merged launch follow their count."""
    return b.offset(parts, 1 + number * len(Part))


@cache
def _merged_step_function() -> Function:
    """Launches several kernels as one. A profile times each, so it launches them in turn."""
    b = Builder("merged_step")
    frame = b.parameter("frame", WORDS)
    common = frame, *map(b.parameter, ("threads", "scratch", "stride"))
    parts = b.parameter("parts", WORDS)
    count, is_profiled = b.let("count", b.load(parts, 0)), b.load(frame, Frame.PROFILE).differs(0)
    cost, most = b.variable(b.index(0)), b.variable(b.index(0))
    with b.range(count, name="part") as number:
        words = [b.load(_part(b, parts, number), field) for field in Part]
        cost.set(cost.get() + words[Part.COST])
        most.set(b.apply("max", most.get(), words[Part.TASKS]))
        with b.when(is_profiled):
            status = b.call(_step_function(), *common, *words[: Part.FOLLOWS])
            with b.when(status.differs(0)):
                b.return_(status)
    with b.when(is_profiled):
        b.return_(0)
    first, kernel = b.load(_part(b, parts, 0), Part.NUMBER), b.address_of(_merged_kernel())
    job = first, kernel, b.address(parts), 0, cost.get(), most.get() * count
    b.return_(b.call(_step_function(), *common, *job))
    return b.function


@cache
def _merged_kernel() -> Function:
    """The parts take turns, so a thread's stretch of the tasks has its usual share of each.

    One with fewer tasks than the others skips some turns.
    """
    b = Builder("merged")
    parts, task = b.parameter("parts", WORDS), b.size_parameter("task")
    scratch = b.parameter("scratch")
    count, most = b.let("count", b.load(parts, 0), low=1), b.variable(b.index(1))
    with b.range(count, name="part") as number:
        most.set(b.apply("max", most.get(), b.load(_part(b, parts, number), Part.TASKS)))
    turn, first, turns = task // count, task % count, b.let("turns", most.get(), low=1)
    tasks = b.let("tasks", b.load(_part(b, parts, first), Part.TASKS))
    own = b.let("own", turn * tasks // turns)
    with b.when(b.below(own, (turn + 1) * tasks // turns)), b.range(count, start=first) as number:
        kernel, arguments, follows = (
            b.load(_part(b, parts, number), x) for x in (Part.KERNEL, Part.ARGUMENTS, Part.FOLLOWS)
        )
        with b.when(follows.differs(b.index(minimum(number - first, 1)))):
            b.return_()
        b.call(kernel, arguments, own, scratch)
    return b.function


@cache
def _step_function() -> Function:
    """Launches a kernel, and keeps its counter if the run is being profiled. Gives the status."""
    b = Builder("step")
    frame = b.parameter("frame", WORDS)
    threads, scratch, stride = map(b.parameter, ("threads", "scratch", "stride"))
    number = b.size_parameter("number")
    kernel, arguments = map(b.parameter, ("kernel", "arguments"))
    flops, cost, tasks = map(b.parameter, ("flops", "cost", "tasks"))
    pool, head = (b.pointer(b.load(frame, x), dtypes.int64) for x in (Frame.POOL, Frame.WORKSPACE))
    counters, start = b.load(frame, Frame.PROFILE), b.variable(b.index(0))
    with b.when(counters.differs(0)):
        start.set(nanoseconds(b, head))
    threads = b.select(cost < MIN_COST_FOR_THREADS, 1, threads)
    b.call(launch_function(), pool, head, cost, kernel, arguments, scratch, stride, tasks, threads)
    with b.when(counters.differs(0)):
        counter = b.offset(b.pointer(counters, dtypes.int64), number * len(ProfileCounter))
        amounts = {
            ProfileCounter.NANOSECONDS: nanoseconds(b, head) - start.get(),
            ProfileCounter.FLOPS: flops,
        }
        for field, amount in amounts.items():
            b.store(counter, field, b.load(counter, field) + amount)
    b.return_(b.select(b.load(head, WorkspaceHeader.CHECK).differs(0), 1 + number, 0))
    return b.function


@cache
def _copy_function() -> Function:
    b = Builder("copy")
    destination, source = (b.pointer(b.parameter(name), dtypes.uint8) for name in ("to", "from"))
    size, step = b.size_parameter("size"), 32
    with b.range(size // step) as i:
        b.store(destination, b.lanes(step * i, step), b.load(source, b.lanes(step * i, step)))
    with b.range(size, start=size // step * step) as i:
        b.store(destination, i, b.load(source, i))
    return b.function
