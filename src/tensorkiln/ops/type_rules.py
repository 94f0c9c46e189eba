"""Checks that the type rules of several operators share."""

from collections.abc import Sequence
from typing import TypeAlias

from tensorkiln.errors import ModelError
from tensorkiln.graph import Node, Type
from tensorkiln.symbolic import Condition, Shape, format_shape, require_at_most, require_equal

Inferred: TypeAlias = tuple[Type, Sequence[Condition]]


def check(holds: bool, fault: str) -> None:
    if not holds:
        raise ModelError(fault)


def normalize_axis(axis: int, rank: int) -> int:
    """An axis counted from the front, given one that may count from the back."""
    check(-rank <= axis < rank, f"axis {axis} is out of range for {rank} dimensions")
    return axis % rank


def check_same_dtype(*operands: Node) -> None:
    dtypes = list(dict.fromkeys(operand.dtype for operand in operands))
    if len(dtypes) > 1:
        raise ModelError(f"operands must have one dtype, but are {dtypes[0]} and {dtypes[1]}")


def require_same_shape(a: Shape, b: Shape, reason: str) -> list[Condition]:
    if a == b:
        return []
    check(len(a) == len(b), f"{reason}, but {format_shape(a)} and {format_shape(b)} differ in rank")
    return [need for x, y in zip(a, b, strict=True) for need in require_equal(x, y, reason)]


def require_sizes(shape: Shape) -> list[Condition]:
    return [need for size in shape for need in require_at_most(0, size, "no size may be negative")]
