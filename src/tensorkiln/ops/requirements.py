"""Requirements and promises that no operator's own type rule implies."""

from collections.abc import Iterable

from tensorkiln import symbolic
from tensorkiln.graph import Node, Op
from tensorkiln.ops.type_rules import Inferred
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
