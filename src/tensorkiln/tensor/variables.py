"""Sizes and offsets that users bind to a new value for each call."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable
from typing import Any

from tensorkiln import symbolic
from tensorkiln.symbolic import Atom, Dim, Expr, Symbol, bounds, substitute, symbols_of
from tensorkiln.tensor import modes, sizes
from tensorkiln.tensor.errors import ArgumentError, UsageError


class _Unbound(Symbol):
    __slots__ = ("label",)

    label: str


def _arithmetic(
    function: Callable[[Any, Any], Any], *, whole: bool = True, reflected: bool = False
) -> Callable[[Variable, Any], Any]:
    """`whole` functions of integers give another variable. Anything else gives a tensor."""

    def method(self: Variable, other: Any) -> Any:
        if not isinstance(other, Variable | numbers.Real):
            return NotImplemented
        if whole and isinstance(other, Variable | numbers.Integral):
            a, b = self._size, _size_of(other)
            return public(function(b, a) if reflected else function(a, b))
        from tensorkiln.tensor.tensor import Tensor

        return function(other, Tensor(self)) if reflected else function(Tensor(self), other)

    return method


def _comparison(function: Callable[[int, int], bool]) -> Callable[[Variable, Any], Any]:
    def method(self: Variable, other: Any) -> Any:
        if not isinstance(other, Variable | numbers.Integral):
            return NotImplemented
        low, high = bounds(self._size - _size_of(other))
        outcomes = {function(sign, 0) for sign in (-1, 0, 1) if _has_sign(low, high, sign)}
        return outcomes.pop() if len(outcomes) == 1 else function(int(self), int(other))

    return method


def _size_of(number: Any) -> Dim:
    return number._size if isinstance(number, Variable) else sizes.whole(number)


def _has_sign(low: float, high: float, sign: int) -> bool:
    return {-1: low < 0, 0: low <= 0 <= high, 1: high > 0}[sign]


class Variable:
    """An integer from `low` to `high`, inclusive, whose value compiled code gets when it runs."""

    __slots__ = ("_size",)
    __array_ufunc__ = None
    _size: Expr

    def __init__(self, name: str, low: int, high: int) -> None:
        low, high = operator.index(low), operator.index(high)
        if low > high:
            raise ArgumentError(f"the variable '{name}' has no values from {low} to {high}")
        symbol = _Unbound(f"{name} (unbound)", low, high)
        assert isinstance(symbol, _Unbound)
        symbol.label, self._size = name, symbol

    def bind(self, value: int) -> Variable:
        """The same variable, with a value."""
        symbol, value = self._size, operator.index(value)
        if not isinstance(symbol, _Unbound | sizes.KnownSize):
            raise UsageError(f"only a variable itself can be bound, not {self}")
        low, high = map(int, symbol.bounds)
        if not low <= value <= high:
            raise ArgumentError(
                f"'{symbol.label}' goes from {low} to {high}, so it can't be {value}"
            )
        bound: Variable = public(sizes.KnownSize.of(symbol.label, low, high, value, symbol.label))
        return bound

    def minimum(self, other: Any) -> Any:
        """Python's `min` would have to know which is less, which a trace can't."""
        return public(symbolic.minimum(self._size, _size_of(other)))

    def maximum(self, other: Any) -> Any:
        return public(symbolic.maximum(self._size, _size_of(other)))

    def __int__(self) -> int:
        modes.refuse_in_trace(f"The value of {self}")
        return sizes.actual(as_size(self))

    __index__ = __int__

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __neg__(self) -> Any:
        return public(-self._size)

    def __hash__(self) -> int:
        return hash(self._size)

    def __repr__(self) -> str:
        return f"Variable({self._size})"

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, reflected=True)
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, reflected=True)
    __floordiv__ = _arithmetic(operator.floordiv)
    __rfloordiv__ = _arithmetic(operator.floordiv, reflected=True)
    __truediv__ = _arithmetic(operator.truediv, whole=False)
    __rtruediv__ = _arithmetic(operator.truediv, whole=False, reflected=True)
    __pow__ = _arithmetic(operator.pow, whole=False)
    __rpow__ = _arithmetic(operator.pow, whole=False, reflected=True)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)


def public(size: Dim) -> Any:
    """An int, or else a `Variable`."""
    if isinstance(size, int):
        return size
    variable = object.__new__(Variable)
    variable._size = size
    return variable


def as_size(given: object) -> Dim:
    """The opposite of `public`. In a trace, an unbound variable is the argument that it matches."""
    if not isinstance(given, Variable):
        return given if isinstance(given, Expr) else sizes.whole(given)
    trace = modes.tracing.get()
    matches: dict[Atom, Dim] = {}
    for symbol in symbols_of(given._size):
        if isinstance(symbol, _Unbound):
            if not trace or (symbol.label, symbol.bounds) not in trace.variables:
                raise UsageError(f"the variable '{symbol.label}' has no value. Use .bind(value)")
            matches[symbol] = trace.variables[symbol.label, symbol.bounds]
    return substitute(given._size, matches) if matches else given._size
