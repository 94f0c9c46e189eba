"""Calls a model's `execute`, and sees that every request gets an answer."""

from __future__ import annotations

import threading
import time
import traceback
from collections.abc import Callable, Coroutine
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from tensorkiln.serve.python.channel import Block, Parcel
from tensorkiln.serve.python.messages import Executed, Job, Reply
from tensorkiln.serve.python.worker.errors import TritonModelException, summary
from tensorkiln.serve.python.worker.link import Link
from tensorkiln.serve.python.worker.requests import InferenceRequest
from tensorkiln.serve.python.worker.responses import InferenceResponseSender
from tensorkiln.serve.python.worker.server import Logger

if TYPE_CHECKING:
    import asyncio

Senders = list[InferenceResponseSender]


class Executor:
    def __init__(self, link: Link, execute: Callable[[Any], Any], is_decoupled: bool) -> None:
        self._link, self._execute, self._is_decoupled = link, execute, is_decoupled
        self._loop: asyncio.AbstractEventLoop | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    def run(self, jobs: list[Job], block: Block) -> None:
        start, link, parcel = time.monotonic_ns(), self._link, Parcel()
        jobs = [job for job in jobs if not self._drop_if_cancelled(job)]
        senders = [InferenceResponseSender(link, job, self._is_decoupled) for job in jobs]
        try:
            requests = [
                InferenceRequest.received(job, block, sender)
                for job, sender in zip(jobs, senders, strict=True)
            ]
            result = self._execute(requests) if requests else None
            if self._is_decoupled and (self._loop or type(result) is CoroutineType):
                result = self._begin(result, senders)
            elif type(result) is CoroutineType:
                result = self.wait_for(result)
            replies = self._replies(result, senders, parcel)
            link.send(Executed(replies, start, time.monotonic_ns()), parcel)
        except BaseException as error:
            link.send(Executed(_failures(error, senders), start, time.monotonic_ns()))

    def _drop_if_cancelled(self, job: Job) -> bool:
        """A job that was sent ahead may have waited here."""
        if is_cancelled := self._link.is_cancelled(job.number):
            self._link.send(Reply(job.number, failure=("The request was cancelled.", "CANCELLED")))
        return is_cancelled

    def _replies(self, result: Any, senders: Senders, parcel: Parcel) -> list[Reply]:
        if result is None:
            return []  # the model answers through the senders
        if self._is_decoupled:
            raise TritonModelException("A decoupled model's execute must return None.")
        if not isinstance(result, list | tuple):
            raise TritonModelException(f"execute must return a list, not {type(result).__name__}.")
        if len(result) != len(senders):
            raise TritonModelException(
                f"execute returned {len(result)} responses to {len(senders)} requests."
            )
        replies = []
        for response, sender in zip(result, senders, strict=True):
            if response is not None:
                try:
                    replies.append(sender.reply(response, parcel, True))
                    sender.is_closed = True
                except Exception as error:
                    replies += _failures(error, [sender])
        return replies

    def wait_for(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        import asyncio

        if self._is_decoupled:
            return asyncio.run_coroutine_threadsafe(coroutine, self._event_loop()).result()
        return self._event_loop().run_until_complete(coroutine)

    def _event_loop(self) -> asyncio.AbstractEventLoop:
        """One loop serves every call, so that a model can keep clients and locks."""
        if self._loop is None:
            import asyncio

            self._loop = asyncio.new_event_loop()
            if self._is_decoupled:
                threading.Thread(target=self._loop.run_forever, daemon=True).start()
        return self._loop

    def _begin(self, result: Any, senders: Senders) -> Any:
        """A decoupled model takes its next batch as soon as `execute` first awaits something."""
        loop, begun = self._event_loop(), threading.Event()
        is_coroutine = type(result) is CoroutineType

        def start() -> None:
            if is_coroutine:
                self._tasks.add(task := loop.create_task(self._finish(result, senders)))
                task.add_done_callback(self._tasks.discard)
            loop.call_soon(begun.set)

        loop.call_soon_threadsafe(start)
        begun.wait()
        return None if is_coroutine else result

    async def _finish(self, execution: Coroutine[Any, Any, Any], senders: Senders) -> None:
        try:
            self._replies(await execution, senders, Parcel())
        except BaseException as error:
            for reply in _failures(error, senders):
                self._link.send(reply)


def _failures(error: BaseException, senders: Senders) -> list[Reply]:
    Logger.log_error("execute failed.\n" + "".join(traceback.format_exception(error)).rstrip())
    return [sender.failure(summary(error)) for sender in senders]
