"""The choice of which waiting requests start together, and when. It has no threads or clock."""

from collections import OrderedDict
from collections.abc import Collection, Hashable, Iterator
from typing import Generic, Protocol, TypeVar


class Waiting(Protocol):
    """A request. It may share a batch with others that have the same `key`, unless that is None."""

    rows: int
    key: Hashable
    arrival: float
    priority: int  # lower goes first


R = TypeVar("R", bound=Waiting)


class Backlog(Generic[R]):
    """First come, first served within a priority. A full batch needn't wait for one that fills.

    A batch has at most `max_batch` rows, unless it is a single request. It also counts as full at
    a `preferred` number of rows, and is cut back to the greatest such number that it reaches.
    """

    def __init__(
        self, max_batch: int | None, max_wait: float, preferred: Collection[int] = ()
    ) -> None:
        self._max_batch, self._max_wait = max_batch or 0, max_wait
        self._preferred = {rows for rows in preferred if 0 < rows <= self._max_batch}
        self._enough = min(self._preferred, default=self._max_batch)
        self._plenty = max(self._preferred, default=self._max_batch)
        self.clear()

    def clear(self) -> None:
        self._waiting: OrderedDict[R, None] = OrderedDict()
        self._rows: dict[Hashable, int] = {}  # waiting, by key. It steers only when batches start.

    def __len__(self) -> int:
        return len(self._waiting)

    def __iter__(self) -> Iterator[R]:
        return iter(self._waiting)

    def __contains__(self, request: R) -> bool:
        return request in self._waiting

    def add(self, request: R) -> bool:
        """Returns whether the request's batch may be full."""
        if not self._max_batch:
            request.key = None
        key = request.key
        rows = self._rows[key] = self._rows.get(key, 0) + request.rows
        self._waiting[request] = None
        if request.priority:
            for later in [x for x in self._waiting if x.priority > request.priority]:
                self._waiting.move_to_end(later)
        return key is None or rows >= self._enough

    def remove(self, request: R) -> None:
        del self._waiting[request]
        if (rows := self._rows.pop(request.key, 0) - request.rows) > 0:
            self._rows[request.key] = rows

    def patience(self, now: float) -> float:
        """How much longer the first request may wait for company."""
        return next(iter(self._waiting)).arrival + self._max_wait - now

    def oldest_batch(self) -> list[R]:
        return self._first_with(next(iter(self._waiting)).key)

    def full_batch(self) -> list[R]:
        """The requests of a full batch, or none if no batch is full."""
        for key, rows in list(self._rows.items()):
            if (key is None or rows >= self._enough) and (batch := self._first_with(key)):
                is_full = key is None or rows >= self._plenty
                if is_full or sum(request.rows for request in batch) in self._preferred:
                    return batch
        return []

    def _first_with(self, key: Hashable) -> list[R]:
        chosen: list[R] = []
        rows = cut = 0
        for request in self._waiting:
            if request.key == key:
                if chosen and rows + request.rows > self._max_batch:
                    break
                chosen.append(request)
                rows += request.rows
                if rows in self._preferred:
                    cut = len(chosen)
                if key is None or rows >= min(self._plenty, self._rows.get(key, 0)):
                    break
        if not chosen:  # an interrupted `add` counted rows that never came
            self._rows.pop(key, None)
        return chosen[:cut] if cut else chosen
