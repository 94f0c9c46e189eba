"""Sizes and offsets that Python knows, but that compiled code is only told when it runs."""

import operator
from collections.abc import Iterable
from functools import cache
from typing import Self

from tensorkiln import symbolic
from tensorkiln.graph import next_serial
from tensorkiln.symbolic import Atom, Condition, Dim, Shape, Symbol, symbols_of
from tensorkiln.tensor import modes
from tensorkiln.tensor.errors import ArgumentError, BadIndexError

MAX_LENGTH = 1 << 48


class KnownSize(Symbol):
    """A symbol that comes with its value. `label` is a variable's name, and otherwise empty."""

    __slots__ = ("label", "value")

    label: str
    value: int

    @classmethod
    def of(cls, name: str, low: int, high: int, value: int, label: str = "") -> Self:
        symbol = cls(f"{name}={value}", low, high)
        symbol.label, symbol.value = label, value
        return symbol


class Offset(KnownSize):
    """Where a slice starts. One kernel then serves `t[0]`, `t[1]` and so on."""


def offset(value: int, low: int, high: int) -> Dim:
    if low >= high or modes.tracing.get():
        return value
    return Offset.of(f"(offset {next_serial()})", low, high, value)


@cache
def numbered(number: int, low: float, high: float) -> Symbol:
    """The symbol that stands for the nth known size in a cache key."""
    return Symbol(f"size{number}", low, high)


def _values(symbols: Iterable[Symbol]) -> dict[Atom, int] | None:
    values: dict[Atom, int] = {}
    for symbol in symbols:
        if not isinstance(symbol, KnownSize):
            return None
        values[symbol] = symbol.value
    return values


def peek(size: Dim) -> int | None:
    """The size's value this time, unless it is a traced program's or comes from data."""
    if isinstance(size, int):
        return size
    values = _values(symbols_of(size))
    return None if values is None else symbolic.evaluate(size, values)


def actual(size: Dim) -> int:
    value = peek(size)
    assert value is not None
    return value


def actual_shape(shape: Shape) -> tuple[int, ...]:
    return tuple([size if type(size) is int else actual(size) for size in shape])


def may_equal(a: Dim, b: Dim) -> bool:
    return a == b or peek(a - b) in (0, None)


def check(conditions: Iterable[Condition]) -> None:
    """Raise now what a run with these values would raise later."""
    for condition in conditions:
        values = _values(condition.symbols)
        if values is not None and not condition.holds(values):
            kind = BadIndexError if condition.is_index else ArgumentError
            raise kind(f"{condition.reason}, but {condition} doesn't hold")


def whole(number: object) -> int:
    return operator.index(number)  # type: ignore[arg-type]
