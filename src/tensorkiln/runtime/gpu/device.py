"""What the runtime needs of a GPU. Addresses, streams and handles are all plain integers."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorkiln.errors import KilnError
from tensorkiln.targets import Target

HARDWARE = ("cuda", "amdgpu")  # the kinds that a machine may have several of

ALIGNMENT = 256  # of every allocation
DEFAULT_STREAM = 0

# A kernel, a grid, a group, bytes of dynamic shared memory, a stream, arguments and extras.
LaunchFunction = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_void_p, *[ctypes.c_uint] * 7, *[ctypes.c_void_p] * 3
)


@dataclass(frozen=True)
class Properties:
    kind: str  # cuda, amdgpu or sim
    number: int  # among those of its kind
    model: str
    architecture: str  # such as sm_90 or gfx1100
    memory: int
    cores: int  # multiprocessors, or compute units

    @property
    def name(self) -> str:
        return f"{self.kind}:{self.number}" if self.kind in HARDWARE else self.kind


class Module(NamedTuple):
    handle: int
    kernels: tuple[int, ...]


class Device(ABC):
    """Any thread may call any method. Work on a stream runs in order, and maybe later.

    A failure raises `DeviceError`, or `OutOfMemoryError`. No size is ever 0.
    """

    properties: Properties
    launcher: int  # the address of a `LaunchFunction`, which gives 0 or a status

    @abstractmethod
    def can_run(self, target: Target) -> bool: ...

    def current(self) -> AbstractContextManager[object]:
        """Lets this thread call `launcher`. Afterwards it has the device that it had before."""
        return nullcontext()

    @abstractmethod
    def error(self, status: int, action: str) -> KilnError:
        """What to raise for a status other than 0. `action` is like "launch 'add'"."""

    @abstractmethod
    def allocate(self, size: int) -> int: ...

    @abstractmethod
    def free(self, address: int) -> None:
        """Wait for all the device's work, and release an allocation."""

    @abstractmethod
    def upload(self, destination: int, source: int, size: int, stream: int) -> None:
        """Copy from the host, whose memory may be used again at once."""

    @abstractmethod
    def download(self, destination: int, source: int, size: int, stream: int) -> None:
        """Copy to the host, and wait for the stream."""

    @abstractmethod
    def copy(self, destination: int, source: int, size: int, stream: int) -> None: ...

    @abstractmethod
    def clear(self, address: int, size: int, stream: int) -> None: ...

    @abstractmethod
    def new_stream(self) -> int:
        """A stream whose work is ordered with no other's."""

    @abstractmethod
    def destroy_stream(self, stream: int) -> None: ...

    @abstractmethod
    def wait(self, stream: int) -> None:
        """Return when the stream's work is done, or raise what went wrong in it."""

    def wait_for_all(self) -> None:
        """`wait` for every stream, other libraries' too."""
        self.wait(DEFAULT_STREAM)

    @abstractmethod
    def load(self, binary: bytes, kernels: Sequence[str]) -> Module: ...

    @abstractmethod
    def unload(self, module: Module) -> None: ...

    def launch(
        self,
        kernel: int,
        grid: Sequence[int],
        group: Sequence[int],
        arguments: Sequence[Any],
        stream: int = DEFAULT_STREAM,
    ) -> None:
        """Start a kernel. Each argument is a ctypes value, and a shape has one to three sizes."""
        pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        sizes = (*grid, 1, 1)[:3] + (*group, 1, 1)[:3]
        self._launch(kernel, *sizes, 0, stream, ctypes.addressof(pointers), 0)

    def _launch(self, kernel: int, *words: int) -> None:
        """Takes what a `LaunchFunction` does, and raises instead of giving a status."""
        with self.current():
            status = LaunchFunction(self.launcher)(kernel, *words)
        if status:
            raise self.error(status, "launch a kernel")


class DriverDevice(Device):
    """A real GPU. HIP mirrors CUDA's driver, so the functions used here differ only in prefix."""

    @abstractmethod
    def _call(self, action: str, name: str, *arguments: object) -> Any:
        """Call the driver's function of that name, after "cu" or "hip", with the device current."""

    def upload(self, destination: int, source: int, size: int, stream: int) -> None:
        self._call("copy", "MemcpyHtoDAsync", destination, source, size, stream)
        self.wait(stream)  # pinned memory would be read later

    def download(self, destination: int, source: int, size: int, stream: int) -> None:
        self._call("copy", "MemcpyDtoHAsync", destination, source, size, stream)
        self.wait(stream)

    def copy(self, destination: int, source: int, size: int, stream: int) -> None:
        self._call("copy", "MemcpyDtoDAsync", destination, source, size, stream)

    def clear(self, address: int, size: int, stream: int) -> None:
        self._call("clear memory", "MemsetD8Async", address, 0, size, stream)

    def destroy_stream(self, stream: int) -> None:
        self._call("destroy a stream", "StreamDestroy", stream)

    def wait(self, stream: int) -> None:
        self._call("finish the work", "StreamSynchronize", stream)

    def unload(self, module: Module) -> None:
        self._call("unload the kernels", "ModuleUnload", module.handle)
