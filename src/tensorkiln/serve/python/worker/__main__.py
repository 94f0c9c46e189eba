"""A model's life in its worker: imported, completed, initialized, executed and finalized.

The arguments are the instance's name, for `ps` to show, and the descriptors that the server passed.
"""

from __future__ import annotations

import faulthandler
import fcntl
import importlib.util
import io
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Coroutine
from itertools import repeat
from pathlib import Path
from types import CoroutineType, ModuleType
from typing import TYPE_CHECKING, Any

from tensorkiln.serve.python.channel import (
    Answer,
    Ask,
    Execute,
    Executed,
    Job,
    Parcel,
    Payload,
    Reply,
)
from tensorkiln.serve.python.worker.config_utils import ModelConfig
from tensorkiln.serve.python.worker.errors import TritonModelException, summary
from tensorkiln.serve.python.worker.link import Link
from tensorkiln.serve.python.worker.requests import InferenceRequest, InferenceResponseSender
from tensorkiln.serve.python.worker.server_api import Logger

READINESS_INTERVAL = 0.5  # seconds between calls of a model's `is_ready`

if TYPE_CHECKING:
    import asyncio

Senders = list[InferenceResponseSender]


class Worker:
    """The server asks for the steps by their methods' names."""

    def __init__(self, link: Link) -> None:
        self._link, self._is_finalized = link, False

    def serve(self) -> None:
        while not self._is_finalized:
            self._take_work()  # a function of its own, so that no input outlives it

    def _take_work(self) -> None:
        for message, payload in self._link.work():
            if type(message) is Execute:
                self._executor.run(message.jobs, payload)
            else:
                self._link.send(self._answer(message))

    def _answer(self, ask: Ask) -> Answer:
        try:
            return Answer(ask.number, getattr(self, ask.method)(*ask.arguments))
        except BaseException as error:
            Logger.log_error("".join(traceback.format_exception(error)).rstrip())
            return Answer(ask.number, error=summary(error))

    def import_model(self, path: str, log_level: int) -> None:
        """As in Triton, it is "1.model", and can import from its folder and from the one above."""
        file = Path(path)
        self._link.model_file, self._link.log_level = file, log_level
        sys.path.insert(0, str(Path(__file__).with_name("importable")))
        sys.path += [str(file.parent), str(file.parent.parent)]
        # A version's folder is named by a number, which no module has. A lone file's may be "json".
        name = file.parent.name if file.parent.name.isdigit() else "1"
        package = sys.modules[name] = ModuleType(name)
        package.__path__ = [str(file.parent)]
        spec = importlib.util.spec_from_file_location(f"{name}.{file.stem}", file)
        if spec is None:
            raise TritonModelException(f"The name of a Python model must end in .py: {file.name}")
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        # From the source: cached bytecode would hide an edit made within the same second.
        exec(compile(file.read_bytes(), path, "exec", dont_inherit=True), vars(module))
        if not hasattr(module, "TritonPythonModel"):
            raise TritonModelException(f"{file.name} has no class named TritonPythonModel.")
        self._class = module.TritonPythonModel

    def complete_config(self, given: str) -> str | None:
        if not hasattr(self._class, "auto_complete_config"):
            return None
        config = self._class.auto_complete_config(ModelConfig(given))
        if not isinstance(config, ModelConfig):
            raise TritonModelException("auto_complete_config must return the config it was given.")
        return str(config)

    def initialize(self, arguments: dict[str, str], is_decoupled: bool) -> None:
        model = self._model = self._class()
        if not hasattr(model, "execute"):
            raise TritonModelException("TritonPythonModel has no method named execute.")
        self._executor = Executor(self._link, lambda batch: model.execute(batch), is_decoupled)
        if hasattr(model, "initialize"):
            self._completed(model.initialize(arguments))
        if callable(getattr(model, "is_ready", None)):
            self._link.tell("set_model_ready", is_ready := self._is_ready())
            threading.Thread(target=self._watch, args=[is_ready], daemon=True).start()

    def finalize(self) -> None:
        self._is_finalized = True
        if hasattr(self._model, "finalize"):
            self._completed(self._model.finalize())

    def _completed(self, result: Any) -> Any:
        return self._executor.wait_for(result) if type(result) is CoroutineType else result

    def _is_ready(self) -> bool:
        try:
            result = self._model.is_ready()
            if type(result) is CoroutineType:
                import asyncio

                result = asyncio.run(result)
            return bool(result)
        except Exception as error:
            Logger.log_verbose(f"is_ready failed: {summary(error)}")
            return False

    def _watch(self, was_ready: bool) -> None:
        while True:
            time.sleep(READINESS_INTERVAL)
            if self._is_finalized:
                return
            if (is_ready := self._is_ready()) != was_ready:
                self._link.tell("set_model_ready", was_ready := is_ready)


class Executor:
    """Calls a model's `execute`, and sees that every request gets an answer."""

    def __init__(self, link: Link, execute: Callable[[Any], Any], is_decoupled: bool) -> None:
        self._link, self._execute, self._is_decoupled = link, execute, is_decoupled
        self._loop: asyncio.AbstractEventLoop | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    def run(self, jobs: list[Job], payload: Payload) -> None:
        start, link, parcel = time.monotonic_ns(), self._link, Parcel()
        senders: Senders = []
        try:
            taken = []
            for job in jobs:
                if link.is_cancelled(job.number):  # it was sent ahead, and has waited here
                    link.send(
                        Reply(job.number, failure=("The request was cancelled.", "CANCELLED"))
                    )
                else:
                    senders.append(InferenceResponseSender(link, job, self._is_decoupled))
                    taken.append(job)
            requests = list(map(InferenceRequest.received, taken, repeat(payload), senders))
            result = self._execute(requests) if requests else None
            if self._is_decoupled and (self._loop or type(result) is CoroutineType):
                result = self._begin(result, senders)
            elif type(result) is CoroutineType:
                result = self.wait_for(result)
            replies = self._replies(result, senders, parcel)
            link.send(Executed(replies, start, time.monotonic_ns()), parcel)
        except BaseException as error:
            link.send(Executed(_failures(error, senders), start, time.monotonic_ns()))

    def _replies(self, result: Any, senders: Senders, parcel: Parcel) -> list[Reply]:
        if result is None:
            return []  # the model answers through the senders
        if self._is_decoupled:
            raise TritonModelException("A decoupled model's execute must return None.")
        if not isinstance(result, (list, tuple)):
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


def die_with(lifeline: int) -> None:
    """Have the kernel kill this process group when the other end of an idle pipe closes.

    That needs no Python to run, so it ends a worker that is stuck in native code, and its children.
    """
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def main() -> None:
    descriptors = [int(argument) for argument in sys.argv[2:]]
    work, notices, lifeline, outgoing, theirs, own = descriptors
    del sys.argv[1:]  # a model may parse them
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    die_with(lifeline)
    # systemd sends this to every process of a service, and the server needs its workers to drain.
    signal.signal(signal.SIGTERM, lambda *_: None)
    if sys.stderr:
        faulthandler.enable()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    Worker(Link(work, notices, outgoing, theirs, own)).serve()


if __name__ == "__main__":
    main()
