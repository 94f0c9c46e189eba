"""Which pages of the key/value cache are whose, and which prefixes they hold."""

import hashlib
import itertools
from array import array
from collections import OrderedDict
from collections.abc import Sequence


def prefix_key(before: bytes, tokens: Sequence[int]) -> bytes:
    """Names a page by all the tokens up to its end. No caller can make two prefixes collide."""
    return hashlib.sha256(before + array("i", tokens).tobytes()).digest()


class Pages:
    """A page is *held* by sequences, or *idle* and still holding a prefix, or free.

    Memory is only used once a page is touched, so fresh pages are the last resort: first come free
    ones, and then the longest idle, if more than `max_idle` are.
    """

    def __init__(self, count: int, max_idle: int) -> None:
        self.count, self._max_idle = count, max_idle
        self._holders: list[int] = []  # for each page that has been touched
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def touched(self) -> int:
        return len(self._holders)

    @property
    def held(self) -> int:
        return len(self._holders) - len(self._free) - len(self._idle)

    @property
    def available(self) -> int:
        return self.count - self.held

    def take(self) -> int:
        """One must be available."""
        if self._free:
            page = self._free.pop()
        elif len(self._idle) > self._max_idle or self.touched == self.count:
            page, _ = self._idle.popitem(last=False)
            del self._by_key[self._keys.pop(page)]
        else:
            page = self.touched
            self._holders.append(0)
        self._holders[page] = 1
        return page

    def share(self, key: bytes) -> int | None:
        """Holds the page of that prefix too, if there is one."""
        if (page := self._by_key.get(key)) is not None:
            self._holders[page] += 1
            self._idle.pop(page, None)
        return page

    def held_of(self, keys: Sequence[bytes]) -> int:
        """How many pages of that prefix others hold, up to the first that is missing."""
        found = itertools.takewhile(self._by_key.__contains__, keys)
        return sum(self._by_key[key] not in self._idle for key in found)

    def publish(self, page: int, key: bytes) -> None:
        """The page is full, and won't be written again."""
        if self._by_key.setdefault(key, page) == page:
            self._keys[page] = key

    def release(self, pages: Sequence[int]) -> None:
        """A sequence's last pages are the first to be evicted, since the others serve without."""
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._keys:
                self._idle[page] = None
            else:
                self._free.append(page)
