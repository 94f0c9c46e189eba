"""Writes the task that runs some of a kernel's groups, one after another."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from tensorkiln import dtypes
from tensorkiln.abi import POISON, Grid, KernelInfo
from tensorkiln.loops import Block, For, Function, If, Repeat, Value
from tensorkiln.simulator import instrumentation
from tensorkiln.simulator.instrumentation import BLOCK, GroupHeader
from tensorkiln.simulator.kernel_analysis import Divergence, size_of, without_proven
from tensorkiln.simulator.regions import RETURNED, RUNNING, Region
from tensorkiln.simulator.scalar_regions import CheckedRegion, ScalarRegion
from tensorkiln.simulator.task_builder import TaskBuilder, array_bytes, round_up
from tensorkiln.simulator.vector_regions import VectorRegion
from tensorkiln.symbolic import Dim, minimum
from tensorkiln.targets import Target

NATIVE_WAVE = 32
SLACK = 2 * BLOCK  # the idle lanes of a vector may read this far past the last array


class Task(NamedTuple):
    function: Function
    info: KernelInfo


def checked(kernel: Function, wave: int) -> Task:
    """A task that finds accesses that are out of bounds or misaligned, races, and divergence."""
    return _CheckedGroups(kernel, wave).write()


def native(
    kernel: Function,
    target: Target,
    wave: int = NATIVE_WAVE,
    prepare: Callable[[TaskBuilder], None] = lambda _: None,
) -> Task:
    """A fast task, which only checks bounds and divergence. `prepare` writes its start."""
    groups = _NativeGroups(kernel, wave, target.lanes(dtypes.float32))
    prepare(groups.b)
    return groups.write()


class _Groups(ABC):
    excuses_returns = False  # whether a barrier does without the threads that have returned

    def __init__(self, kernel: Function, wave: int) -> None:
        self.kernel, self.b = kernel, TaskBuilder(kernel, wave)

    def write(self) -> Task:
        b = self.b
        self.load_arguments()
        counts = [b.let("groups", b.load(b.grid, Grid.SIZES + axis), low=1) for axis in range(3)]
        share = b.let("share", b.load(b.grid, Grid.GROUPS_IN_TASK))
        b.store(b.head, GroupHeader.GRID, b.address(b.grid))
        first = b.let("first", b.task * share)
        row = first // counts[0]
        ids = [
            b.variable(b.index(x)) for x in (first % counts[0], row % counts[1], row // counts[1])
        ]
        with b.range(minimum(first + share, math.prod(counts)), start=first, name="group") as group:
            b.stop_after_fault()
            b.store(b.head, GroupHeader.GROUP, group)
            numbers = {
                "group_id": [x.get() for x in ids],
                "group_count": list(map(b.index, counts)),
            }
            for value in self.kernel.instructions():
                if value.op in numbers:
                    b.values[value] = numbers[value.op][value.detail]
            carry = b.index(1)  # counting on is quicker than dividing again
            for variable, number, count in zip(ids, *numbers.values(), strict=True):
                wraps = (number + carry).equals(count)
                variable.set(b.select(wraps, 0, number + carry))
                carry = b.convert(wraps, dtypes.int64)
            self.start_group()
            self.steps(b.plan.steps)
        return Task(b.function, KernelInfo(b.shape, b.scratch_bytes + SLACK, b.sites))

    def load_arguments(self) -> None:
        b = self.b
        addresses = b.pointer(b.load(b.grid, Grid.ARGUMENTS), dtypes.int64)
        for number, parameter in enumerate(self.kernel.parameters):
            is_pointer, dtype = parameter.type.space, parameter.dtype
            given = b.load(
                b.pointer(b.load(addresses, number), dtypes.int64 if is_pointer else dtype)
            )
            b.values[parameter] = b.pointer(given, dtype) if is_pointer else given

    def fill(self, start: Value, size: Dim, byte: int) -> None:
        if size != 0:
            self.b.call(instrumentation.fill(), self.b.address(start), size, byte)

    def start_group(self) -> None:
        if self.b.plan.parks:
            self.fill(self.b.marks(), 2 * self.b.padded_threads, RUNNING)

    def steps(self, steps: Block) -> None:
        b = self.b
        for step in steps:
            match step:
                case For():
                    with b.range(b.let("count", b.uniform(step.count))) as index:
                        b.values[step.index] = b.index(index)
                        self.loop_body(step.body)
                case Repeat():
                    with b.repeat():
                        self.loop_body(step.body)
                case If():
                    with b.when(b.uniform(step.condition)):
                        self.steps(step.body)
                    with b.otherwise():
                        self.steps(step.otherwise)
                case Value(op="region"):
                    self.region(step.detail)
                case Value(op="anyone"):
                    b.values[step] = self.anyone()
                case Value(op="move") if b.plan.parks:
                    b.call(instrumentation.move(), b.marks(), b.threads, *step.detail)
                case Value(op="break"):
                    b.leave()
                case Value(op="variable" | "get" | "set"):
                    b.values[step] = b.copy(step, list(map(b.uniform, step.operands)))
                case Value(op="barrier" | "exchange"):
                    self.meet(step)

    def loop_body(self, steps: Block) -> None:
        self.steps(steps)

    @abstractmethod
    def region(self, region: Region) -> None: ...

    def anyone(self) -> Value:
        b = self.b
        if not b.plan.parks:
            return b.constant(True, dtypes.bool_)
        return b.call(instrumentation.move(), b.marks(), b.threads, RUNNING, RUNNING).differs(0)

    def meet(self, meeting: Value) -> None:
        b = self.b
        if b.plan.parks:
            is_barrier = meeting.op == "barrier"
            check = instrumentation.meet(
                RETURNED if is_barrier and self.excuses_returns else RUNNING
            )
            width = b.padded_threads if is_barrier else b.wave
            failed = b.call(check, b.head, b.site(meeting), b.marks(), b.threads, width)
            with b.when(failed.differs(0)):
                b.return_()


class _NativeGroups(_Groups):
    excuses_returns = True

    def __init__(self, kernel: Function, wave: int, lanes: int) -> None:
        super().__init__(kernel, wave)
        self.b.arrays = without_proven(kernel, self.b.arrays)
        self.divergence = Divergence(kernel)
        fitting = min(lanes, 1 << (self.b.shape[0] - 1).bit_length())
        self.lanes = fitting if self.divergence.suits_vectors(self.b.arrays) else 1

    def region(self, region: Region) -> None:
        if self.lanes > 1:
            VectorRegion(self.b, region, self.divergence, self.lanes).write()
        else:
            ScalarRegion(self.b, region).write()


class _CheckedGroups(_Groups):
    def __init__(self, kernel: Function, wave: int) -> None:
        super().__init__(kernel, wave)
        b = self.b
        shared = [
            x for x, arrays in b.arrays.items() if any(a.start.op == "shared" for a in arrays)
        ]
        # Races are tracked in grains that divide every access.
        self.grain = math.gcd(16, *map(size_of, shared))
        self.shadow_bytes = round_up(2 * 4 * b.shared_bytes // self.grain, BLOCK)
        self.shadows = b.place("shadows", dtypes.uint8, self.shadow_bytes)

    def start_group(self) -> None:
        super().start_group()
        b = self.b
        b.store(b.head, GroupHeader.SHARED_BYTES, b.shared_bytes)
        for number, start in enumerate((0, self.shadow_bytes // 2)):
            b.store(b.head, GroupHeader.SHADOWS + number, b.address(b.offset(self.shadows, start)))
        b.store(b.head, b.lanes(GroupHeader.DECOY, BLOCK // 8), 0)
        self.fill(b.offset(b.head, GroupHeader.SIZE), b.shared_bytes, POISON)
        self.fill(self.shadows, self.shadow_bytes, 0)
        for array in (x for x in self.kernel.instructions() if x.op == "local"):
            size = b.padded_threads * array_bytes(array)
            self.fill(b.place(array, array.dtype, size), size, POISON)

    def loop_body(self, steps: Block) -> None:
        self.b.stop_after_fault()
        self.steps(steps)

    def region(self, region: Region) -> None:
        CheckedRegion(self.b, region, self.grain).write()

    def meet(self, meeting: Value) -> None:
        super().meet(meeting)
        if meeting.op == "barrier":
            with self.b.when(self.anyone()):
                self.fill(self.shadows, self.shadow_bytes, 0)
