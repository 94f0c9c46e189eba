"""Writes a region as a loop that runs it for one thread after another."""

from contextlib import ExitStack

from tensorkiln import dtypes
from tensorkiln.abi import Fault
from tensorkiln.loops import Block, For, If, Repeat, Value, ValueType, Variable
from tensorkiln.simulator import instrumentation
from tensorkiln.simulator.instrumentation import GroupHeader, Use
from tensorkiln.simulator.kernel_analysis import ACCESSES, contains, escapes, pointer_of, size_of
from tensorkiln.simulator.regions import RUNNING, Region
from tensorkiln.simulator.task_builder import TaskBuilder, array_bytes, unknown_sources
from tensorkiln.symbolic import Dim


class ScalarRegion:
    """An access out of bounds ends the task."""

    def __init__(self, b: TaskBuilder, region: Region) -> None:
        self.b, self.region = b, region
        self.values: dict[Value, Value] = {}
        self.ids: list[Dim] = []
        self.thread: Dim = 0
        self._returned: list[Variable | None] = []  # for each `repeat` that is open

    def write(self) -> None:
        b = self.b
        with b.each_thread() as self.ids, ExitStack() as stack:
            width, height, _ = b.shape
            self.thread = self.ids[0] + width * (self.ids[1] + height * self.ids[2])
            self.start_thread()
            if b.plan.parks:
                stack.enter_context(b.when(b.load(b.marks(), self.thread).equals(RUNNING)))
            if has_exits := escapes(self.region.body):
                stack.enter_context(b.repeat())
            self.block(self.region.body)
            if has_exits:
                b.leave()

    def start_thread(self) -> None:
        """Only a checked thread has anything to do."""

    def block(self, block: Block) -> None:
        for statement in block:
            match statement:
                case For():
                    self.counted_loop(statement)
                case If():
                    self.branch(statement)
                case Repeat():
                    self.endless_loop(statement)
                case Value() if statement not in self.b.plan.derived:
                    self.instruction(statement)

    def loop_body(self, body: Block) -> None:
        self.block(body)

    def counted_loop(self, loop: For) -> None:
        with self.b.range(self.b.let("count", self.value(loop.count))) as index:
            self.values[loop.index] = self.b.index(index)
            self.loop_body(loop.body)

    def branch(self, branch: If) -> None:
        with self.b.when(self.value(branch.condition)):
            self.block(branch.body)
        with self.b.otherwise():
            self.block(branch.otherwise)

    def endless_loop(self, loop: Repeat) -> None:
        """A `break` leaves only one loop, so a thread that returns leaves them one by one."""
        b = self.b
        returns = contains(loop.body, "return")
        self._returned.append(b.variable(b.constant(False, dtypes.bool_)) if returns else None)
        with b.repeat():
            self.loop_body(loop.body)
        if returned := self._returned.pop():
            b.break_if(returned.get())

    def park(self, mark: int) -> None:
        if self.b.plan.parks:
            self.b.store(self.b.marks(), self.thread, mark)
        for returned in filter(None, self._returned):
            returned.set(True)
        self.b.leave()

    def value(self, value: Value) -> Value:
        if value in self.values:
            return self.values[value]
        if value in self.b.carried:
            return self.fetch(value, self.thread)
        for needed in unknown_sources(value, self.values):
            self.values[needed] = self.derive(needed)
        return self.values[value]

    def derive(self, value: Value) -> Value:
        b = self.b
        if b.plan.is_uniform(value):
            return b.uniform(value)
        if value.op == "local_id":
            return b.index(self.ids[value.detail])
        if value.op == "local":
            size = array_bytes(value)
            arrays = b.place(value, value.dtype, b.padded_threads * size)
            return b.offset(arrays, self.thread * (size // value.dtype.itemsize))
        return b.copy(value, [self.values[x] for x in value.operands])

    def fetch(self, value: Value, thread: Dim, owner: object = None) -> Value:
        slot = self.b.slot(owner or value, value.type, thread)
        kept = self.b.emit("load", [slot], ValueType(slot.dtype, value.lanes))
        return self.b.pointer(kept, value.dtype) if value.type.space else kept

    def keep(self, owner: object, new: Value) -> None:
        slot = self.b.slot(owner, new.type, self.thread)
        self.b.emit("store", [self.b.address(new) if new.type.space else new, slot], new.type)

    def instruction(self, value: Value) -> None:
        b, operands = self.b, value.operands
        match value.op:
            case "extent" | "prefetch" | "pause":
                return None
            case "break" if self._returned:
                return b.leave()
            case "break" | "return" | "park":
                return self.park(self.region.mark_for(value))
            case "variable" if value in b.carried:
                return None
            case "set" if operands[0] in b.carried:
                return self.keep(operands[0], self.value(operands[1]))
            case "post":
                return self.keep((value.detail, "post"), self.value(operands[0]))
            case "exchange":
                lane = self.value(operands[1]) & b.wave - 1
                source = b.let("source", b.index(self.thread) & -b.wave | lane)
                result = self.fetch(value, source, (value, "post"))
            case "get" if operands[0] in b.carried:
                result = self.fetch(operands[0], self.thread)
            case _:
                given = list(map(self.value, operands))
                if value.op in ACCESSES and value in b.arrays:
                    position = int(value.op == "store")
                    given[position] = self.guard(value, given[position])
                result = b.copy(value, given)
        self.values[value] = result
        if value in b.carried:
            self.keep(value, result)
        return None

    def bounds(self, access: Value, address: Value) -> tuple[Value, Value]:
        """The address and the bytes of the array. Of several, it is the one that has `address`."""
        b, found = self.b, []
        for array in b.arrays[access]:
            count = self.value(array.size) if isinstance(array.size, Value) else array.size
            size = b.index(array.start.dtype.itemsize) * count
            found.append((b.address(self.value(array.start)), size))
        start, limit = found[0]
        for other, size in found[1:]:
            stays = instrumentation.outside(b, address - other, 1, size)
            start, limit = b.select(stays, start, other), b.select(stays, limit, size)
        return start, limit

    def guard(self, access: Value, pointer: Value) -> Value:
        """Checks an access, and gives the pointer for it to use."""
        b, address = self.b, self.b.address(pointer)
        start, limit = self.bounds(access, address)
        with b.when(instrumentation.outside(b, address - start, size_of(access), limit)):
            b.store(b.head, GroupHeader.THREAD, self.thread)
            details = Fault.BOUNDS, address - start, limit, 0
            b.call(instrumentation.report(), b.head, b.site(access), *details)
            b.return_()
        return pointer


class CheckedRegion(ScalarRegion):
    """A bad access goes to a decoy, so it needs no branch. The task ends at the next loop."""

    def __init__(self, b: TaskBuilder, region: Region, grain: int) -> None:
        super().__init__(b, region)
        self.grain = grain

    def start_thread(self) -> None:
        self.b.store(self.b.head, GroupHeader.THREAD, self.thread)

    def loop_body(self, body: Block) -> None:
        self.b.stop_after_fault()
        self.block(body)

    def guard(self, access: Value, pointer: Value) -> Value:
        b, address = self.b, self.b.address(pointer)
        check = instrumentation.access(size_of(access))
        if any(array.start.op == "shared" for array in b.arrays[access]):
            uses = {"load": Use.READ, "store": Use.WRITE}
            check = instrumentation.access(
                size_of(access), uses.get(access.op, Use.ATOMIC), self.grain
            )
        safe = b.call(check, b.head, b.site(access), address, *self.bounds(access, address))
        return b.pointer(safe, pointer_of(access).dtype)
