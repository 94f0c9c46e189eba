"""When the server and a worker poll for each other's messages."""

import os
from time import monotonic

MAX_SPIN_SECONDS = 500e-6  # seconds: a few times what the other side needs for a small request
REST_FACTOR = 10  # polling in vain is followed by this many times as long without any


class SpinWait:
    """Decides whether to poll for a message, instead of sleeping until it comes.

    Waking an idle core takes as long as a small model does, above all in a virtual machine. So a
    wait polls if the one before was short. Sparse requests never poll, and nor does an idle server.
    """

    _rested = 0.0  # for the whole process, or a server would lose a share for each of its workers

    def __init__(self) -> None:
        self._start = 0.0
        self._was_short = False

    def begin(self) -> bool:
        """A wait begins. Should it poll?"""
        self._start = monotonic()
        return self._was_short and self._start >= self._rested

    def go_on(self) -> bool:
        """Nothing has come yet. Should it poll again?"""
        os.sched_yield()  # the sender may need this very core
        now = monotonic()
        if now - self._start < MAX_SPIN_SECONDS:
            return True
        SpinWait._rested = now + REST_FACTOR * (now - self._start)
        return False

    def end(self) -> None:
        self._was_short = monotonic() - self._start < MAX_SPIN_SECONDS
