"""Replacing the symbols of an expression, by other expressions or by numbers."""

from collections.abc import Callable, Mapping

from tensorkiln.symbolic import functions
from tensorkiln.symbolic.expr import Atom, Call, Dim, Symbol, from_terms, symbols_of, terms_of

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


def _map_atoms(dim: Dim, replace: Callable[[Atom], Dim]) -> Dim:
    total: Dim = 0
    for monomial, factor in terms_of(dim).items():
        term: Dim = factor
        for atom in monomial:
            term = term * replace(atom)
        total = total + term
    return total


def substitute(dim: Dim, replacements: Mapping[Atom, Dim]) -> Dim:
    """`dim` with atoms replaced, all at once, and simplified again."""

    def replace(atom: Atom) -> Dim:
        if atom in replacements:
            return replacements[atom]
        if isinstance(atom, Call):
            left, right = substitute(atom.left, replacements), substitute(atom.right, replacements)
            if (left, right) != (atom.left, atom.right):
                return _SYMBOLIC[atom.function](left, right)
        return atom

    return dim if isinstance(dim, int) else _map_atoms(dim, replace)


def evaluate(dim: Dim, values: dict[Atom, int]) -> int:
    """The value of `dim`. Functions are added to `values`, so each is worked out only once."""
    if isinstance(dim, int):
        return dim
    total = 0
    for monomial, term in dim.terms.items():
        for atom in monomial:
            if atom not in values and isinstance(atom, Call):
                left, right = evaluate(atom.left, values), evaluate(atom.right, values)
                values[atom] = _NUMERIC[atom.function](left, right)
            term *= values[atom]
        total += term
    return total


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
        if symbol in symbols_of(*others) or len(monomial) - len(others) > 1:
            return None
        if len(others) < len(monomial):
            slope[others] = factor
    return from_terms(slope)
