"""Proves accesses to be in bounds, from the least and the most that each integer can be."""

import operator
from collections.abc import Callable
from itertools import product

from tensorkiln import dtypes
from tensorkiln.loops import For, Function, Value
from tensorkiln.simulator.arrays import Array, pointer_of, root_of, size_of
from tensorkiln.simulator.blocks import statements

Span = tuple[int, int]
Functions = dict[str, Callable[[int, int], int]]

# These have their extremes at the corners. The shrinking ones do if nothing is negative.
MONOTONIC: Functions = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
MONOTONIC |= {"min": min, "max": max}
SHRINKING: Functions = {"div": operator.floordiv, "shr": operator.rshift}


def without_proven(kernel: Function, arrays: dict[Value, list[Array]]) -> dict[Value, list[Array]]:
    """Only the accesses that still need a check."""
    spans = _spans(kernel)

    def is_proven(access: Value, array: Array) -> bool:
        pointer = pointer_of(access)
        if isinstance(array.size, Value) or array.start is not root_of(pointer):
            return False
        first, last = spans.get(pointer, (-1, -1))
        return first >= 0 and last + size_of(access) // pointer.dtype.itemsize <= array.size

    return {access: found for access, found in arrays.items() if not is_proven(access, found[0])}


def _spans(kernel: Function) -> dict[Value, Span]:
    """A pointer's is that of its index."""
    assert kernel.group
    spans: dict[Value, Span] = {}

    def known(value: Value) -> Span | None:
        if value.op == "constant" and value.dtype == dtypes.int64 and value.lanes == 1:
            return value.detail, value.detail
        return spans.get(value)

    for statement in statements(kernel.body):
        match statement:
            case For() if count := known(statement.count):
                spans[statement.index] = 0, max(count[1] - 1, 0)
            case Value(op="local_id"):
                spans[statement] = 0, kernel.group[statement.detail] - 1
            case Value(op="shared" | "local"):
                spans[statement] = 0, 0
            case Value(op=op, operands=(a, b)) if statement.dtype == dtypes.int64 or op == "offset":
                span = _combined("add" if op == "offset" else op, known(a), known(b))
                if span and max(map(abs, span)) < 2**62:  # so nothing has wrapped around
                    spans[statement] = span
    return spans


def _combined(op: str, a: Span | None, b: Span | None) -> Span | None:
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
