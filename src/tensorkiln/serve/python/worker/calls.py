"""The responses to a call that a model makes of another model."""

import contextlib
import threading
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any, Self

from tensorkiln.serve.python.channel import Block, Parcel
from tensorkiln.serve.python.messages import Call, Cancel, Reply
from tensorkiln.serve.python.worker.link import Link, current
from tensorkiln.serve.python.worker.responses import InferenceResponse, from_reply


class Inbox:
    """Is filled by the link's thread. It is apart from the iterator, which can then be dropped."""

    def __init__(self, link: Link) -> None:
        self.responses: list[InferenceResponse] = []
        self.is_complete = False
        self._link, self._lock = link, threading.Lock()
        self._waiters: list[Callable[[], object]] = []

    def receive(self, reply: Reply, block: Block) -> None:
        if reply.is_final:
            self._link.forget(reply.number)
        response = from_reply(reply, block)
        with self._lock:
            self.responses.append(response)
            self.is_complete = reply.is_final
            waiters, self._waiters = self._waiters, []
        for wake in waiters:
            with contextlib.suppress(RuntimeError):  # its event loop has been closed
                wake()

    def _must_wait(self, position: int, wake: Callable[[], object]) -> bool:
        with self._lock:
            if must := position >= len(self.responses) and not self.is_complete:
                self._waiters.append(wake)
            return must

    def has(self, position: int) -> bool:
        """Wait for that response, or for the end."""
        gate = threading.Lock()
        gate.acquire()
        if self._must_wait(position, gate.release):
            gate.acquire()
        return position < len(self.responses)

    async def will_have(self, position: int) -> bool:
        import asyncio

        event, loop = asyncio.Event(), asyncio.get_running_loop()
        if self._must_wait(position, partial(loop.call_soon_threadsafe, event.set)):
            await event.wait()
        return position < len(self.responses)


class ResponseIterator:
    """As in Triton, the last response may be empty, and a finished iterator can be read again."""

    def __init__(self, call: Call, parcel: Parcel) -> None:
        link = current()
        inbox = Inbox(link)
        number = call.job.number = link.expect(inbox.receive)
        try:
            link.send(call, parcel)
        except BaseException:
            link.forget(number)
            raise
        self._link, self._inbox, self._number, self._position = link, inbox, number, 0

    def __iter__(self) -> Self:
        if self._inbox.is_complete and self._position == len(self._inbox.responses):
            self._position = 0
        return self

    def __next__(self) -> InferenceResponse:
        if not self._inbox.has(self._position):
            raise StopIteration
        self._position += 1
        return self._inbox.responses[self._position - 1]

    async def __aiter__(self) -> AsyncIterator[InferenceResponse]:
        while await self._inbox.will_have(self._position):
            yield next(self)

    async def begun(self, whole: bool) -> Any:
        """Wait for the first response, and return it or the `whole` iterator."""
        await self._inbox.will_have(0)
        return self if whole else next(self)

    def cancel(self) -> None:
        self._link.send(Cancel(self._number))

    def __del__(self) -> None:
        """Triton lets a call run on when its responses are dropped, so models may rely on that."""
        if hasattr(self, "_link"):
            self._link.forget(self._number)
