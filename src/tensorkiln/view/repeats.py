"""Finds a model's layers: stretches of a sequence that repeat back to back."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

MAX_PERIOD = 512
MIN_HIDDEN = 3  # a fold has a row of its own, so hiding fewer gains too little


class Repeat(NamedTuple):
    start: int
    period: int
    times: int

    @property
    def hidden(self) -> int:
        return self.period * (self.times - 1)


def find_repeats(items: Sequence[Hashable]) -> list[Repeat]:
    """Those that hide the most are taken first, and none overlap. "xababab" gives (1, 2, 3)."""
    numbers: dict[Hashable, int] = {}
    codes = np.array([numbers.setdefault(item, len(numbers)) for item in items])
    runs = []
    for period in range(1, min(len(codes) // 2, MAX_PERIOD) + 1):
        for start, end in _stretches(codes[period:] == codes[:-period], max(period, MIN_HIDDEN)):
            runs.append(Repeat(start, period, (end - start) // period + 1))
    is_free, found = np.ones(len(codes), bool), []
    for start, period, times in sorted(runs, key=lambda run: -run.hidden):
        for first, end in _stretches(is_free[start : start + period * times], 2 * period):
            if (
                repeat := Repeat(start + first, period, (end - first) // period)
            ).hidden >= MIN_HIDDEN:
                is_free[repeat.start : repeat.start + period * repeat.times] = False
                found.append(repeat)
    return sorted(found)


def _stretches(flags: np.ndarray, at_least: int) -> list[list[int]]:
    """The start and the end of each long run of true flags."""
    bounds = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)
    stretches: list[list[int]] = bounds[bounds[:, 1] - bounds[:, 0] >= at_least].tolist()
    return stretches
