"""Collects everything that a model needs and we lack, so that the user hears of it all at once."""

from collections import defaultdict

from tensorkiln.errors import UnsupportedError


class BlockedError(Exception):
    """A value can't be made, because it needs something that has been reported as unsupported."""


class FatalError(Exception):
    """The file itself is at fault. It reaches the user as a `ModelError`.

    It isn't one yet, because a branch takes that to mean that only its own runs must fail.
    """


class Report:
    def __init__(self) -> None:
        # A loop's body is converted several times, and each of its places should count once.
        self._places: defaultdict[str, dict[str, None]] = defaultdict(dict)

    def add(self, lack: str, place: str) -> None:
        self._places[lack][place] = None

    def raise_if_any(self) -> None:
        if not self._places:
            return
        lines = ["The model uses what tensorkiln doesn't support:"]
        for lack, places in sorted(self._places.items(), key=lambda item: -len(item[1])):
            count = "once," if len(places) == 1 else f"{len(places)} times, first"
            lines.append(f"  {lack}: {count} at {next(iter(places))}")
        raise UnsupportedError("\n".join(lines))
