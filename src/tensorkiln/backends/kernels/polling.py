"""Generated code's calls into the runtime, and the polling that lets a run be stopped.

Python handles signals only while it runs, so the calling thread calls back every so often. Work
burns *fuel*, and the clock is only read when that runs out: a short run never reads it at all.
If the runtime raises, the head is marked, and every thread stops at its next task or poll.
"""

from collections.abc import Iterable
from functools import cache

from tensorkiln import dtypes
from tensorkiln.abi import POLL, Abort, Message, WorkspaceHeader
from tensorkiln.loops import WORDS, Builder, Function, Value, pointer_to
from tensorkiln.symbolic import Dim

CLOCK_MONOTONIC = 1

FUEL = 1 << 20  # in the units of `Schedule.cost`: about a millisecond
# A poll may wait 5 ms for the GIL, which mustn't be a large share of a run.
POLL_NANOSECONDS = 100_000_000


def call_runtime(
    b: Builder, head: Value, number: Value | int, words: Iterable[Value | Dim]
) -> Value:
    """Gives the answer, which is 0 if the runtime has an error to raise."""
    words = [number, 0, *words]
    message = b.local(dtypes.int64, len(words))
    for position, word in enumerate(words):
        b.store(message, position, word)
    b.call(b.load(head, WorkspaceHeader.CALLBACK), message, head)
    return b.load(message, Message.ANSWER)


def nanoseconds(b: Builder, head: Value) -> Value:
    timespec = b.local(dtypes.int64, 2)
    b.call(b.load(head, WorkspaceHeader.CLOCK), CLOCK_MONOTONIC, timespec)
    return b.load(timespec, 0) * 10**9 + b.load(timespec, 1)


def is_aborted(b: Builder, head: Value) -> Value:
    return b.atomic_load(head, WorkspaceHeader.CHECK) < 0


def burn_fuel(b: Builder, head: Value, cost: Value | int) -> None:
    """For the calling thread alone."""
    fuel = b.load(head, WorkspaceHeader.FUEL) - cost
    b.store(head, WorkspaceHeader.FUEL, fuel)
    with b.when(fuel < 0):
        b.call(_poll_function(), head)


class StopPoints:
    """Lets a kernel return from the middle of a task that has no bound on its length.

    Make it outside the kernel's loops, and use it only in the IEEE floating-point mode.
    """

    def __init__(self, b: Builder, head: Value, scratch: Value) -> None:
        self._b, self._arguments = b, (head, scratch)
        self._fuel = b.variable(b.index(FUEL))

    def after(self, cost: Dim) -> None:
        b = self._b
        self._fuel.set(self._fuel.get() - b.index(cost))
        with b.when(self._fuel.get() < 0):
            self._fuel.set(FUEL)
            with b.when(b.call(should_stop_function(), *self._arguments).differs(0)):
                b.return_()


@cache
def should_stop_function() -> Function:
    b = Builder("should_stop")
    b.function.is_cold = True
    head, scratch = b.parameter("head", WORDS), b.parameter("scratch", pointer_to(dtypes.uint8))
    with b.when(b.address(scratch).equals(b.load(head, WorkspaceHeader.CALLERS_SCRATCH))):
        b.call(_poll_function(), head)
    b.return_(b.convert(is_aborted(b, head), dtypes.int64))
    return b.function


@cache
def _poll_function() -> Function:
    b = Builder("poll")
    b.function.is_cold = True
    head = b.parameter("head", WORDS)
    b.store(head, WorkspaceHeader.FUEL, FUEL)
    now, due = nanoseconds(b, head), b.load(head, WorkspaceHeader.NEXT_POLL)
    with b.when((now >= due) & ~is_aborted(b, head)):
        b.store(head, WorkspaceHeader.NEXT_POLL, now + POLL_NANOSECONDS)
        with b.when(due.differs(0)), b.when(call_runtime(b, head, POLL, ()).equals(0)):
            b.atomic_swap(head, WorkspaceHeader.CHECK, Abort.STOPPED)
    return b.function
