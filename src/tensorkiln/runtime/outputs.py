"""What a run gives back."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, overload

from tensorkiln.dtypes import Array


class Outputs(Sequence[Array]):
    """A run's results, in the model's order. They can be looked up by name too.

    Each is an array, unless the model gives a sequence (a list), a map (a dict) or nothing (None).
    """

    __slots__ = ("_arrays", "_positions")

    def __init__(self, arrays: list[Any], positions: Mapping[str, int]) -> None:
        self._arrays, self._positions = arrays, positions

    @overload
    def __getitem__(self, key: int | str) -> Array: ...
    @overload
    def __getitem__(self, key: slice) -> list[Array]: ...
    def __getitem__(self, key: int | str | slice) -> Array | list[Array]:
        if not isinstance(key, str):
            return self._arrays[key]
        if key not in self._positions:
            raise KeyError(f"there is no output {key!r}, only {', '.join(self._positions)}")
        array: Array = self._arrays[self._positions[key]]
        return array

    def __len__(self) -> int:
        return len(self._arrays)

    def __iter__(self) -> Iterator[Array]:
        return iter(self._arrays)

    def __contains__(self, key: object) -> bool:
        return key in self._positions if isinstance(key, str) else any(key is x for x in self)

    def keys(self) -> Iterable[str]:
        """The outputs' names. With this, `dict(outputs)` works."""
        return self._positions.keys()

    def values(self) -> Iterable[Array]:
        return list(self._arrays)

    def items(self) -> Iterable[tuple[str, Array]]:
        return list(zip(self._positions, self._arrays, strict=True))

    def __repr__(self) -> str:
        return f"Outputs({dict(self.items())})"
