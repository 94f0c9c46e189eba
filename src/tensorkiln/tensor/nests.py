"""Lists, tuples and dicts within each other, as a jitted function takes, keeps and gives them."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from tensorkiln.runtime.outputs import Outputs

SEQUENCES = (list, tuple, Outputs)
Container = list[Any] | dict[Any, Any] | deque[Any]  # those that can change


def map_leaves(thing: Any, function: Callable[[Any], Any]) -> Any:
    """The same lists, tuples and dicts, with the function applied to all else that is in them."""
    if isinstance(thing, dict):
        return {name: map_leaves(item, function) for name, item in thing.items()}
    if isinstance(thing, SEQUENCES):
        return refilled(thing, [map_leaves(item, function) for item in thing])
    return function(thing)


def leaves(thing: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(thing, found.append)
    return found


def refilled(sequence: Any, items: list[Any]) -> Any:
    if isinstance(sequence, Outputs):
        return Outputs(items, sequence._positions)
    return getattr(type(sequence), "_make", type(sequence))(items)


def items_of(container: Container) -> list[Any]:
    """A dict's keys come first, and then its values."""
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def restock(container: Container, items: Iterable[Any]) -> None:
    """The opposite of `items_of`."""
    items = list(items)
    container.clear()
    if isinstance(container, dict):
        container.update(zip(items, items[len(items) // 2 :], strict=False))
    else:
        container.extend(items)
