"""Replacing the symbols of an expression, by other expressions or by numbers."""

from collections.abc import Callable, Mapping
from functools import cached_property

from tensorkiln.errors import OutOfMemoryError
from tensorkiln.symbolic import functions
from tensorkiln.symbolic.expr import (
    MAX_SIZE,
    Atom,
    Call,
    Derived,
    Dim,
    Symbol,
    derived_behind,
    from_terms,
    leaves_of,
    product,
    symbols_of,
    terms_of,
    total,
    weight_of,
)

_SYMBOLIC: dict[str, Callable[[Dim, Dim], Dim]] = {
    "//": functions.floor_div,
    "%": functions.mod,
    "min": functions.minimum,
    "max": functions.maximum,
    "broadcast": functions.broadcast,
}

_NUMERIC: dict[str, Callable[[int, int], int]] = {
    "//": lambda a, b: a // b if b else 0,
    "%": lambda a, b: a % b if b else 0,
    "min": min,
    "max": max,
    "broadcast": lambda a, b: b if a == 1 else a,
}


# What an unknown size is assumed to be where only speed depends on the guess.
TYPICAL_SIZE = 64


def _map_atoms(dim: Dim, replace: Callable[[Atom], Dim]) -> Dim:
    terms = terms_of(dim).items()
    return total(product(map(replace, monomial)) * factor for monomial, factor in terms)


class Substitution:
    """Replaces atoms, all at once, and simplifies again. It remembers what it has worked out."""

    def __init__(self, replacements: Mapping[Atom, Dim]) -> None:
        self._replacements = replacements
        self._done: dict[Atom, Dim] = {}

    def __call__(self, dim: Dim) -> Dim:
        if isinstance(dim, int):
            return dim
        return self._atom(dim) if isinstance(dim, Atom) else _map_atoms(dim, self._atom)

    @cached_property
    def _affected(self) -> frozenset[Symbol]:
        return symbols_of(*self._replacements)

    def _is_settled(self, atom: Atom) -> bool:
        is_known = atom in self._replacements or atom in self._done
        return is_known or atom.symbols.isdisjoint(self._affected)

    def _atom(self, atom: Atom) -> Dim:
        if atom in self._replacements:
            return self._replacements[atom]
        if isinstance(atom, Call) and not self._is_settled(atom):
            operands = self(atom.left), self(atom.right)
            is_same = operands == (atom.left, atom.right)
            self._done[atom] = atom if is_same else _SYMBOLIC[atom.function](*operands)
        elif isinstance(atom, Derived):
            for size in derived_behind(atom, self._is_settled):
                self._done[size] = derived(self(size.formula))
        return self._done.get(atom, atom)


def substitute(dim: Dim, replacements: Mapping[Atom, Dim]) -> Dim:
    return Substitution(replacements)(dim)


def evaluate(dim: Dim, values: dict[Atom, int]) -> int:
    """The value of `dim`. Functions are added to `values`, so each is worked out only once."""
    if isinstance(dim, int):
        return dim
    result = 0
    for monomial, term in dim.terms.items():
        for atom in monomial:
            if atom not in values:
                _work_out(atom, values)
            term *= values[atom]
        result += term
    return result


def _work_out(atom: Atom, values: dict[Atom, int]) -> None:
    if isinstance(atom, Call):
        left, right = evaluate(atom.left, values), evaluate(atom.right, values)
        values[atom] = _NUMERIC[atom.function](left, right)
    for size in derived_behind(atom, values.__contains__) if isinstance(atom, Derived) else ():
        if (value := evaluate(size.formula, values)) > MAX_SIZE:
            raise OutOfMemoryError(f"a tensor would have {value} elements along one axis")
        values[size] = max(value, 0)


def hint(dim: Dim) -> int:
    """A likely value. It may steer speed, and never a result."""
    if isinstance(dim, int):
        return dim
    leaves = leaves_of(dim)
    return evaluate(dim, {x: x.typical if isinstance(x, Derived) else TYPICAL_SIZE for x in leaves})


def derived(formula: Dim) -> Dim:
    """A new symbol for a size, unless it is as simple as that already."""
    if isinstance(formula, int) or (weight_of(formula) == 1 and isinstance(formula, Atom)):
        return functions.maximum(formula, 0)
    return Derived(formula, hint(formula))


def cancel_remainders(dim: Dim) -> Dim:
    """Undo the splitting of an index: `8*(i // 8) + i % 8` is `i`.

    Reshapes split an offset into indices and a load joins them again. Writing `a % b` as
    `a - b*(a // b)` lets the pieces cancel. The result is kept wherever it has fewer functions.
    """
    while remainders := [call for call in _calls(dim) if call.function == "%"]:
        expansions = {r: r.left - r.right * (r.left // r.right) for r in remainders}
        options = [dict(expansions), *({r: expansions[r]} for r in remainders)]
        best = min(
            (_map_atoms(dim, lambda a, o=option: o.get(a, a)) for option in options),  # type: ignore[misc]
            key=_complexity,
        )
        if _complexity(best) >= _complexity(dim):
            break
        dim = best
    return dim


def _calls(dim: Dim) -> list[Call]:
    calls = {atom for monomial in terms_of(dim) for atom in monomial if isinstance(atom, Call)}
    return sorted(calls, key=str)


def _complexity(dim: Dim) -> int:
    return sum(1 + _complexity(call.left) for call in _calls(dim))


def coefficient(dim: Dim, symbol: Symbol) -> Dim | None:
    """How much `dim` grows when `symbol` grows by 1, or None if that depends on `symbol`."""
    slope = {}
    for monomial, factor in terms_of(dim).items():
        others = tuple(atom for atom in monomial if atom is not symbol)
        if symbol in leaves_of(*others) or len(monomial) - len(others) > 1:
            return None
        if len(others) < len(monomial):
            slope[others] = factor
    return from_terms(slope)
