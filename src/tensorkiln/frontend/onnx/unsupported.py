"""Collects everything that a model needs and we lack, so that the user hears of it all at once."""

from collections import defaultdict
from collections.abc import Mapping

from tensorkiln.errors import UnsupportedError
from tensorkiln.symbolic import Dim, Shape, symbols_of


class BlockedError(Exception):
    """A value can't be made, because it needs something that has been reported as unsupported."""


class FatalError(Exception):
    """The file itself is at fault. It reaches the user as a `ModelError`.

    Until then it is kept apart, since a `ModelError` in a branch fails only that branch's runs.
    """


class FreeSizeError(UnsupportedError):
    """An operator needs a number where it has one of these `sizes`, as to know a rank."""

    def __init__(self, message: str, sizes: Shape = ()) -> None:
        super().__init__(message)
        self.sizes = sizes


class UnpinnedError(UnsupportedError):
    """All that stands in the way of a model is that these `axes` of its inputs are free."""

    def __init__(self, message: str, axes: frozenset[tuple[str, int]] = frozenset()) -> None:
        super().__init__(message)
        self.axes = axes


class Report:
    def __init__(self) -> None:
        # A loop's body is converted several times, and each of its places should count once.
        self._places: defaultdict[str, dict[str, None]] = defaultdict(dict)
        self._free_sizes: list[Dim] = []
        self._has_other_causes = False

    def add(self, error: UnsupportedError, place: str) -> None:
        self._places[str(error)][place] = None
        if isinstance(error, FreeSizeError):
            self._free_sizes += error.sizes
        else:
            self._has_other_causes = True

    def raise_if_any(self, input_shapes: Mapping[str, Shape] | None = None) -> None:
        if not self._places:
            return
        lines = ["The model uses what tensorkiln doesn't support:"]
        for lack, places in sorted(self._places.items(), key=lambda item: -len(item[1])):
            count = "once," if len(places) == 1 else f"{len(places)} times, first"
            lines.append(f"  {lack}: {count} at {next(iter(places))}")
        free = symbols_of(*self._free_sizes)
        axes = {
            (name, axis): size
            for name, shape in (input_shapes or {}).items()
            for axis, size in enumerate(shape)
            if size in free
        }
        if self._has_other_causes or not free <= {*axes.values()}:
            raise UnsupportedError("\n".join(lines))
        lines.append(f"Pin {', '.join(sorted(map(str, free)))} with dims= or shapes=.")
        raise UnpinnedError("\n".join(lines), frozenset(axes))
