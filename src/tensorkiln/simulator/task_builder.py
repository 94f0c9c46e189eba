"""The function that a kernel is rewritten into, with its scratch memory and its sites."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from tensorkiln import dtypes
from tensorkiln.abi import Grid, Site
from tensorkiln.dtypes import DType
from tensorkiln.loops import Builder, For, Function, Statement, Value, ValueType, pointer_to
from tensorkiln.simulator import kernel_analysis
from tensorkiln.simulator.instrumentation import ARRAY_ALIGNMENT, BLOCK, WORDS, GroupHeader
from tensorkiln.simulator.kernel_analysis import operands_of, pointer_of, statements
from tensorkiln.simulator.regions import RegionPlan
from tensorkiln.symbolic import Dim

ACTIONS = {"load": "reads", "store": "writes", "barrier": "barrier", "exchange": "exchange"}


def round_up(number: int, step: int) -> int:
    return number + -number % step


def array_bytes(array: Value) -> int:
    return round_up(array.detail * array.dtype.itemsize, ARRAY_ALIGNMENT)


def on_host(type: ValueType) -> ValueType:
    return pointer_to(type.dtype) if type.space else type


class TaskBuilder(Builder):
    def __init__(self, kernel: Function, wave: int) -> None:
        super().__init__(kernel.name)
        assert kernel.group
        self.shape, self.wave, self.threads = kernel.group, wave, math.prod(kernel.group)
        # There is room for whole waves, and for a vector that starts near the end of the last row.
        self.padded_threads = round_up(self.threads + -self.shape[0] % BLOCK, BLOCK)
        self.plan, self.arrays = RegionPlan(kernel), kernel_analysis.find_arrays(kernel)
        self.carried = self._find_carried()
        self.sites: list[Site] = []
        self.each_trip: Callable[[], None] = lambda: None  # writes the start of every `repeat`
        self.values: dict[Value, Value] = {}  # the kernel's uniform values, as they are here

        self.grid, self.task = self.parameter("grid", WORDS), self.size_parameter("task")
        self.head = self.parameter("scratch", WORDS)
        self.scratch_bytes = 8 * int(GroupHeader.SIZE)
        self._places: dict[object, int] = {}
        for array in (x for x in kernel.instructions() if x.op == "shared"):
            self._places[array] = self.scratch_bytes
            self.scratch_bytes += array_bytes(array) + ARRAY_ALIGNMENT
        self.scratch_bytes = round_up(self.scratch_bytes, BLOCK)
        self.shared_bytes = self.scratch_bytes - 8 * GroupHeader.SIZE

    def _find_carried(self) -> set[Value]:
        """The values and variables that a thread takes from one region to another."""
        carried: set[Value] = set()
        for region in self.plan.regions:
            inside = list(statements(region.body))
            used = {x for statement in inside for x in self.needs(statement)}
            used.difference_update(x.index if isinstance(x, For) else x for x in inside)
            carried.update(x for x in used if not self.plan.is_derived(x))
        return carried

    def needs(self, statement: Statement) -> list[Value]:
        if not isinstance(statement, Value):
            return list(operands_of(statement))
        if statement.op in ("exchange", "extent"):
            return list(statement.operands[1:]) if statement.op == "exchange" else []
        bounds = (x for array in self.arrays.get(statement, ()) for x in array)
        return [*statement.operands, *(x for x in bounds if isinstance(x, Value))]

    def place(self, owner: object, dtype: DType, size: int = 0) -> Value:
        """A part of the scratch memory, which is set aside when it is first asked for."""
        start = self.reserve(owner, size)
        return self.offset(self.pointer(self.head, dtype), start // dtype.itemsize)

    def reserve(self, owner: object, size: int) -> int:
        if owner not in self._places:
            self._places[owner] = self.scratch_bytes
            # The gap keeps a thread's many variables out of each other's cache sets.
            self.scratch_bytes += round_up(size, BLOCK) + BLOCK
        return self._places[owner]

    def slot(self, owner: object, type: ValueType, thread: Dim) -> Value:
        """Where a thread keeps something between regions."""
        dtype = dtypes.int64 if type.space else type.dtype
        start = self.reserve(owner, self.padded_threads * dtype.itemsize * type.lanes)
        index = thread * type.lanes + start // dtype.itemsize
        return self.offset(self.pointer(self.head, dtype), index)

    @contextmanager
    def each_thread(self, step: int = 1) -> Iterator[list[Dim]]:
        """Loops over the group's threads, and gives each one's id along each axis."""
        width, height, depth = self.shape
        with (
            self.range(depth, name="z") as z,
            self.range(height, name="y") as y,
            self.range(width, step=step, name="x") as x,
        ):
            yield [x, y, z]

    @contextmanager
    def repeat(self) -> Iterator[None]:
        with super().repeat():
            self.each_trip()
            yield

    def marks(self) -> Value:
        return self.place("marks", dtypes.int16, 2 * self.padded_threads)

    def site(self, instruction: Value) -> int:
        site = Site(ACTIONS.get(instruction.op, "updates"), instruction.line)
        if arrays := self.arrays.get(instruction):
            name = " or ".join(array.name for array in arrays)
            itemsize = pointer_of(instruction).dtype.itemsize
            site = site._replace(
                array=name, size=kernel_analysis.size_of(instruction), itemsize=itemsize
            )
        self.sites.append(site)
        return len(self.sites) - 1

    def stop_after_fault(self) -> None:
        with self.when(self.load(self.grid, Grid.SITE).differs(0)):
            self.return_()

    def emit(
        self, op: str, operands: Sequence[Value], type: ValueType, detail: object = None
    ) -> Value:
        return super().emit(op, operands, on_host(type), detail)

    def copy(self, value: Value, operands: Sequence[Value]) -> Value:
        """One of the kernel's instructions, with other operands."""
        if value.op == "constant":
            return self.constant(value.detail, value.dtype, value.lanes)
        if value.op == "shared":
            return self.place(value, value.dtype)
        is_addition = (value.op, value.detail) == ("atomic_update", "add")
        if is_addition and value.operands[0].type.space == "shared":  # one core needs no lock
            place, amount = operands
            old = self.load(place)
            self.store(place, 0, old + amount)
            return old
        return self.emit(value.op, operands, value.type, value.detail)

    def uniform(self, value: Value) -> Value:
        for needed in unknown_sources(value, self.values):
            self.values[needed] = self.copy(needed, [self.values[x] for x in needed.operands])
        return self.values[value]

    def leave(self) -> None:
        self._effect("break", ())


def unknown_sources(value: Value, known: Mapping[Value, object]) -> list[Value]:
    """A value and all that it is made of, operands first. Chains are too long for recursion."""
    order: dict[Value, None] = {}
    pending = [value]
    while pending:
        missing = [x for x in pending[-1].operands if x not in known and x not in order]
        if pending[-1] in known or not missing:
            order[pending.pop()] = None
        else:
            pending += missing
    return [x for x in order if x not in known]
