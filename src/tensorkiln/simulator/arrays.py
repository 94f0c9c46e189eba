"""Finds the array that each access is meant for, by following its pointer back."""

from collections import defaultdict
from typing import NamedTuple

from tensorkiln.errors import UnsupportedError
from tensorkiln.loops import Block, Function, If, Value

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
    """In bytes."""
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
