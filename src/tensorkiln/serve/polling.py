"""Follows a repository as it changes: loads what is new, reloads, and unloads what is gone."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from typing import TYPE_CHECKING

from tensorkiln.serve.protocol import ServeError

if TYPE_CHECKING:
    from tensorkiln.serve.server import Server

log = logging.getLogger(__name__)


async def poll(server: Server, interval: float, settled: dict[str, int]) -> None:
    """`settled` has the fingerprints of the models as they were when they last loaded.

    A change counts once two polls in a row agree on it, so that a copy in progress is left alone.
    """
    previous = dict(settled)
    while True:
        await asyncio.sleep(interval)
        try:
            found = await asyncio.to_thread(server.repository.fingerprints)
        except OSError as error:
            log.error("The repository can't be read, so the models stay as they are: %s", error)
            continue
        for name in sorted(found.keys() | settled.keys()):
            if settled.get(name) != found.get(name) == previous.get(name):
                with contextlib.suppress(ServeError):  # it has been logged
                    await (server.refresh(name) if name in found else server.forget(name))
                if name in found:
                    settled[name] = found[name]
                else:
                    del settled[name]
        previous = found
