"""Writes a region as a loop that runs it for a vector of threads at a time, as a GPU would.

Where the threads disagree, both ways are taken under masks, and a way that none takes is skipped.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from tensorkiln import dtypes
from tensorkiln.loops import Block, For, If, Repeat, Statement, Value, ValueType, Variable
from tensorkiln.simulator.arrays import ACCESSES
from tensorkiln.simulator.blocks import contains, escapes, statements
from tensorkiln.simulator.lanes import Lanes, Lanewise, Ramp
from tensorkiln.simulator.regions import ENDLESS, RUNNING, Region
from tensorkiln.simulator.uniformity import Variation
from tensorkiln.simulator.workbench import Workbench


class _Inside(NamedTuple):
    """The region, or a `repeat` in it."""

    lanes: Variable  # those that haven't left
    parts: bool  # or else they all `break` together


class SideBySide(Lanes):
    def __init__(self, b: Workbench, region: Region, variation: Variation, count: int) -> None:
        super().__init__(b, count)
        self.region, self.variation = region, variation
        self._variables: dict[Value, Variable] = {}
        self._inside: list[_Inside] = []

    def write(self) -> None:
        b, inside = self.b, list(statements(self.region.body))
        with b.each_thread(self.count) as self.ids, ExitStack() as stack:
            if b.shape[0] % self.count:
                self.mask = b.lanes_below(self.ids[0], self.count, b.shape[0])
            if b.plan.parks:
                marks = b.load(b.marks(), b.lanes(self.thread, self.count))
                stack.enter_context(self._only(marks.equals(RUNNING)))
            self._inside.append(_Inside(b.variable(self.running()), parts=True))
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
        return ValueType(dtype, self.count if value in self.variation.varying else 1)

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
        return contains(block, "return", "park") or (self._inside[-1].parts and escapes(block))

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
        inside = _Inside(self.b.variable(self.running()), self.variation.parts(loop))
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
                    self._keep(slot, result, value in self.variation.varying)

    def _result(self, value: Value) -> Lanewise:
        b = self.b
        if value.op == "get":
            return self._variables[value.operands[0]].get()
        if value.op == "exchange":
            waves = self.vector(Ramp(b.index(self.thread), 1)) & -b.wave
            sources = waves | self.vector(self.value(value.operands[1])) & b.wave - 1
            posts = b.slot((value, "post"), value.type, 0)
            return b.emit("gather", [posts, sources], self._type(value))
        return self.access(value) if value.op in ACCESSES else self.compute(value)
