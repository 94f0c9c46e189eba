"""The driver for a GPU. It runs on the host, and queues each kernel on the run's stream."""

from collections.abc import Mapping
from functools import cache

from tensorkiln import abi, dtypes
from tensorkiln.abi import Frame, Gpu
from tensorkiln.backends.driver.driver import Driver
from tensorkiln.backends.gpu.grid import SCRATCH, STAGE, TWO_TO_THE_STAGE, Stages
from tensorkiln.backends.kernels.kernel_cache import Launch
from tensorkiln.backends.kernels.polling import call_runtime
from tensorkiln.graph import FusedGraph, Group
from tensorkiln.loops import WORDS, Builder, Function, Value
from tensorkiln.symbolic import Dim
from tensorkiln.targets import Target

MAX_ARGUMENTS = 512  # both vendors allow a kernel 4 KiB
INVALID_VALUE = 1  # the status, in CUDA and HIP alike, of a launch with too large a grid


class GpuDriver(Driver):
    _may_have_faults = False  # among the launches that the runtime hasn't waited for

    def __init__(self, model: FusedGraph, launches: Mapping[Group, Launch], target: Target) -> None:
        super().__init__(model, launches)
        self._target = target
        self._arguments = self.b.local(dtypes.int64, 1 + MAX_ARGUMENTS)

    @property
    def _device(self) -> Value:
        return self.b.pointer(self.b.load(self._frame, Frame.POOL), dtypes.int64)

    def _memory(self) -> Value:
        return self.b.load(self._device, Gpu.WORKSPACE)

    def readable(self, address: Value, size: int) -> Value:
        copy = self.b.address(self.b.local(dtypes.uint8, size))
        self.services.call(abi.READ, (copy, address, size))
        return copy

    def copy(self, destination: Value, source: Value, size: Dim) -> None:
        self.services.call(abi.COPY, (destination, source, size))

    def stop_at_faults(self) -> None:
        if self._may_have_faults:
            self.services.call(abi.POLL, ())
        self._may_have_faults = False

    def launch(self, group: Group, addresses: list[Value]) -> None:
        b, launch, number = self.b, self._launches[group], self._numbers[group]
        words = [*addresses, *map(b.index, launch.symbols[1:])]
        if isinstance(stages := launch.kernel.schedule, Stages):
            self._launch_stages(group, stages, words)
        else:
            self._launch_once(group, words)
        self._may_have_faults |= bool(launch.kernel.checks)
        with b.when(b.load(self._frame, Frame.PROFILE).differs(0)):
            self.services.call(abi.TIMED, (number, launch.size(launch.kernel.schedule.flops)))

    def _launch_stages(self, group: Group, stages: Stages, words: list[Value]) -> None:
        b, launch = self.b, self._launches[group]
        if group in self.plan.needs_growable_scratch:
            b.bind(SCRATCH, self.services.reserve(self._growable_scratch, launch.scratch_bytes))
        else:
            b.bind(SCRATCH, self._memory() + abi.HEADER_BYTES)
        next_stage = b.variable(b.index(0))
        with b.repeat():
            b.bind(STAGE, stage := next_stage.get())
            b.bind(TWO_TO_THE_STAGE, b.index(1) << stage)
            self._launch_once(group, words + [b.index(launch.size(x)) for x in stages.arguments])
            b.break_if(b.below(launch.size(stages.remaining), 1))
            next_stage.set(stage + 1)

    def _launch_once(self, group: Group, words: list[Value]) -> None:
        b, launch, number = self.b, self._launches[group], self._numbers[group]
        for position, word in enumerate(words, 1):
            b.store(self._arguments, position, word)
        kernel = self.kernels.setdefault(launch.kernel.function, len(self.kernels))
        threads = launch.kernel.function.group
        assert threads, "a GPU's kernel has a group"
        groups = launch.size(launch.kernel.schedule.tasks)
        limit = self._target.max_groups(threads[0])
        job = kernel, groups, self._arguments, 1 + len(words), limit
        with b.when(b.call(_launch_function(), self._frame, number, *job, *threads).differs(0)):
            b.return_(abi.RAISED)


@cache
def _launch_function() -> Function:
    b = Builder("launch")
    frame = b.parameter("frame", WORDS)
    number, kernel, groups = map(b.size_parameter, ("number", "kernel", "groups"))
    arguments, count = b.parameter("arguments", WORDS), b.size_parameter("count")
    max_groups = b.parameter("max_groups")
    threads = [b.parameter(axis) for axis in "xyz"]
    with b.when(b.below(groups, 1)):
        b.return_()
    device = b.pointer(b.load(frame, Frame.POOL), dtypes.int64)
    b.store(arguments, 0, b.load(device, Gpu.FAULTS) + number * abi.FAULT_BYTES)
    pointers = b.local(dtypes.int64, MAX_ARGUMENTS)
    with b.range(count) as i:
        b.store(pointers, i, b.address(b.offset(arguments, i)))
    status = b.variable(b.index(INVALID_VALUE))
    with b.when(b.index(groups) <= max_groups):
        handle, stream = b.load(device, int(Gpu.KERNELS) + kernel), b.load(device, Gpu.STREAM)
        sizes: list[Value | Dim] = [groups, 1, 1, *threads, 0]
        result = b.call(b.load(device, Gpu.LAUNCH), handle, *sizes, stream, pointers, 0)
        status.set(result & 0xFFFFFFFF)
    with b.when(status.get().differs(0)):
        head = b.pointer(b.load(frame, Frame.WORKSPACE), dtypes.int64)
        call_runtime(b, head, abi.REFUSED, (number, status.get()))
    b.return_(status.get())
    return b.function
