"""Rewrites a CPU kernel so that every access is checked against its own buffer: `KILN_CHECKED`.

A pointer carries a *tag* in its top 16 bits, which numbers its buffer's record in a table on the
kernel's stack. The tag survives arithmetic, selects, calls and tables of addresses, so an access is
held to the buffer that its pointer came from, even where another lies next to it. Only `bounded`
and `local` give tags. Any other pointer has the tag 0, and that buffer is empty.
"""

from enum import IntEnum
from typing import NamedTuple

from tensorkiln import dtypes
from tensorkiln.abi import Abort, Head
from tensorkiln.kernels.polling import WORDS, should_stop_function
from tensorkiln.loops import Block, Builder, For, Function, If, Value
from tensorkiln.symbolic import Dim

TAG_SHIFT = 48
ADDRESS_MASK = (1 << TAG_SHIFT) - 1

ATOMICS = {"atomic_load", "atomic_add", "atomic_swap", "compare_swap"}
ACCESSES = {"load", "store", "gather", "scatter", "atomic_update", "atomic_replace", *ATOMICS}


class Table(IntEnum):
    """Each record is a buffer's start and its end, both tagged."""

    ABORT = 0
    CULPRIT = 1  # the address, or the number of trips
    START = 2  # these two are of the buffer that was missed
    END = 3
    LAST_TAG = 4
    RECORDS = 5


class Checked(NamedTuple):
    """It also takes the table, and the first of the `tags` that it and its callees use."""

    function: Function
    tags: int


class BoundsChecker:
    """Kernels of one model share the functions that they call, so they need the same checker."""

    def __init__(self) -> None:
        self._done: dict[Function, Checked] = {}

    def function(self, function: Function) -> Checked:
        if function not in self._done:
            self._done[function] = _Rewriter(self, function).checked
        return self._done[function]

    def kernel(self, kernel: Function) -> Function:
        """It is called just as the kernel is, and reports in the head of the workspace."""
        function, tags = self.function(kernel)
        b = Builder(kernel.name)
        parameters = [b.parameter(x.detail, x.type) for x in kernel.parameters]
        size = Table.RECORDS + 2 * (1 + tags)
        table = b.local(dtypes.int64, size)
        with b.range(size) as i:
            b.store(table, i, 0)
        b.store(table, Table.LAST_TAG, tags)
        mode = b.swap_float_mode()  # a failure returns from wherever it happens
        b.call(function, *parameters, table, 1)
        b.swap_float_mode(mode)

        head = b.pointer(b.load(parameters[0], 0), dtypes.int64)
        abort, culprit, start, end = (b.load(table, field) for field in range(Table.LAST_TAG))
        with b.when(abort.differs(0)):
            b.store(head, Head.INDEX, culprit - start)
            b.store(head, Head.SIZE, end - start)
            b.store(head, Head.CHECK, abort)
        return b.function


class _Rewriter:
    def __init__(self, checker: BoundsChecker, function: Function) -> None:
        self._checker = checker
        self.b = b = Builder(f"{function.name}_checked")
        self._values = {x: b.parameter(x.detail, x.type) for x in function.parameters}
        self._table, self._first_tag = b.parameter("bounds", WORDS), b.size_parameter("first_tag")
        self._last_tag = b.load(self._table, Table.LAST_TAG)
        buffers = (x for x in function.instructions() if x.op in ("bounded", "local"))
        self._tags = {buffer: number for number, buffer in enumerate(buffers)}
        self._bounds: dict[Value, tuple[Value, Value]] = {}
        for parameter in (x for x in function.parameters if x.type.space):
            self._look_up(parameter)
        self._block(function.body)
        callees = (x for x in function.callees if x is not should_stop_function())
        tags = len(self._tags) + max((checker.function(x).tags for x in callees), default=0)
        assert tags < 1 << 63 - TAG_SHIFT
        self.checked = Checked(b.function, tags)

    def _new(self, value: Value) -> Value:
        if value.op == "constant":
            return self.b.constant(value.detail, value.dtype, value.lanes)
        return self._values[value]

    def _block(self, block: Block) -> None:
        b = self.b
        for statement in block:
            if isinstance(statement, Value):
                self._values[statement] = self._instruction(statement)
                if statement.type.space and statement.op not in ("offset", "variable"):
                    self._look_up(statement)
            elif isinstance(statement, For):
                count = self._new(statement.count)
                self._fail_if(count < 0, Abort.NEGATIVE_TRIPS, count)
                with b.range(b.let("count", count), name=statement.index.detail) as index:
                    self._values[statement.index] = b.index(index)
                    self._block(statement.body)
            elif isinstance(statement, If):
                with b.when(self._new(statement.condition)):
                    self._block(statement.body)
                with b.otherwise():
                    self._block(statement.otherwise)
            else:
                with b.repeat():
                    self._block(statement.body)

    def _instruction(self, value: Value) -> Value:
        b, operands = self.b, list(map(self._new, value.operands))
        match value.op:
            case "bounded":
                return self._tagged(value, *operands)
            case "local":
                return self._tagged(value, b.local(value.dtype, value.detail), value.detail)
            case "function":
                return b.address_of(self._checker.function(value.detail).function)
            case "call" if value.detail is should_stop_function():  # it leads into the runtime
                return b.call(value.detail, *map(self._untagged, operands))
            case "call":
                return self._call(self._checker.function(value.detail).function, *operands)
            case "call_address":
                return self._call(*operands)
            case op if op in ACCESSES:
                at = 1 if op in ("store", "scatter") else 0
                self._check(value, value.operands[at], operands[at + 1 :])
                operands[at] = self._untagged(operands[at])
        return b.emit(value.op, operands, value.type, value.detail)

    def _call(self, function: Function | Value, *arguments: Value) -> Value:
        b = self.b
        result = b.call(function, *arguments, self._table, self._first_tag + len(self._tags))
        with b.when(b.load(self._table, Table.ABORT).differs(0)):
            b.return_()
        return result

    def _tagged(self, buffer: Value, pointer: Value, count: Value | int) -> Value:
        b, tag = self.b, self._first_tag + self._tags[buffer]
        start = b.address(pointer) & ADDRESS_MASK | b.index(tag) << TAG_SHIFT
        b.store(self._table, _record(tag), start)
        b.store(self._table, _record(tag) + 1, start + count * pointer.dtype.itemsize)
        return b.pointer(start, pointer.dtype)

    def _untagged(self, pointer: Value) -> Value:
        return self.b.pointer(self.b.address(pointer) & ADDRESS_MASK, pointer.dtype)

    def _look_up(self, pointer: Value) -> None:
        """Every pointer that is an offset from this one has the same bounds."""
        b = self.b
        tag = b.address(self._values[pointer]) >> TAG_SHIFT
        record = _record(b.let("tag", b.select((tag < 0) | (tag > self._last_tag), 0, tag)))
        self._bounds[pointer] = b.load(self._table, record), b.load(self._table, record + 1)

    def _check(self, access: Value, pointer: Value, rest: list[Value]) -> None:
        """After a pointer come a gather's or a scatter's spacing, and then any mask."""
        b, first, size = self.b, self.b.address(self._values[pointer]), pointer.dtype.itemsize
        lanes = (access.operands[0] if access.op in ("store", "scatter") else access).lanes
        while pointer.op == "offset":
            pointer = pointer.operands[0]
        start, end = self._bounds[pointer]
        if access.op not in ("load", "store", "gather", "scatter") or not rest:
            is_bad = (first < start) | (first + lanes * size > end)
            culprit = b.select(first < start, first, b.apply("max", first, end))
            self._fail_if(is_bad, Abort.OUT_OF_BOUNDS, culprit, start, end)
            return
        offsets = b.constant(tuple(range(lanes)), dtypes.int64, lanes)
        if access.op in ("gather", "scatter"):
            spacing, *rest = rest
            offsets = spacing if spacing.lanes > 1 else offsets * spacing
        addresses = offsets * size + first
        is_low, is_high = addresses < start, addresses + size > end
        for mask in rest:
            is_low, is_high = is_low & mask, is_high & mask
        with b.when(b.any(is_low | is_high)):
            self._fail(Abort.OUT_OF_BOUNDS, b.select(b.any(is_low), start - 1, end), start, end)

    def _fail_if(self, is_bad: Value, abort: Abort, *details: Value) -> None:
        with self.b.when(is_bad):
            self._fail(abort, *details)

    def _fail(self, abort: Abort, *details: Value) -> None:
        for field, word in enumerate((abort, *details)):
            self.b.store(self._table, field, word)
        self.b.return_()


def _record(tag: Dim) -> Dim:
    return int(Table.RECORDS) + 2 * tag
