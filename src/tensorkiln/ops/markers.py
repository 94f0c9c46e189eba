"""Operators that are their first operand, and tell the compiler something about it."""

from collections.abc import Iterable

from tensorkiln import symbolic
from tensorkiln.graph import Node, Op
from tensorkiln.ops.movement import with_size
from tensorkiln.ops.type_rules import Inferred, check, check_same_dtype, require_same_shape
from tensorkiln.symbolic import Condition, Dim

_REQUIRE = {
    "==": symbolic.require_equal,
    "<=": symbolic.require_at_most,
    "broadcasts to": symbolic.require_broadcastable,
}


def _infer_require(x: Node, *, needs: tuple[tuple[Dim, str, Dim, str], ...]) -> Inferred:
    return x.type, [each for a, relation, b, why in needs for each in _REQUIRE[relation](a, b, why)]


REQUIRE = Op("require", "other", _infer_require, lambda x, **_: x, lambda x, **_: x)
"""Is its operand. Requirements outlive their nodes, so it decomposes into nothing."""


def requiring(x: Node, conditions: Iterable[Condition]) -> Node:
    """`x`, in a graph whose runs fail unless the conditions hold."""
    needs = tuple((each.left, each.relation, each.right, each.reason) for each in conditions)
    return REQUIRE(x, needs=needs) if needs else x


ROWWISE = Op("rowwise", "other", lambda x, _: (x.type, ()), lambda x, _: x, lambda x, _: x)
"""Is its first operand, and vouches that each row of it comes from that row of the second alone."""


def rowwise(result: Node, rows: Node) -> Node:
    """For work that is arranged across the rows only for speed. It lets requests be batched."""
    return ROWWISE(result, rows)


def _infer_detach(x: Node, stand_in: Node | None = None) -> Inferred:
    if stand_in is None:
        return x.type, ()
    check_same_dtype(x, stand_in)
    return x.type, require_same_shape(x.shape, stand_in.shape, "a stand-in must have its shape")


DETACH = Op("detach", "other", _infer_detach, lambda x, *_: x, lambda x, *_: x)
"""Is its first operand, which gets no gradient through it. A second operand gets that gradient."""


def detach(x: Node, stand_in: Node | None = None) -> Node:
    """`x`, with no gradient, or with that of `stand_in`, whose own values are never computed."""
    return DETACH(x) if stand_in is None else DETACH(x, stand_in)


def _infer_may_alias(value: Node, source: Node, *, axis: int) -> Inferred:
    check_same_dtype(value, source)
    check(axis < value.rank == source.rank, f"{value.type} can't take the place of {source.type}")
    mine, theirs = (with_size(x.shape, axis, 0) for x in (value, source))
    return value.type, require_same_shape(mine, theirs, "a cache must keep its other sizes")


MAY_ALIAS = Op("may_alias", "other", _infer_may_alias, lambda value, _, **__: value)
"""Is its first operand, which repeats the second wherever that matters to the model.

If an update of it is an output, in the same buffer as the input `source`, it is never written.
"""
