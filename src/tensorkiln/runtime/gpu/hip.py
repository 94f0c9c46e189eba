"""AMD's GPUs, through the HIP library."""

import ctypes
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import c_int, c_size_t, c_void_p
from typing import Any

from tensorkiln.errors import DeviceError, KilnError, OutOfMemoryError
from tensorkiln.runtime.gpu.device import Device, Module, Properties
from tensorkiln.runtime.gpu.hip_library import (
    CONSTANTS,
    MAX_PROPERTY_BYTES,
    NAME_BYTES,
    load_library,
)
from tensorkiln.targets import Target


def find_devices() -> list["HipDevice"]:
    hip, count = load_library(), c_int()
    status = hip.hipGetDeviceCount(count)
    if status not in (0, CONSTANTS["hipErrorNoDevice"], CONSTANTS["hipErrorInvalidDevice"]):
        raise _error(hip, status, "count AMD's GPUs")
    if status or not count.value:
        raise DeviceError(
            "HIP finds no AMD GPU. It needs the amdgpu driver, and the right to open /dev/kfd."
        )
    return [HipDevice(hip, number) for number in range(count.value)]


def _error(hip: ctypes.CDLL, status: int, action: str) -> KilnError:
    hip.hipGetLastError()  # or another library would take it for its own
    kind = OutOfMemoryError if status == CONSTANTS["hipErrorOutOfMemory"] else DeviceError
    return kind(f"can't {action}: {hip.hipGetErrorString(status).decode()} (HIP error {status})")


class HipDevice(Device):
    def __init__(self, hip: ctypes.CDLL, number: int) -> None:
        self._hip, self._number = hip, number
        name, memory, cores = ctypes.create_string_buffer(NAME_BYTES), c_size_t(), c_int()
        record = ctypes.create_string_buffer(MAX_PROPERTY_BYTES)
        attribute = CONSTANTS["hipDeviceAttributeMultiprocessorCount"]
        self._check(hip.hipDeviceGetName(name, NAME_BYTES, number), "read the name")
        self._check(hip.hipDeviceTotalMem(memory, number), "measure the memory")
        self._check(hip.hipDeviceGetAttribute(cores, attribute, number), "count the cores")
        self._check(hip.hipGetDeviceProperties(record, number), "read the properties")
        # Its only other text is like "gfx942:sramecc+:xnack-", wherever this release puts that.
        found = re.search(rb"gfx[0-9a-f]{3,}", record.raw[NAME_BYTES:])
        architecture = found[0].decode() if found else "unknown"
        self.properties = Properties(
            "amdgpu", number, name.value.decode(), architecture, memory.value, cores.value
        )
        self.launcher = ctypes.cast(hip.hipModuleLaunchKernel, c_void_p).value or 0
        self._binaries: dict[Module, bytes] = {}

    def can_run(self, target: Target) -> bool:
        return target.kind == "amdgpu" and target.cpu == self.properties.architecture

    @contextmanager
    def current(self) -> Iterator[None]:
        self._check(self._hip.hipGetDevice(before := c_int()), "begin")
        self._check(self._hip.hipSetDevice(self._number), "begin")
        try:
            yield
        finally:
            self._hip.hipSetDevice(before)

    def error(self, status: int, action: str) -> KilnError:
        return _error(self._hip, status, f"{action} on amdgpu:{self._number}")

    def _check(self, status: int, action: str) -> None:
        if status:
            raise self.error(status, action)

    def _call(self, action: str, function: Any, *arguments: object) -> None:
        with self.current():
            self._check(function(*arguments), action)

    def _make(self, action: str, function: Any, *arguments: object) -> int:
        self._call(action, function, result := c_void_p(), *arguments)
        return result.value or 0

    def allocate(self, size: int) -> int:
        return self._make("allocate memory", self._hip.hipMalloc, size)

    def free(self, address: int) -> None:
        self._call("free memory", self._hip.hipFree, address)  # it waits for the device itself

    def upload(self, destination: int, source: int, size: int, stream: int) -> None:
        self._call("copy", self._hip.hipMemcpyHtoDAsync, destination, source, size, stream)
        self.wait(stream)  # pinned memory would be read later

    def download(self, destination: int, source: int, size: int, stream: int) -> None:
        self._call("copy", self._hip.hipMemcpyDtoHAsync, destination, source, size, stream)
        self.wait(stream)

    def copy(self, destination: int, source: int, size: int, stream: int) -> None:
        self._call("copy", self._hip.hipMemcpyDtoDAsync, destination, source, size, stream)

    def clear(self, address: int, size: int, stream: int) -> None:
        self._call("clear memory", self._hip.hipMemsetD8Async, address, 0, size, stream)

    def new_stream(self) -> int:
        flags = CONSTANTS["hipStreamNonBlocking"]
        return self._make("make a stream", self._hip.hipStreamCreateWithFlags, flags)

    def destroy_stream(self, stream: int) -> None:
        self._call("destroy a stream", self._hip.hipStreamDestroy, stream)

    def wait(self, stream: int) -> None:
        self._call("finish the work", self._hip.hipStreamSynchronize, stream)

    def wait_for_all(self) -> None:
        self._call("finish the work", self._hip.hipDeviceSynchronize)

    def load(self, binary: bytes, kernels: Sequence[str]) -> Module:
        module = self._make("load the kernels", self._hip.hipModuleLoadData, binary)
        find = self._hip.hipModuleGetFunction
        handles = (self._make(f"find '{name}'", find, module, name.encode()) for name in kernels)
        loaded = Module(module, tuple(handles))
        self._binaries[loaded] = binary  # HIP keeps a pointer to it
        return loaded

    def unload(self, module: Module) -> None:
        self._call("unload the kernels", self._hip.hipModuleUnload, module.handle)
        self._binaries.pop(module, None)
