"""Memory that is shared with another library, through DLPack."""

from __future__ import annotations

from typing import Any, Self

from tensorkiln.graph import Type
from tensorkiln.runtime import dlpack
from tensorkiln.runtime.gpu.arguments import layouts
from tensorkiln.runtime.gpu.arrays import DeviceArray
from tensorkiln.runtime.gpu.discovery import open_device
from tensorkiln.runtime.gpu.exchange import dlpack_device
from tensorkiln.tensor import modes, promotion
from tensorkiln.tensor.core import Core
from tensorkiln.tensor.places import Storage
from tensorkiln.tensor.values import Value


class Sharing(Core):
    @classmethod
    def from_dlpack(cls, source: Any) -> Self:
        """A tensor in another library's memory. Each side sees the other's writes at once."""
        if isinstance(source, Core):
            return cls._at(source._place.view(detach=True))
        data: Any = DeviceArray._of(source) or dlpack.from_dlpack(source)
        (array,) = layouts([data])
        with modes.setting(modes.tracing, None):
            storage = Storage(Value(Type(promotion.as_dtype(array.dtype), array.shape), data))
        storage.is_shared, storage.strides = True, array.strides
        storage.is_read_only = not array.flags.writeable
        return cls._at(storage)

    def __dlpack__(self, **options: Any) -> Any:
        modes.refuse_in_trace("A tensor's memory")
        storage = self.realize()._place.storage
        with modes.lock:
            storage.replace(Value(storage.type, storage.own_memory()))
            storage.is_shared = True
        if storage.gpu:
            view = self._place.memory()._view(lambda whole: whole)
            view._is_writable = not self._place.is_read_only
            return view.__dlpack__(**options)
        array = self._place.array().view()
        array.flags.writeable = not self._place.is_read_only
        return dlpack.to_capsule(array, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        gpu = self._place.gpu
        return dlpack_device(open_device(gpu)) if gpu else dlpack.HOST
