"""Finds what may differ among threads that are neighbours along axis 0, and so share vectors."""

from tensorkiln.loops import Block, For, Function, If, Repeat, Value
from tensorkiln.simulator.arrays import Array, pointer_of

# Threads that are in step would wait for ever on a lock that one of them holds.
LOCKS = ("atomic_replace", "atomic_load", "atomic_add", "atomic_swap", "compare_swap")


def root_of(pointer: Value) -> Value:
    while pointer.op == "offset":
        pointer = pointer.operands[0]
    return pointer


class Variation:
    def __init__(self, kernel: Function) -> None:
        self._kernel = kernel
        self.varying: set[Value] = set()
        self.parting: set[Value] = set()  # each `break` that some threads may take before others
        self._depths: dict[Value, int] = {}
        known = -1
        while known < (known := len(self.varying) + len(self.parting)):
            self._visit(kernel.body, 0, [])

    def suits_vectors(self, arrays: dict[Value, list[Array]]) -> bool:
        """The kernel's values must be scalars, and its pointers plain places in arrays."""
        return all(map(_is_plain, self._kernel.instructions())) and all(
            array.start is root_of(pointer_of(access)) and array.size not in self.varying
            for access, (array, *_) in arrays.items()
        )

    def parts(self, loop: Repeat) -> bool:
        return not self.parting.isdisjoint(_breaks(loop.body))

    def _visit(self, block: Block, depth: int, loops: list[int]) -> None:
        """`depth` counts the varying control flow around the block.

        A variable varies if it is set deeper than it was made, since only some threads set it.
        """
        for statement in block:
            match statement:
                case For():
                    self.parting.update(_breaks(statement.body))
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
                case Value(op="local" | "exchange" | "atomic_update") | Value("local_id", _, 0):
                    self.varying.add(statement)
                case Value() if not self.varying.isdisjoint(statement.operands):
                    self.varying.add(statement)


def _is_plain(value: Value) -> bool:
    if value.type.space:
        return value.op in ("offset", "shared", "local")
    is_lock = value.op in LOCKS or (value.op, value.detail) == ("atomic_update", "swap")
    is_vector = any(x.lanes > 1 for x in (value, *value.operands))
    return not (is_lock or is_vector or value.op == "address")


def _breaks(block: Block) -> list[Value]:
    """Those that leave the block."""
    found = []
    for statement in block:
        if isinstance(statement, For | If):
            found += _breaks(statement.body) + _breaks(getattr(statement, "otherwise", []))
        elif isinstance(statement, Value) and statement.op == "break":
            found.append(statement)
    return found
