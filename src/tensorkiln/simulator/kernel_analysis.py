"""What can be told of a kernel before it runs: its exits, bounds, and what threads diverge in."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple

from tensorkiln import dtypes
from tensorkiln.errors import UnsupportedError
from tensorkiln.loops import Block, For, Function, If, Repeat, Statement, Value


def statements(block: Block) -> Iterator[Statement]:
    """The statements of a block, and of the blocks in it."""
    for statement in block:
        yield statement
        if not isinstance(statement, Value):
            yield from statements(statement.body)
        if isinstance(statement, If):
            yield from statements(statement.otherwise)


def contains(block: Block, *ops: str) -> bool:
    return any(isinstance(x, Value) and x.op in ops for x in statements(block))


def escapes(block: Block) -> bool:
    """Whether a thread may leave the block before its end."""
    for statement in block:
        match statement:
            case Value(op="break" | "return" | "park"):
                return True
            case Repeat() if contains(statement.body, "return"):
                return True
            case For() | If() if escapes(statement.body):
                return True
            case If() if escapes(statement.otherwise):
                return True
    return False


def operands_of(statement: Statement) -> tuple[Value, ...]:
    match statement:
        case Value():
            return statement.operands
        case For():
            return (statement.count,)
        case If():
            return (statement.condition,)
    return ()


def breaks(block: Block, is_nested: bool = False) -> Iterator[tuple[Value, bool]]:
    """Each `break` that leaves the block, and whether it is inside a `for`."""
    for statement in block:
        match statement:
            case For():
                yield from breaks(statement.body, is_nested=True)
            case If():
                yield from breaks([*statement.body, *statement.otherwise], is_nested)
            case Value(op="break"):
                yield statement, is_nested


ATOMICS = (
    *("atomic_update", "atomic_replace"),
    *("atomic_load", "atomic_add", "atomic_swap", "compare_swap"),
)
ACCESSES = ("load", "store", *ATOMICS)
# What keeps a pointer, or an address, with the array of its operands.
LINKS = ("offset", "pointer", "address", "bitcast", "add", "sub", "and", "select", "get")


class Array(NamedTuple):
    start: Value
    size: Value | int  # in elements

    @property
    def name(self) -> str:
        if self.start.op not in ("shared", "local"):
            return repr(self.start.detail) if self.start.op == "parameter" else "an array"
        made = f" from {self.start.line}" if self.start.line else ""
        return f"the {self.start.op} array{made}"


def pointer_of(access: Value) -> Value:
    return access.operands[access.op == "store"]


def root_of(pointer: Value) -> Value:
    while pointer.op == "offset":
        pointer = pointer.operands[0]
    return pointer


def size_of(access: Value) -> int:
    """The bytes that an access moves."""
    data = access.operands[0] if access.op == "store" else access
    return pointer_of(access).dtype.itemsize * data.lanes


def find_arrays(kernel: Function) -> dict[Value, list[Array]]:
    """For each access, the arrays that it may be for. It is left out if any has no known size."""
    assigned: dict[Value, list[Value]] = defaultdict(list)
    for value in kernel.instructions():
        if value.op == "set":
            assigned[value.operands[0]].append(value.operands[1])
    found: dict[Value, list[Array]] = {}

    def follow(pointer: Value, extents: dict[Value, Value]) -> list[Array]:
        arrays, reached = [], [pointer]
        for value in reached:
            if value in extents or value.op in ("shared", "local"):
                arrays.append(Array(value, extents.get(value, value.detail)))
            elif value.op == "pointer" and value.operands[0].op in ("parameter", "load"):
                return []
            elif value.op in LINKS or value.op == "variable":
                sources = value.operands[:1] if value.op == "offset" else value.operands
                reached += (x for x in (*sources, *assigned[value]) if x not in reached)
            elif value.type.space:
                return []
        return arrays

    def visit(block: Block, extents: dict[Value, Value]) -> None:
        for statement in block:
            if not isinstance(statement, Value):
                visit(statement.body, extents)
                visit(statement.otherwise if isinstance(statement, If) else [], extents)
            elif statement.op == "extent":
                extents = extents | {statement.operands[0]: statement.operands[1]}
            elif _is_scattered(statement):
                raise UnsupportedError(
                    f"{kernel.name}: a vector access is neither masked nor strided on a GPU."
                )
            elif statement.op in ACCESSES and (arrays := follow(pointer_of(statement), extents)):
                found[statement] = arrays

    visit(kernel.body, {})
    return found


def _is_scattered(value: Value) -> bool:
    is_masked = len(value.operands) > {"load": 1, "store": 2}.get(value.op, len(value.operands))
    return is_masked or value.op in ("gather", "scatter")


ValueRange = tuple[int, int]
Functions = dict[str, Callable[[int, int], int]]

# These have their extremes at the corners. The shrinking ones do if nothing is negative.
MONOTONIC: Functions = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
MONOTONIC |= {"min": min, "max": max}
SHRINKING: Functions = {"div": operator.floordiv, "shr": operator.rshift}


def without_proven(kernel: Function, arrays: dict[Value, list[Array]]) -> dict[Value, list[Array]]:
    """Only the accesses that still need a check."""
    ranges = _value_ranges(kernel)

    def is_proven(access: Value, array: Array) -> bool:
        pointer = pointer_of(access)
        if isinstance(array.size, Value) or array.start is not root_of(pointer):
            return False
        first, last = ranges.get(pointer, (-1, -1))
        return first >= 0 and last + size_of(access) // pointer.dtype.itemsize <= array.size

    return {access: found for access, found in arrays.items() if not is_proven(access, found[0])}


def _value_ranges(kernel: Function) -> dict[Value, ValueRange]:
    """The lowest and highest value of each integer. A pointer has those of its index."""
    assert kernel.group
    ranges: dict[Value, ValueRange] = {}

    def known(value: Value) -> ValueRange | None:
        if value.op == "constant" and value.dtype == dtypes.int64 and value.lanes == 1:
            return value.detail, value.detail
        return ranges.get(value)

    for statement in statements(kernel.body):
        match statement:
            case For() if count := known(statement.count):
                ranges[statement.index] = 0, max(count[1] - 1, 0)
            case Value(op="local_id"):
                ranges[statement] = 0, kernel.group[statement.detail] - 1
            case Value(op="shared" | "local"):
                ranges[statement] = 0, 0
            case Value(op=op, operands=(a, b)) if statement.dtype == dtypes.int64 or op == "offset":
                span = _combined("add" if op == "offset" else op, known(a), known(b))
                if span and max(map(abs, span)) < 2**62:  # so nothing has wrapped around
                    ranges[statement] = span
    return ranges


def _combined(op: str, a: ValueRange | None, b: ValueRange | None) -> ValueRange | None:
    if op == "and":
        return min(((0, x[1]) for x in (a, b) if x and x[0] >= 0), default=None)
    if not (a and b):
        return None
    is_positive = a[0] >= 0 and b[0] > 0
    if op == "rem" and is_positive:
        return 0, b[1] - 1
    if function := MONOTONIC.get(op) or (is_positive and SHRINKING.get(op)):
        corners = [function(x, y) for x, y in product(a, b)]
        return min(corners), max(corners)
    return None


def _is_atomic(value: Value) -> bool:
    return value.op in ATOMICS


def _is_per_thread(value: Value) -> bool:
    is_x = value.op == "local_id" and value.detail == 0
    return is_x or value.op in ("local", "exchange", *ATOMICS)


class Divergence:
    """What depends on the sources, through data or through control, and so varies by thread.

    By default, the threads in question are neighbours along axis 0.
    """

    def __init__(
        self, kernel: Function, is_source: Callable[[Value], bool] = _is_per_thread
    ) -> None:
        self._kernel = kernel
        self.varying = set(filter(is_source, kernel.instructions()))
        self.parting: set[Value] = set()  # each `break` that some threads may take before others
        self._depths: dict[Value, int] = {}
        known = -1
        while known < (known := len(self.varying) + len(self.parting)):
            self._visit(kernel.body, 0, [])

    def suits_vectors(self, arrays: dict[Value, list[Array]]) -> bool:
        """The kernel's values must be scalars, and its pointers plain places in arrays.

        Nor may it wait for a lock, which another thread of the same vector might hold.
        """
        return (
            all(map(_is_plain, self._kernel.instructions()))
            and not Divergence(self._kernel, _is_atomic).parting
            and all(
                array.start is root_of(pointer_of(access)) and array.size not in self.varying
                for access, (array, *_) in arrays.items()
            )
        )

    def parts(self, loop: Repeat) -> bool:
        """Whether threads may leave the loop at different times, as is assumed inside a `for`."""
        return any(x in self.parting or is_nested for x, is_nested in breaks(loop.body))

    def _visit(self, block: Block, depth: int, loops: list[int]) -> None:
        """`depth` counts the varying control flow around the block.

        A variable varies if it is set deeper than it was made, since only some threads set it.
        """
        for statement in block:
            match statement:
                case For():
                    self._visit(statement.body, depth + (statement.count in self.varying), loops)
                case If():
                    for side in statement.body, statement.otherwise:
                        self._visit(side, depth + (statement.condition in self.varying), loops)
                case Repeat():
                    inside = depth + self.parts(statement)
                    self._visit(statement.body, inside, [*loops, inside])
                case Value(op="break") if depth > loops[-1]:
                    self.parting.add(statement)
                case Value(op="variable"):
                    self._depths[statement] = depth
                case Value(op="set", operands=(variable, new)):
                    if new in self.varying or depth > self._depths[variable]:
                        self.varying.add(variable)
                case Value() if not self.varying.isdisjoint(statement.operands):
                    self.varying.add(statement)


def _is_plain(value: Value) -> bool:
    if value.type.space:
        return value.op in ("offset", "shared", "local")
    return value.op != "address" and all(x.lanes == 1 for x in (value, *value.operands))
