"""Cancels the requests whose clients have gone."""

import asyncio

from tensorkiln.serve.backend import Request
from tensorkiln.serve.http.bodies import Receive

INTERVAL = 0.05


class HangUps:
    """Watching a client costs a task. Requests that come and go between two rounds are spared."""

    def __init__(self) -> None:
        self._unwatched: dict[Request, Receive] = {}
        self._watchers: dict[Request, asyncio.Task[None]] = {}
        self._is_round_due = False

    def add(self, request: Request, receive: Receive) -> None:
        self._unwatched[request] = receive
        if not self._is_round_due:
            self._is_round_due = True
            asyncio.get_running_loop().call_later(INTERVAL, self._start_watching)

    def remove(self, request: Request) -> None:
        if self._unwatched.pop(request, None) is None:
            self._watchers.pop(request).cancel()

    def _start_watching(self) -> None:
        self._is_round_due = False
        while self._unwatched:
            request, receive = self._unwatched.popitem()
            self._watchers[request] = asyncio.create_task(_watch(request, receive))


async def _watch(request: Request, receive: Receive) -> None:
    if (await receive())["type"] == "http.disconnect":
        request.cancel()
