"""A worker's connection to the server. Any thread may send."""

import itertools
import os
import select
import signal
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from queue import SimpleQueue
from time import monotonic
from typing import Any

from tensorkiln.serve.python.channel import (
    READ_SIZE,
    Answer,
    Ask,
    Cancel,
    Channel,
    Message,
    Parcel,
    Payload,
    ToWorker,
)
from tensorkiln.serve.python.worker.errors import TritonModelException

MAX_CANCELLATIONS = 1 << 14

_link: "Link | None" = None

MAX_SPIN_SECONDS = 500e-6  # seconds: a few times what the other side needs for a small request
REST_FACTOR = 10  # polling in vain is followed by this many times as long without any


def current() -> "Link":
    if _link is None:
        raise TritonModelException("Only a model's own process can reach the server.")
    return _link


class Link:
    def __init__(self, work: int, notices: int, outgoing: int, theirs: int, own: int) -> None:
        global _link
        _link = self
        self._work, self._notices, self._outgoing = work, notices, outgoing
        # The garbage collector may interrupt any code that holds a lock, so it leaves work here.
        self.chores: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._channel = Channel(own, theirs, ToWorker, lambda: self.chores.put(self._send_receipts))
        self._numbers = itertools.count(1)
        self._listeners: dict[int, Callable[[Any, Payload], None]] = {}
        self._cancelled: dict[int, None] = {}
        self._spin, self._arrivals = SpinWait(), select.poll()
        self._arrivals.register(work, select.POLLIN)
        self.model_file, self.log_level = Path(), 0
        for task in (self._listen, self._do_chores):
            threading.Thread(target=task, name="kiln-link", daemon=True).start()
        os.register_at_fork(after_in_child=self._abandon)

    def work(self) -> Iterator[tuple[Any, Payload]]:
        """Wait for some messages."""
        if self._spin.begin():
            while not self._arrivals.poll(0) and self._spin.go_on():
                pass
        messages = self._read(self._work)
        self._spin.end()
        return messages

    def send(self, message: Message, parcel: Parcel | None = None) -> None:
        if _link is not self:
            current()
        os.write(self._outgoing, self._channel.pack(message, parcel))

    def expect(self, listener: Callable[[Any, Payload], None]) -> int:
        """A number for a question or a call. What comes back is passed to `listener`."""
        self._listeners[number := next(self._numbers)] = listener
        return number

    def forget(self, number: int) -> None:
        self._listeners.pop(number, None)

    def tell(self, method: str, *arguments: Any) -> None:
        self.send(Ask(0, method, list(arguments)))

    def ask(self, method: str, *arguments: Any) -> Any:
        answers: SimpleQueue[Answer] = SimpleQueue()
        number = self.expect(lambda answer, _: answers.put(answer))
        try:
            self.send(Ask(number, method, list(arguments)))
            answer = answers.get()
        finally:
            self.forget(number)
        if answer.error is not None:
            raise TritonModelException(answer.error)
        return answer.value

    def _read(self, pipe: int) -> Iterator[tuple[Any, Payload]]:
        if not (words := os.read(pipe, READ_SIZE)):
            os.killpg(os.getpid(), signal.SIGKILL)  # the server is gone
        return self._channel.unpack(words)

    def _listen(self) -> None:
        try:
            while True:
                self._take_notices()
        finally:
            os._exit(1)  # or calls would wait for ever

    def _take_notices(self) -> None:
        for message, payload in self._read(self._notices):
            if isinstance(message, Cancel):
                self._note_cancellation(message.number)
            elif listener := self._listeners.get(message.number):
                listener(message, payload)

    def _note_cancellation(self, number: int) -> None:
        """A cancellation may overtake its job, or come after its end, so it is kept for a while."""
        self._cancelled[number] = None
        if len(self._cancelled) > MAX_CANCELLATIONS:
            del self._cancelled[next(iter(self._cancelled))]

    def is_cancelled(self, number: int) -> bool:
        return number in self._cancelled

    def _do_chores(self) -> None:
        while True:
            self.chores.get()()

    def _send_receipts(self) -> None:
        if words := self._channel.receipts():
            os.write(self._outgoing, words)

    def _abandon(self) -> None:
        """A forked child mustn't speak for the worker, or hide its death by holding a pipe open."""
        global _link
        if _link is self:
            _link = None
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            for pipe in (self._work, self._notices, self._outgoing):
                os.close(pipe)


class SpinWait:
    """Decides whether to poll for a message, instead of sleeping until it comes.

    Waking an idle core takes as long as a small model does, above all in a virtual machine. So a
    wait polls if the one before was short. Sparse requests never poll, and nor does an idle server.
    """

    def __init__(self) -> None:
        self._start = self._rested = 0.0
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
        self._rested = now + REST_FACTOR * (now - self._start)
        return False

    def end(self) -> None:
        self._was_short = monotonic() - self._start < MAX_SPIN_SECONDS
