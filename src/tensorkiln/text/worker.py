"""The thread that runs a model's steps. It exists only while there is work."""

import threading
from collections.abc import Callable


class Worker:
    """`step` says whether it found work. `fail` must end all the work there is, with an error."""

    def __init__(
        self, name: str, step: Callable[[], bool], fail: Callable[[Exception], None]
    ) -> None:
        self._name, self._step, self._fail = name, step, fail
        self._lock = threading.RLock()  # a collection may close it, inside `wake`
        self._thread: threading.Thread | None = None
        self._is_woken = False
        self._closed: Exception | None = None

    def wake(self, add_work: Callable[[], object]) -> None:
        with self._lock:
            if self._closed:
                raise type(self._closed)(*self._closed.args)
            add_work()
            self._is_woken = True
            if not (self._thread and self._thread.is_alive()):  # a forked child has no thread
                self._thread = threading.Thread(target=self._run, name=self._name, daemon=True)
                self._thread.start()

    def close(self, error: Exception) -> None:
        """Returns when the step in flight has ended."""
        with self._lock:
            self._closed, thread = error, self._thread
        if thread and thread is not threading.current_thread():
            thread.join()

    def _run(self) -> None:
        while not self._closed:
            self._is_woken = False
            try:
                if self._step():
                    continue
            except Exception as error:
                self._fail(error)
            with self._lock:
                if not self._is_woken:
                    self._thread = None
                    return
        self._fail(self._closed)
