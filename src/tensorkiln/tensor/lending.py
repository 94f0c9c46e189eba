"""Lends tensors' memory to a kernel for one launch. Unlike DLPack, that leaves them lazy."""

from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tensorkiln.tensor import modes
from tensorkiln.tensor.core import Core
from tensorkiln.tensor.cuts import Cause, cut_behind
from tensorkiln.tensor.lazy_values import LazyValue
from tensorkiln.tensor.promotion import FLOATS
from tensorkiln.tensor.realization import realize


def memory_of(tensor: Core) -> Any:
    """A view of the tensor's memory as it is now, which is read-only if the tensor is."""
    modes.refuse_in_trace("A tensor's memory")
    with modes.lock:
        realize([tensor._place.storage.current()])
        return tensor._place.lend()


@contextmanager
def lent(tensors: Mapping[str, Core], written: Container[str]) -> Iterator[dict[str, Any]]:
    """Their memory, by name. Those that are `written` get new values, which no gradient passes."""
    with modes.lock:
        cut = None
        if modes.recording.get():
            cut = cut_behind([x._read() for x in tensors.values()], Cause.KERNEL)
        for storage in {x._place.storage for name, x in tensors.items() if name in written}:
            value = LazyValue(storage.type, storage.own_memory())
            value.cut = cut if storage.type.dtype in FLOATS else None
            storage.replace(value)
        yield {name: memory_of(tensor) for name, tensor in tensors.items()}
