"""Collects everything that a model needs and we lack, so that the user hears of it all at once."""

from collections import defaultdict

from tensorkiln.errors import UnsupportedError


class Report:
    def __init__(self) -> None:
        self._places: defaultdict[str, list[str]] = defaultdict(list)

    def add(self, lack: str, place: str) -> None:
        self._places[lack].append(place)

    def raise_if_any(self) -> None:
        if not self._places:
            return
        lines = ["The model uses what tensorkiln doesn't support:"]
        for lack, places in sorted(self._places.items(), key=lambda item: -len(item[1])):
            count = "once," if len(places) == 1 else f"{len(places)} times, first"
            lines.append(f"  {lack}: {count} at {places[0]}")
        raise UnsupportedError("\n".join(lines))
