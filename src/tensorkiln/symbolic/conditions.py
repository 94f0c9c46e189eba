"""What can't be proved about sizes becomes a *requirement*, which is checked at run time."""

from dataclasses import dataclass, field
from typing import Literal

from tensorkiln.errors import ModelError
from tensorkiln.symbolic.expr import Atom, Dim, Symbol, symbols_of
from tensorkiln.symbolic.functions import may_stretch, prove_at_most, prove_below
from tensorkiln.symbolic.substitution import evaluate


@dataclass(frozen=True)
class Condition:
    """A relation between sizes that every run must satisfy. `reason` says who needs it."""

    left: Dim
    relation: Literal["==", "<=", "broadcasts to"]
    right: Dim
    reason: str = field(compare=False)
    is_index: bool = field(default=False, compare=False)  # it keeps a slice within bounds

    @property
    def symbols(self) -> frozenset[Symbol]:
        return symbols_of(self.left, self.right)

    def holds(self, values: dict[Atom, int]) -> bool:
        left, right = evaluate(self.left, values), evaluate(self.right, values)
        if self.relation == "<=":
            return left <= right
        return left == right or (self.relation == "broadcasts to" and left == 1)

    def __str__(self) -> str:
        return f"{self.left} {self.relation} {self.right}"


def require_equal(a: Dim, b: Dim, reason: str) -> list[Condition]:
    """No condition if `a == b` is certain, an error if it is impossible, and otherwise one."""
    if a == b:
        return []
    if prove_below(a, b) or prove_below(b, a):
        raise ModelError(f"{reason}, but {a} is not {b}")
    return [Condition(a, "==", b, reason)]


def require_at_most(a: Dim, b: Dim, reason: str, *, is_index: bool = False) -> list[Condition]:
    if prove_at_most(a, b):
        return []
    if prove_below(b, a):
        raise ModelError(f"{reason}, but {a} is more than {b}")
    return [Condition(a, "<=", b, reason, is_index)]


def require_broadcastable(size: Dim, target: Dim, reason: str) -> list[Condition]:
    if size in (1, target):
        return []
    if not may_stretch(size, target):
        return require_equal(size, target, reason)
    return [Condition(size, "broadcasts to", target, reason)]
