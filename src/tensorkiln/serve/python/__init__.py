"""Serves Triton's Python models, with each instance in a process of its own.

    model -> instance -> process  <- channel, over two pools ->  worker/ -> model.py

`model` queues and batches requests. An `instance` keeps one worker alive, and minds its requests.
`process` starts it and carries its `messages`. `services` does what a model asks of the server.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tensorkiln.serve.backend import Backend, Host, Source


async def load_backend(source: Source, host: Host) -> Backend:
    # Workers import this package too, and need nothing of the server.
    from tensorkiln.serve.python.model import PythonModel

    return await PythonModel.load(source, host)
