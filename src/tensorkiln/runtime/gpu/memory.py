"""Memory on a device, which goes back when its owner is dropped."""

import contextlib
import weakref
from collections import deque
from collections.abc import Callable
from functools import cache

from tensorkiln.errors import KilnError, OutOfMemoryError
from tensorkiln.runtime.gpu.device import Device
from tensorkiln.runtime.output_memory import with_headroom

# Idle memory is kept up to this share of the device's.
MAX_IDLE_SHARE = 1 / 8
# The drivers round a smaller allocation up to this anyway.
MIN_BYTES = 512
# No device has this much, and a size that overflowed could be mistaken for a small one.
MAX_BYTES = 1 << 60


def on_release(owner: object, release: Callable[..., None], *arguments: object) -> None:
    """Release when the owner is dropped. A failed device refuses, and at exit there is no need."""

    def quietly() -> None:
        with contextlib.suppress(KilnError):
            release(*arguments)

    weakref.finalize(owner, quietly).atexit = False


class Allocation:
    """Device memory. Its release waits for the device, so pending kernels may still use it."""

    def __init__(self, device: Device, size: int, purpose: str) -> None:
        self.size = max(size, 1)
        try:
            if size > MAX_BYTES:
                raise OutOfMemoryError
            try:
                self.address = device.allocate(self.size)
            except OutOfMemoryError:
                _idle_on(device).clear()
                self.address = device.allocate(self.size)
        except OutOfMemoryError:
            amount, name = f"{size / 2**30:,.1f} GiB", device.properties.name
            raise OutOfMemoryError(f"can't allocate {amount} on {name} for {purpose}") from None
        self.is_shared = False  # with another library, whose streams we don't know
        on_release(self, device.free, self.address)


class Lease:
    """Memory that is used again, because a driver takes longer to allocate than most kernels run.

    Our own work on it must be over by the time that it is dropped.
    """

    __slots__ = ("_idle", "allocation")

    def __init__(self, device: Device, size: int, purpose: str) -> None:
        self._idle: _FreeList | None = None
        if device.properties.kind == "sim":  # only new memory is poisoned
            self.allocation = Allocation(device, size, purpose)
            return
        idle, size = _idle_on(device), with_headroom(max(size, MIN_BYTES))
        self.allocation = idle.take(size) or Allocation(device, size, purpose)
        self._idle = idle

    def __del__(self) -> None:
        if self._idle:
            self._idle.add(self.allocation)


class _FreeList:
    """Idle allocations. There is no lock: the garbage collector may call `add` at any point."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._by_size: dict[int, deque[Allocation]] = {}

    def add(self, allocation: Allocation) -> None:
        """The sizes that have gone unused for longest make room for the allocation."""
        alike = self._by_size[allocation.size] = self._by_size.pop(allocation.size, deque())
        alike.append(allocation)
        room = MAX_IDLE_SHARE * self._device.properties.memory
        for size, spare in reversed(self._by_size.copy().items()):
            room -= size * len(spare)
            if room < 0 or not spare:
                self._by_size.pop(size, None)

    def take(self, size: int) -> Allocation | None:
        try:
            allocation = self._by_size[size].pop()
        except (KeyError, IndexError):
            return None
        if allocation.is_shared:
            self._device.wait_for_all()
            allocation.is_shared = False
        return allocation

    def clear(self) -> None:
        self._by_size = {}


_idle_on = cache(_FreeList)
