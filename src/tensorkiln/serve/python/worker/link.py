"""A worker's connection to the server. Any thread may send."""

import itertools
import os
import select
import signal
import threading
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any
from weakref import WeakValueDictionary

from tensorkiln.serve.flow_control import MAX_UNACKNOWLEDGED_BYTES, RESPONSE_OVERHEAD_BYTES
from tensorkiln.serve.python.channel import (
    READ_SIZE,
    Acknowledge,
    Answer,
    Ask,
    Cancel,
    Channel,
    Message,
    Parcel,
    Payload,
    ToWorker,
)
from tensorkiln.serve.python.spin_wait import SpinWait
from tensorkiln.serve.python.worker.errors import TritonModelException

MAX_CANCELLATIONS = 1 << 14

_link: "Link | None" = None


def current() -> "Link":
    if _link is None:
        raise TritonModelException("Only a model's own process can reach the server.")
    return _link


class Link:
    def __init__(self, work: int, notices: int, outgoing: int, theirs: int, own: int) -> None:
        global _link
        _link = self
        self._work, self._notices, self._outgoing = work, notices, outgoing
        self._unread = {work: bytearray(), notices: bytearray()}
        # The garbage collector may interrupt any code that holds a lock, so it leaves work here.
        self.chores: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._channel = Channel(own, theirs, ToWorker, lambda: self.chores.put(self._send_receipts))
        self._numbers = itertools.count(1)
        self._listeners: dict[int, Callable[[Any, Payload], None]] = {}
        self._cancelled: dict[int, None] = {}
        self._streams: WeakValueDictionary[int, Stream] = WeakValueDictionary()  # by the job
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

    def stream(self, number: int) -> "Stream":
        stream = self._streams[number] = Stream(partial(self.is_cancelled, number))
        return stream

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
        unread = self._unread[pipe]
        unread += words
        return self._channel.unpack(unread)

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
                self._make_room(message.number, 0)
            elif isinstance(message, Acknowledge):
                self._make_room(message.number, message.size)
            elif listener := self._listeners.get(message.number):
                listener(message, payload)

    def _make_room(self, number: int, size: int) -> None:
        if stream := self._streams.get(number):
            stream.acknowledge(size)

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


class Stream:
    """Keeps a decoupled model from running far ahead of one request's client."""

    def __init__(self, is_cancelled: Callable[[], bool]) -> None:
        self._is_cancelled, self._changed = is_cancelled, threading.Condition()
        self._unacknowledged = 0

    def reserve(self, size: int) -> None:
        """Wait until the client has room for another response, or has gone."""
        with self._changed:
            while self._unacknowledged >= MAX_UNACKNOWLEDGED_BYTES and not self._is_cancelled():
                self._changed.wait()
            self._unacknowledged += size + RESPONSE_OVERHEAD_BYTES

    def acknowledge(self, size: int) -> None:
        with self._changed:
            self._unacknowledged -= size
            self._changed.notify_all()
