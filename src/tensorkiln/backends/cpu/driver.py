"""The CPU's driver hands each kernel to the thread pool, and waits for it."""

from collections.abc import Mapping
from functools import cache

from tensorkiln import dtypes
from tensorkiln.abi import HEADER_BYTES, THREADS, Frame, ProfileCounter, WorkspaceHeader
from tensorkiln.backends.cpu.thread_pool import launch_function
from tensorkiln.backends.driver.driver import Driver
from tensorkiln.backends.driver.memory_plan import SCRATCH_GAP
from tensorkiln.backends.kernels.kernel_cache import Launch
from tensorkiln.backends.kernels.polling import nanoseconds
from tensorkiln.graph import FusedGraph, Group, Node
from tensorkiln.loops import WORDS, Builder, Function, Value
from tensorkiln.symbolic import Condition, Dim

# Work that is over in a couple of microseconds isn't worth handing to another core.
MIN_COST_FOR_THREADS = 16384


class CpuDriver(Driver):
    def __init__(
        self, model: FusedGraph, launches: Mapping[Group, Launch], is_checked: bool
    ) -> None:
        super().__init__(model, launches)
        self._is_checked = is_checked
        most = max((len(x.group.inputs) + len(x.symbols) for x in launches.values()), default=0)
        self._arguments = self.b.local(dtypes.int64, 2 + most)
        self.b.store(self._arguments, 0, self._workspace)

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
        b, launch, number = self.b, self._launches[group], self._numbers[group]
        kernel, schedule = launch.kernel, launch.kernel.schedule
        for position, word in enumerate([*addresses, *map(b.index, launch.symbols)], 1):
            b.store(self._arguments, position, word)
        scratch, stride = self._workspace + HEADER_BYTES, self.plan.scratch_bytes
        if group in self.plan.needs_growable_scratch:
            stride = launch.scratch_bytes + SCRATCH_GAP
            scratch = self.services.reserve(self._growable_scratch, THREADS * stride)
        elif self._is_checked:
            self.services.require(Condition(launch.scratch_bytes, "<=", stride, "its scratch"))
        tasks, cost, flops = map(launch.size, (schedule.tasks, schedule.cost, schedule.flops))
        job = b.address_of(kernel.function), b.address(self._arguments), scratch, stride, tasks
        status = b.call(_step_function(), self._frame, number, flops, cost, THREADS, *job)
        with b.when(status.differs(0)):
            b.return_(status)


@cache
def _step_function() -> Function:
    """Launches a kernel, and keeps its counter if the run is being profiled. Gives the status."""
    b = Builder("step")
    frame, number = b.parameter("frame", WORDS), b.size_parameter("number")
    flops, cost, threads = map(b.parameter, ("flops", "cost", "threads"))
    job = [b.parameter(name) for name in ("kernel", "arguments", "scratch", "stride", "tasks")]
    pool, head = (b.pointer(b.load(frame, x), dtypes.int64) for x in (Frame.POOL, Frame.WORKSPACE))
    counters, start = b.load(frame, Frame.PROFILE), b.variable(b.index(0))
    with b.when(counters.differs(0)):
        start.set(nanoseconds(b, head))
    threads = b.select(cost < MIN_COST_FOR_THREADS, 1, threads)
    b.call(launch_function(), pool, head, cost, *job, threads)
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
