"""Lets a graph say that part of a tensor may be left as a caller's buffer already has it."""

from tensorkiln.graph import Node, Op
from tensorkiln.ops.movement import with_size
from tensorkiln.ops.type_rules import Inferred, check, check_same_dtype, require_same_shape


def _infer(value: Node, source: Node, *, axis: int) -> Inferred:
    check_same_dtype(value, source)
    check(axis < value.rank == source.rank, f"{value.type} can't take the place of {source.type}")
    mine, theirs = (with_size(x.shape, axis, 0) for x in (value, source))
    return value.type, require_same_shape(mine, theirs, "a cache must keep its other sizes")


MAY_ALIAS = Op("may_alias", "other", _infer, lambda value, _, **__: value)
"""Is its first operand, which repeats the second wherever that matters to the model.

If an update of it is an output, in the same buffer as the input `source`, it is never written.
"""
