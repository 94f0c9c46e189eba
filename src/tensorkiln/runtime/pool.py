"""The process's one pool of worker threads. What they run is in `compiler/threading.py`."""

import os
import threading

import numpy as np

from tensorkiln.abi import MOST_THREADS, WORKER, Pool, Seat
from tensorkiln.runtime import system
from tensorkiln.runtime.linker import Library


class ThreadPool:
    """Workers start when a run first needs them, and last as long as the process."""

    def __init__(self) -> None:
        self._state = np.zeros(Pool.SEATS + MOST_THREADS * Seat.SIZE + Seat.SIZE, np.int64)
        misalignment = self._state.ctypes.data // 8 % Seat.SIZE
        self._state = self._state[Seat.SIZE - misalignment :]
        self._state[Pool.WAIT : Pool.CLOCK + 1] = system.thread_functions()
        self._code: Library | None = None
        self.address: int = self._state.ctypes.data
        self._start_afresh()
        os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        """A forked child has none of its parent's threads, whatever they were in the middle of."""
        self._lock = threading.Lock()
        self._state[Pool.BUSY] = 0
        self.seats = 1

    def grow(self, seats: int, worker_code: bytes) -> None:
        with self._lock:
            if self._code is None:
                self._code = Library(worker_code, [WORKER])
                # Workers may still be running while Python shuts down.
                system.keep_forever(self)
            while self.seats < seats:
                seat = self._state[Pool.SEATS + self.seats * Seat.SIZE :][: Seat.SIZE]
                seat[:] = 0
                seat[Seat.POOL], seat[Seat.NUMBER] = self.address, self.seats
                system.init_semaphore(seat[Seat.SEMAPHORE :].ctypes.data)
                system.start_thread(self._code.address(WORKER), seat.ctypes.data)
                self.seats += 1


POOL = ThreadPool()
