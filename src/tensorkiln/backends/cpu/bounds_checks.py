"""Rewrites a CPU kernel so that every access is checked against its own buffer: `KILN_CHECKED`.

A pointer carries a *tag* in its top 16 bits, which numbers its buffer's record in a table on the
kernel's stack. The tag survives arithmetic, selects, calls and tables of addresses, so an access is
held to the buffer that its pointer came from, even where another lies next to it. Only `bounded`
and `local` give tags. Any other pointer has the tag 0, and that buffer is empty.

A function that fails returns a negative number: a loop's count, or an address and the sign bit.
"""

import math
from typing import NamedTuple

from tensorkiln import dtypes
from tensorkiln.abi import Abort, WorkspaceHeader
from tensorkiln.backends.kernels.polling import should_stop_function
from tensorkiln.loops import WORDS, Block, Builder, For, Function, If, Value

TAG_SHIFT = 48
ADDRESS_MASK = (1 << TAG_SHIFT) - 1
FAILED = -1 << 63

ATOMICS = {"atomic_load", "atomic_add", "atomic_swap", "compare_swap"}
ACCESSES = {"load", "store", "gather", "scatter", "atomic_update", "atomic_replace", *ATOMICS}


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
        table = b.local(dtypes.int64, size := 1 + 2 * (1 + tags))
        with b.range(size) as i:
            b.store(table, i, 0)
        b.store(table, 0, tags)
        mode = b.swap_float_mode()  # a failure returns from wherever it happens
        status = b.call(function, *parameters, table, 1)
        b.swap_float_mode(mode)

        with b.when(status < 0):
            head, address = b.pointer(b.load(parameters[0], 0), dtypes.int64), status ^ FAILED
            start, size_in_bytes = _bounds(table, address)
            offset, is_count = address - start, (status >> TAG_SHIFT).equals(-1)
            offset = b.select(offset < 0, offset, b.apply("max", offset, size_in_bytes))
            b.store(head, WorkspaceHeader.INDEX, b.select(is_count, status, offset))
            b.store(head, WorkspaceHeader.SIZE, size_in_bytes)
            b.store(
                head,
                WorkspaceHeader.CHECK,
                b.select(is_count, Abort.NEGATIVE_TRIPS, Abort.OUT_OF_BOUNDS),
            )
        return b.function


def _bounds(table: Value, address: Value) -> tuple[Value, Value]:
    """The table has its last tag, and then each buffer's tagged start and its size in bytes."""
    b, tag = table.builder, address >> TAG_SHIFT
    record = 1 + 2 * b.let("tag", b.select((tag < 0) | (tag > b.load(table, 0)), 0, tag))
    return b.load(table, record), b.load(table, record + 1)


class _Rewriter:
    def __init__(self, checker: BoundsChecker, function: Function) -> None:
        self._checker = checker
        self.b = b = Builder(f"{function.name}_checked")
        self._values = {x: b.parameter(x.detail, x.type) for x in function.parameters}
        self._table, self._first_tag = b.parameter("bounds", WORDS), b.size_parameter("first_tag")
        buffers = (x for x in function.instructions() if x.op in ("bounded", "local"))
        self._tags = {buffer: number for number, buffer in enumerate(buffers)}
        self._bounds: dict[Value, tuple[Value, Value]] = {}
        for parameter in (x for x in function.parameters if x.type.space):
            self._look_up(parameter)
        self._block(function.body)
        callees = (x for x in function.callees if x is not should_stop_function())
        tags = len(self._tags) + max((checker.function(x).tags for x in callees), default=0)
        assert tags < (1 << 63 - TAG_SHIFT) - 1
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
                self._fail_if(count < 0, count)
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
        self._fail_if(result < 0, result)
        return result

    def _tagged(self, buffer: Value, pointer: Value, count: Value | int) -> Value:
        b, tag = self.b, self._first_tag + self._tags[buffer]
        start = b.address(pointer) & ADDRESS_MASK | b.index(tag) << TAG_SHIFT
        b.store(self._table, 1 + 2 * tag, start)
        b.store(self._table, 2 + 2 * tag, count * pointer.dtype.itemsize)
        return b.pointer(start, pointer.dtype)

    def _untagged(self, pointer: Value) -> Value:
        return self.b.pointer(self.b.address(pointer) & ADDRESS_MASK, pointer.dtype)

    def _look_up(self, pointer: Value) -> None:
        """Every pointer that is an offset from this one has the same bounds."""
        self._bounds[pointer] = _bounds(self._table, self.b.address(self._values[pointer]))

    def _check(self, access: Value, pointer: Value, rest: list[Value]) -> None:
        """After a pointer come a gather's or a scatter's spacing, and then any mask."""
        b, first, itemsize = self.b, self.b.address(self._values[pointer]), pointer.dtype.itemsize
        lanes = (access.operands[0] if access.op in ("store", "scatter") else access).lanes
        while pointer.op == "offset":
            pointer = pointer.operands[0]
        start, size = self._bounds[pointer]

        def misses(offset: Value, length: int) -> Value:
            room = b.apply("max", size - (length - 1), 0)
            return b.bitcast(offset, dtypes.uint64) >= b.bitcast(room, dtypes.uint64)

        if access.op not in ("load", "store", "gather", "scatter") or not rest:
            self._fail_if(misses(first - start, lanes * itemsize), first | FAILED)
            return
        if access.op in ("load", "store"):  # narrower arithmetic, since each sweep has one of these
            position = b.let("position", first - start, low=-math.inf) // itemsize
            is_low = b.lanes_below(position, lanes, 0)
            is_bad = is_low | ~b.lanes_below(position, lanes, b.let("size", size) // itemsize)
        else:
            spacing, *rest = rest
            steps = b.constant(tuple(range(lanes)), dtypes.int64, lanes)
            offsets = (spacing if spacing.lanes > 1 else steps * spacing) * itemsize + (
                first - start
            )
            is_low, is_bad = offsets < 0, misses(offsets, itemsize)
        for mask in rest:
            is_low, is_bad = is_low & mask, is_bad & mask
        with b.when(b.any(is_bad)):
            b.return_(b.select(b.any(is_low), start - 1, start + size) | FAILED)

    def _fail_if(self, is_bad: Value, status: Value) -> None:
        with self.b.when(is_bad):
            self.b.return_(status)
