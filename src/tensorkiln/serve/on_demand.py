"""Loads a model when it is first asked for, and evicts the least recently used to make room."""

from __future__ import annotations

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Collection
from typing import TYPE_CHECKING

from tensorkiln.serve.protocol import ServeError, Status
from tensorkiln.serve.sequence_batcher import SequenceBatcher

if TYPE_CHECKING:
    from tensorkiln.serve.server import Server

log = logging.getLogger(__name__)

RETRY_INTERVAL = 10  # seconds before a model that failed to load is tried again


class OnDemand:
    """Models load one at a time, so that each finds the memory as the one before left it."""

    def __init__(self, server: Server) -> None:
        self._server, self._limit = server, server.settings.memory_limit
        self._turn = asyncio.Lock()
        self._loads: dict[str, asyncio.Task[ServeError | None]] = {}
        self._waiting: Counter[str] = Counter()
        self._last_use: dict[str, float] = {}
        self._sizes: dict[str, int] = {}  # as last measured, for the next time that each loads
        self._failures: dict[str, tuple[float, ServeError]] = {}

    async def ensure(self, name: str) -> None:
        """When this returns, the model is loaded, and stays so until the caller next awaits."""
        server = self._server
        if name not in server.loaded:
            if name not in server.repository.names():
                return
            if self._waiting[name] >= server.settings.max_queue:
                raise ServeError(f"The queue of '{name}' is full.", Status.UNAVAILABLE)
            if name not in self._loads:
                self._loads[name] = asyncio.create_task(self._load(name))
            self._waiting[name] += 1
            try:
                if error := await asyncio.shield(self._loads[name]):
                    raise ServeError(str(error), error.status)
            finally:
                self._waiting[name] -= 1
        self.note_use(name)

    def note_use(self, name: str) -> None:
        self._last_use[name] = time.monotonic()

    async def _load(self, name: str) -> ServeError | None:
        try:
            retry, failure = self._failures.get(name, (0, None))
            if time.monotonic() < retry:
                return failure
            async with self._turn:
                await self._load_within_limit(name)
        except ServeError as error:
            if error.status is not Status.UNAVAILABLE:
                self._failures[name] = time.monotonic() + RETRY_INTERVAL, error
            return error
        finally:
            del self._loads[name]
        return None

    async def _load_within_limit(self, name: str) -> None:
        """Until a model has been measured, the size of its files stands for its memory."""
        server = self._server
        parts = server.repository.with_steps(name)
        new = [x for x in parts if x not in server.loaded]
        guess = sum(self._sizes.get(x) or server.repository.size(x) for x in new)
        await self._make_room(name, guess, parts)
        await server.ensure_loaded(name)
        self._sizes |= {x: server.loaded[x].resident_bytes for x in new if x in server.loaded}
        try:
            await self._make_room(name, 0, parts)
        except ServeError:
            for part in new:
                await server.evict(part)
            raise

    async def _make_room(self, name: str, needed: int, parts: Collection[str]) -> None:
        server = self._server
        while self._limit:
            sizes = {x: loaded.resident_bytes for x, loaded in server.loaded.items()}
            if sum(sizes.values()) + needed <= self._limit:
                return
            kept = self._with_steps({*parts, *filter(self._must_stay, sizes)})
            if (least := needed + sum(sizes.get(x, 0) for x in kept)) > self._limit:
                raise ServeError(
                    f"There is no room for '{name}': with the models that must stay, it takes "
                    f"{least:,} bytes, and the server's --memory-limit is {self._limit:,}.",
                    Status.UNAVAILABLE,
                )
            # An ensemble goes before its steps. One that has requests finishes them first.
            steps = {step for loaded in server.loaded.values() for step in loaded.entry.steps}
            victim = min(sizes.keys() - kept - steps, key=self._worth)
            if self._waiting[victim]:  # it has just loaded, and its callers are about to wake
                await asyncio.sleep(0)
            else:
                log.info("'%s' is unloaded, to make room for '%s'", victim, name)
                await server.evict(victim)

    def _must_stay(self, name: str) -> bool:
        loaded = self._server.loaded[name]
        backends = (model.backend for model in loaded.versions.values())
        has_sequences = any(isinstance(x, SequenceBatcher) and x.has_sequences for x in backends)
        return has_sequences or bool(loaded.entry.uploads) or self._server.is_wanted(name)

    def _with_steps(self, names: set[str]) -> set[str]:
        loaded = self._server.loaded
        steps = {step for name in names & loaded.keys() for step in loaded[name].entry.steps}
        return names if steps <= names else self._with_steps(names | steps)

    def _worth(self, name: str) -> tuple[bool, float]:
        is_busy = any(model.requests for model in self._server.loaded[name].versions.values())
        return is_busy, self._last_use.get(name, 0)
