"""Times functions side by side.

A machine's speed drifts within seconds, so the contenders take turns in short bursts, and are
compared round by round.
"""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import chain, pairwise
from statistics import median

BURST_SECONDS = 0.1
# An engine's threads spin for a while after its last call, and would take cores from the next.
REST_SECONDS = 0.1


@dataclass(frozen=True)
class Timings:
    """The seconds that each call took, burst by burst."""

    bursts: list[list[float]]

    @property
    def calls(self) -> list[float]:
        return list(chain.from_iterable(self.bursts))

    def ratio_to(self, other: "Timings") -> float:
        """Below 1 if this is the faster."""
        rounds = zip(self.bursts, other.bursts, strict=True)
        return median(median(ours) / median(theirs) for ours, theirs in rounds)


def race(contenders: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, Timings]:
    timings = {name: Timings([]) for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            if len(contenders) > 1:
                time.sleep(REST_SECONDS)
            timings[name].bursts.append(_burst(call))
    return timings


def _burst(call: Callable[[], object]) -> list[float]:
    call()  # wakes the threads and fills the caches
    ticks = [time.perf_counter()]
    while ticks[-1] - ticks[0] < BURST_SECONDS:
        call()
        ticks.append(time.perf_counter())
    return [end - start for start, end in pairwise(ticks)]
