"""What a kernel can loop over, index and unpack."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkiln.lang import numbers
from tensorkiln.lang.arrays import FromEnd, View
from tensorkiln.lang.numbers import Scalar, add, as_index, describe, less, multiply, subtract
from tensorkiln.lang.source import Refusal

MAX_CHOICES = 256  # a run-time index into constants costs a comparison for each


@dataclass(frozen=True)
class Items:
    """`has(n)` is `n < count`, but may be cheaper. Tuples `must_unroll`, as their items differ."""

    count: Any
    has: Callable[[Any], Any]
    item: Callable[[Any], Any]
    must_unroll: bool = False

    def __repr__(self) -> str:
        return "an iterator"


def _counted(count: object, item: Callable[[Any], Any], must_unroll: bool = False) -> Items:
    return Items(count, lambda n: less(n, count), item, must_unroll)


def items_of(value: Any) -> Items:
    match value:
        case Items():
            return value
        case View() if value.ndim:
            return _counted(value.shape[0], value.read)
        case range():
            return range_(value.start, value.stop, value.step)
        case tuple() | list() | np.ndarray() if not isinstance(value, View):
            return _counted(len(value), value.__getitem__, must_unroll=True)
    raise Refusal(f"{describe(value)} is not a sequence")


def unpacked(value: object) -> list[Any]:
    items = items_of(value)
    if isinstance(items.count, Scalar):
        raise Refusal(f"the length of {describe(value)} is only known at run time. Use a loop")
    return [items.item(n) for n in range(items.count)]


def range_(first: Any, stop: Any = None, step: Any = 1, /) -> Items:
    given = (0, first, step) if stop is None else (first, stop, step)
    start, stop, step = (
        int(x) if isinstance(x, int | np.integer) else Scalar(as_index(x), True) for x in given
    )
    if step == 0:
        raise Refusal("a range's step can't be 0")

    def item(n: object) -> Any:
        offset = n if step == 1 else multiply(n, step)
        return offset if start == 0 else add(start, offset)

    def has(n: object) -> Any:
        falling = numbers.both(less(step, 0), less(stop, item(n)))
        return numbers.choose(less(0, step), less(item(n), stop), falling)

    count = subtract(0, numbers.floor_divide(subtract(start, stop), step))
    return Items(numbers.extreme([count, 0], largest=True), has, item)


def enumerate_(sequence: object, start: object = 0) -> Items:
    items = items_of(sequence)
    return Items(
        items.count, items.has, lambda n: (add(n, start), items.item(n)), items.must_unroll
    )


def zip_(first: object, *others: object, strict: bool = False) -> Items:
    parts = [items_of(sequence) for sequence in (first, *others)]
    count = numbers.extreme([part.count for part in parts], largest=False)
    must_unroll = any(part.must_unroll for part in parts)
    return _counted(count, lambda n: tuple(part.item(n) for part in parts), must_unroll)


def reversed_(sequence: object) -> Items:
    items = items_of(sequence)
    last = subtract(items.count, 1)
    return _counted(items.count, lambda n: items.item(subtract(last, n)), items.must_unroll)


def subscript(container: Any, key: Any) -> Any:
    if isinstance(container, View):
        return container.read(key)
    if isinstance(container, np.ndarray) and type(key) is tuple:
        return _pick(container, key)
    if isinstance(container, tuple | list | np.ndarray | dict | range):
        return _pick(container, (key,))
    raise Refusal(f"{describe(container)} can't be indexed")


def _pick(table: Any, keys: tuple[Any, ...]) -> Any:
    """A run-time index that is out of range picks the first item."""
    if not keys:
        return table
    key, rest = keys[0], keys[1:]
    if not isinstance(key, Scalar):
        try:
            return _pick(table[key.offset if isinstance(key, FromEnd) else key], rest)
        except LookupError:
            raise Refusal(f"there is no item {key!r} among these {len(table)}") from None
    if isinstance(table, dict) or not 0 < getattr(table, "size", len(table)) <= MAX_CHOICES:
        raise Refusal(
            f"a run-time index can pick among at most {MAX_CHOICES} constants. "
            "Pass the table to the kernel as an array"
        )
    return _among([_pick(item, rest) for item in table], Scalar(as_index(key), True))


def _among(choices: list[Any], position: Scalar) -> Any:
    if all(type(x) in (tuple, list, np.ndarray) and len(x) == len(choices[0]) for x in choices):
        return tuple(_among(list(column), position) for column in zip(*choices, strict=True))
    result = choices[0]
    for number, choice in enumerate(choices[1:], 1):
        result = numbers.choose(numbers.equal(position, number), choice, result)
    return result
