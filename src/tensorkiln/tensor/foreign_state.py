"""What other libraries' objects hold. A replay can check that, but can't change it."""

import io
import random
import sys
import weakref
from collections.abc import Iterator, MappingView, MutableMapping, MutableSequence, Set
from contextvars import ContextVar
from queue import Queue, SimpleQueue
from types import MappingProxyType
from typing import Any

import numpy as np


def state_of(thing: Any) -> tuple[Any, ...] | None:
    """Items that stay the same while the object does. None if it has no state that matters."""
    if isinstance(thing, np.ndarray):
        return (thing.shape, None if _is_frozen(thing) else hash(thing.tobytes()))
    if isinstance(thing, bytearray | memoryview):
        return (hash(bytes(thing)),)
    if isinstance(thing, MutableMapping | MappingProxyType):
        return (*thing, *thing.values())
    if isinstance(thing, Set | MutableSequence | MappingView):
        return tuple(thing)  # type: ignore[arg-type]
    if isinstance(thing, Queue):
        return tuple(thing.queue)
    if isinstance(thing, ContextVar):
        return (thing.get(None),)
    if isinstance(thing, weakref.ref):
        return (thing(),)
    if isinstance(thing, random.SystemRandom | SimpleQueue) or _is_iterator(thing):
        return (object(),)  # they don't show where they are, so they are never the same
    if isinstance(thing, random.Random):
        return (hash(thing.getstate()),)
    if isinstance(thing, np.random.Generator):
        return (repr(thing.bit_generator.state),)
    if isinstance(thing, np.random.RandomState):
        return _legacy_state(thing.get_state())
    if (torch := sys.modules.get("torch")) and isinstance(thing, torch.Tensor):
        return state_of(thing.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy())
    return tuple(getattr(thing, "__dict__", {}).values()) or None


def global_generators() -> tuple[Any, ...]:
    """The states behind `random.random()` and `np.random.rand()`."""
    return random.getstate(), _legacy_state(np.random.get_state())


def _legacy_state(state: Any) -> tuple[Any, ...]:
    parts = [repr(state)] if isinstance(state, dict) else state
    return tuple(x.tobytes() if isinstance(x, np.ndarray) else x for x in parts)


def _is_iterator(thing: Any) -> bool:
    is_log = isinstance(thing, io.IOBase) and (thing.closed or thing.writable())
    return isinstance(thing, Iterator) and not is_log


def _is_frozen(array: Any) -> bool:
    while isinstance(array, np.ndarray) and not array.flags.writeable:
        array = array.base
    return not isinstance(array, np.ndarray | bytearray)
