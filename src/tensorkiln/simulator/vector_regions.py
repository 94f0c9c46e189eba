"""Writes a region as a loop that runs it for a vector of threads at a time, as a GPU would.

Where the threads disagree, both ways are taken under masks, and a way that none takes is skipped.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple, TypeAlias

from tensorkiln import dtypes
from tensorkiln.loops import Block, For, If, Repeat, Statement, Value, ValueType, Variable
from tensorkiln.simulator import instrumentation, kernel_analysis
from tensorkiln.simulator.instrumentation import outside
from tensorkiln.simulator.kernel_analysis import Divergence, escapes, pointer_of, statements
from tensorkiln.simulator.regions import ENDLESS, RUNNING, Region
from tensorkiln.simulator.task_builder import TaskBuilder, array_bytes, unknown_sources
from tensorkiln.symbolic import Dim


class Ramp(NamedTuple):
    """The int64s `first`, `first + step` and so on, which need no vector to be used as an index."""

    first: Value
    step: int


# A scalar is the same in every lane. A pointer is held as its index in its array.
Lanewise: TypeAlias = Value | Ramp


def _ramp(op: str, operands: list[Lanewise]) -> Ramp | None:
    if len(operands) != 2 or any(isinstance(x, Value) and x.lanes > 1 for x in operands):
        return None
    a, b = (x if isinstance(x, Ramp) else Ramp(x, 0) for x in operands)
    if op in ("add", "sub"):
        step = a.step + b.step if op == "add" else a.step - b.step
        return Ramp(a.first.builder.apply(op, a.first, b.first), step)
    for ramp, factor in (a, b), (b, a):
        if op == "mul" and factor.first.op == "constant" and not factor.step:
            return Ramp(ramp.first * factor.first, ramp.step * factor.first.detail)
    return None


class _ExitScope(NamedTuple):
    """The region, or a `repeat` in it."""

    lanes: Variable  # the lanes that haven't left it
    parts: bool  # whether lanes may `break` at different times


class VectorRegion:
    def __init__(self, b: TaskBuilder, region: Region, divergence: Divergence, count: int) -> None:
        self.b, self.region, self.divergence, self.count = b, region, divergence, count
        self._variables: dict[Value, Variable] = {}
        self._inside: list[_ExitScope] = []
        self.values: dict[Value, Lanewise] = {}
        self.ids: list[Dim] = []  # of the thread in the first lane
        self.mask: Value | None = None  # the lanes that are running. One at least always is

    def vector(self, x: Lanewise) -> Value:
        if isinstance(x, Value):
            return self.b.splat(x, self.count)
        steps = (lane * x.step for lane in range(self.count))
        wrapped = tuple((n + 2**63) % 2**64 - 2**63 for n in steps)
        return self.b.constant(wrapped, dtypes.int64, self.count) + x.first

    def running(self, condition: Lanewise | None = None) -> Value:
        if condition is None:
            condition = self.b.constant(True, dtypes.bool_)
        return self.vector(condition) if self.mask is None else self.mask & self.vector(condition)

    def blend(self, new: Lanewise, old: Value) -> Value:
        new = self.vector(new)
        return new if self.mask is None else self.b.select(self.mask, new, old)

    def value(self, value: Value) -> Lanewise:
        for needed in unknown_sources(value, self.values):
            self.values[needed] = self.compute(needed)
        return self.values[value]

    def scalar(self, value: Value) -> Value | None:
        """The value as a scalar, or None if it varies among the lanes."""
        x = self.value(value)
        return x if isinstance(x, Value) and x.lanes == 1 else None

    def compute(self, value: Value) -> Lanewise:
        """A pure value, or an array."""
        b = self.b
        if value.type.space and value.op != "offset":
            return b.index(0)
        if b.plan.is_uniform(value) and not value.type.space:
            return b.uniform(value)
        if value.op == "local_id":
            first = b.index(self.ids[value.detail])
            return first if value.detail else Ramp(first, 1)
        op, operands = value.op, list(map(self.value, value.operands))
        op, dtype = ("add", dtypes.int64) if op == "offset" else (op, value.dtype)
        scalars = [x for x in operands if isinstance(x, Value) and x.lanes == 1]
        if len(scalars) == len(operands):
            return b.emit(op, scalars, ValueType(dtype), value.detail)
        if (ramp := _ramp(op, operands)) is not None:
            return ramp
        vectors = list(map(self.vector, operands))
        if op in ("div", "rem") and not dtypes.is_float(dtype) and vectors[1].op != "constant":
            vectors[1] = b.select(vectors[1].equals(0), 1, vectors[1])  # idle lanes hold anything
        return b.emit(op, vectors, ValueType(dtype, self.count), value.detail)

    @property
    def thread(self) -> Dim:
        (x, y, z), (width, height, _) = self.ids, self.b.shape
        return x + width * (y + height * z)

    def access(self, access: Value) -> Value:
        """Gives what was read. Each form of index has its own quickest way."""
        b, pointer = self.b, pointer_of(access)
        root, index = kernel_analysis.root_of(pointer), self.value(pointer)
        start = self._local_arrays(root) if root.op == "local" else b.uniform(root)
        data = [self.value(x) for x in access.operands if x is not pointer]
        is_alike = self.scalar(pointer) is not None
        if root.op == "local":
            self._check(access, index)
            if isinstance(index, Value) and is_alike:
                return self._together(access, start, Ramp(index * self.count, 1), data)
            places = self.vector(index) * self.count + self.vector(Ramp(b.index(0), 1))
            return self._together(access, start, places, data)
        if (
            is_alike
            or access.op in kernel_analysis.ATOMICS
            or (isinstance(index, Ramp) and index.step != 1)
        ):
            self._check(access, index)
            return self._together(access, start, index, data)

        first = index.first if isinstance(index, Ramp) else b.extract(index, 0)
        is_whole = b.constant(True, dtypes.bool_)
        if (size := self._size(access)) is not None:
            is_whole = ~outside(b, first, self.count, size)
        if not isinstance(index, Ramp):
            is_whole &= ~b.any(self.running(index.differs(self.vector(Ramp(first, 1)))))
        # An idle lane may read, but only where it is known to stay in the array or its slack.
        if self.mask is not None and (data or (size is None and root.op == "parameter")):
            is_whole &= ~b.any(~self.mask)
        result = b.variable(b.constant(0, pointer.dtype, self.count))
        with b.when(is_whole):
            run = b.offset(start, b.let("first", first))
            type = ValueType(pointer.dtype, self.count)
            whole = b.emit(access.op, [*map(self.vector, data), run], type)
            result.set(0 if data else whole)
        with b.otherwise():
            self._check(access, index)
            parts = self._together(access, start, index, data)
            result.set(0 if data else parts)
        return result.get()

    def _local_arrays(self, array: Value) -> Value:
        """The local arrays of a vector's threads, interleaved so that one index finds a vector."""
        (x, y, z), (width, height, depth) = self.ids, self.b.shape
        size, vectors = array_bytes(array) * self.count, math.ceil(width / self.count)
        if len(self.b.plan.regions) == 1:
            return self.b.place(array, array.dtype, size)
        arrays = self.b.place(array, array.dtype, size * vectors * height * depth)
        number = x // self.count + vectors * (y + height * z)
        return self.b.offset(arrays, number * (size // array.dtype.itemsize))

    def _size(self, access: Value) -> Value | None:
        if access not in self.b.arrays:
            return None
        count = self.b.arrays[access][0].size
        return self.b.index(count) if isinstance(count, int) else self.scalar(count)

    def _check(self, access: Value, index: Lanewise) -> None:
        if (size := self._size(access)) is None:
            return
        b = self.b
        indices = index if isinstance(index, Value) else self.vector(index)
        strays = outside(b, indices, 1, size)
        with b.when(strays if strays.lanes == 1 else b.any(self.running(strays))):
            b.store(b.head, instrumentation.GroupHeader.THREAD, self.thread)
            itemsize = pointer_of(access).dtype.itemsize
            details = self.running(strays), self.vector(indices) * itemsize, size * itemsize
            b.call(instrumentation.report_lane(self.count), b.head, b.site(access), *details)
            b.return_()

    def _together(
        self, access: Value, start: Value, index: Lanewise, data: list[Lanewise]
    ) -> Value:
        b, type = self.b, ValueType(start.dtype, self.count)
        vectors, mask = list(map(self.vector, data)), [] if self.mask is None else [self.mask]
        if access.op in kernel_analysis.ATOMICS:
            return self._in_turn(access, start, self.vector(index), *vectors)
        scalars = [x for x in (*data, index) if isinstance(x, Value) and x.lanes == 1]
        if len(scalars) == len(data) + 1:
            place = b.offset(start, b.let("index", scalars.pop()))
            return b.emit(access.op, [*scalars, place], ValueType(start.dtype))
        if isinstance(index, Ramp) and index.step == 1:
            place = b.offset(start, b.let("index", index.first))
            return b.emit(access.op, [*vectors, place, *mask], type)
        op = "scatter" if data else "gather"
        return b.emit(op, [*vectors, start, self.vector(index), *mask], type)

    def _in_turn(self, atomic: Value, start: Value, *vectors: Value) -> Value:
        b, everyone = self.b, self.b.lanes(0, self.count)
        results, staged = b.local(atomic.dtype, self.count), []
        for vector in self.running(), *vectors:
            staged.append(b.local(vector.dtype, self.count))
            b.store(staged[-1], everyone, vector)
        with b.range(self.count, name="lane") as lane, b.when(b.load(staged[0], lane)):
            index, *operands = (b.load(array, lane) for array in staged[1:])
            place = b.offset(start, b.let("index", index))
            b.store(results, lane, b.copy(atomic, [place, *operands]))
        return b.load(results, everyone)

    def write(self) -> None:
        b, inside = self.b, list(statements(self.region.body))
        with b.each_thread(self.count) as self.ids, ExitStack() as stack:
            if b.shape[0] % self.count:
                self.mask = b.lanes_below(self.ids[0], self.count, b.shape[0])
            if b.plan.parks:
                marks = b.load(b.marks(), b.lanes(self.thread, self.count))
                stack.enter_context(self._only(marks.equals(RUNNING)))
            self._inside.append(_ExitScope(b.variable(self.running()), parts=True))
            made = set(inside)
            for value in dict.fromkeys(x for each in inside for x in b.needs(each)):
                if value in b.carried and value.op == "variable":
                    self._variables[value] = b.variable(self._fetch(value))
                elif value in b.carried and value not in made:
                    self.values[value] = self._fetch(value)
            carried = dict(self._variables)
            self._block(self.region.body)
            changed = {x.operands[0] for x in inside if isinstance(x, Value) and x.op == "set"}
            for value in filter(changed.__contains__, carried):
                new = carried[value].get()
                b.emit("store", [new, b.slot(value, ValueType(new.dtype), self.thread)], new.type)

    def _type(self, value: Value) -> ValueType:
        dtype = dtypes.int64 if value.type.space else value.dtype
        return ValueType(dtype, self.count if value in self.divergence.varying else 1)

    def _fetch(self, value: Value) -> Value:
        type = self._type(value)
        return self.b.emit("load", [self.b.slot(value, ValueType(type.dtype), self.thread)], type)

    def _keep(self, slot: Value, new: Lanewise, varies: bool = True) -> None:
        if varies:
            new = self.blend(new, self.b.emit("load", [slot], ValueType(slot.dtype, self.count)))
        assert isinstance(new, Value)
        self.b.emit("store", [new, slot], new.type)

    @contextmanager
    def _only(self, condition: Lanewise) -> Iterator[None]:
        outer, self.mask = self.mask, self.running(condition)
        with self.b.when(self.b.any(self.mask)):
            yield
        self.mask = outer

    def _loses_lanes(self, block: Block) -> bool:
        return kernel_analysis.contains(block, "return", "park") or (
            self._inside[-1].parts and escapes(block)
        )

    def _block(self, block: Block) -> None:
        with ExitStack() as stack:
            for statement in block:
                self._statement(statement)
                if statement is not block[-1] and self._loses_lanes([statement]):
                    stack.enter_context(self._only(self._inside[-1].lanes.get()))

    def _statement(self, statement: Statement) -> None:
        match statement:
            case For():
                self._counted_loop(statement)
            case If():
                self._branch(statement)
            case Repeat():
                self._endless_loop(statement)
            case Value() if statement not in self.b.plan.derived:
                self._instruction(statement)

    def _branch(self, branch: If) -> None:
        if (condition := self.scalar(branch.condition)) is not None:
            with self.b.when(condition):
                self._block(branch.body)
            with self.b.otherwise():
                self._block(branch.otherwise)
            return
        chosen = self.vector(self.value(branch.condition))
        for lanes, block in (chosen, branch.body), (~chosen, branch.otherwise):
            if block:
                with self._only(lanes):
                    self._block(block)

    def _counted_loop(self, loop: For) -> None:
        b, count = self.b, self.scalar(loop.count)
        if count is not None and not escapes(loop.body):
            with b.range(b.let("count", count)) as index:
                self.values[loop.index] = b.index(index)
                self._block(loop.body)
            return
        counts = self.vector(self.value(loop.count))
        with b.repeat(), b.range(ENDLESS) as index:
            self.values[loop.index] = b.index(index)
            self._trip(loop.body, self._inside[-1].lanes.get() & (counts > index))

    def _endless_loop(self, loop: Repeat) -> None:
        inside = _ExitScope(self.b.variable(self.running()), self.divergence.parts(loop))
        self._inside.append(inside)
        with self.b.repeat():
            if self._loses_lanes(loop.body):
                self._trip(loop.body, inside.lanes.get())
            else:
                self._block(loop.body)
        self._inside.pop()

    def _trip(self, body: Block, lanes: Value) -> None:
        with self._only(lanes):
            self._block(body)
        with self.b.otherwise():
            self.b.leave()

    def _leave(self, exit: Value) -> None:
        b, left = self.b, self._inside
        if exit.op == "break" and len(left) > 1:
            left = left[-1:]
            if not left[0].parts:
                b.leave()
        elif b.plan.parks:
            mark = b.constant(self.region.mark_for(exit), dtypes.int16)
            self._keep(b.offset(b.marks(), self.thread), mark)
        for inside in left:
            inside.lanes.set(inside.lanes.get() & ~self.running())

    def _instruction(self, value: Value) -> None:
        b, operands = self.b, value.operands
        match value.op:
            case "break" | "return" | "park":
                self._leave(value)
            case "variable" if value not in self._variables:
                dtype, lanes, _ = self._type(value)
                self._variables[value] = b.variable(b.constant(0, dtype, lanes))
            case "set":
                variable, alike = self._variables[operands[0]], self.scalar(operands[1])
                if alike is not None and variable.slot.lanes == 1:
                    variable.set(alike)
                else:
                    variable.set(self.blend(self.value(operands[1]), variable.get()))
            case "post":
                slot = b.slot((value.detail, "post"), operands[0].type, self.thread)
                self._keep(slot, self.value(operands[0]))
            case "variable" | "extent" | "prefetch" | "pause":
                pass
            case _:
                result = self.values[value] = self._result(value)
                if value in b.carried:
                    slot = b.slot(value, ValueType(self._type(value).dtype), self.thread)
                    self._keep(slot, result, value in self.divergence.varying)

    def _result(self, value: Value) -> Lanewise:
        b = self.b
        if value.op == "get":
            return self._variables[value.operands[0]].get()
        if value.op == "exchange":
            waves = self.vector(Ramp(b.index(self.thread), 1)) & -b.wave
            sources = waves | self.vector(self.value(value.operands[1])) & b.wave - 1
            posts = b.slot((value, "post"), value.type, 0)
            return b.emit("gather", [posts, sources], self._type(value))
        return self.access(value) if value.op in kernel_analysis.ACCESSES else self.compute(value)
