"""Lets several threads emit code at once, beside whoever else uses LLVM in this process."""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from typing import Any

from llvmlite.binding import ffi, set_option
from llvmlite.utils import get_library_name

# Strength reduction takes a third of LLVM's time, and the builder has done its hoisting.
# Scheduling and reassociating would reorder a tile that fills the registers, until it spills.
SWITCHES = {"disable-lsr": True, "enable-misched": False, "x86-machine-combiner": False}

_switching = threading.Lock()
_users = 0

# `ffi.lib` takes llvmlite's global lock around every call. This is the same library without it.
_unlocked = ctypes.CDLL(str(files("llvmlite.binding") / get_library_name()))
_emit_to_memory = _unlocked.LLVMPY_TargetMachineEmitToMemory
_emit_to_memory.argtypes = ffi.lib.LLVMPY_TargetMachineEmitToMemory.argtypes
_emit_to_memory.restype = ffi.lib.LLVMPY_TargetMachineEmitToMemory.restype


@contextmanager
def as_written() -> Iterator[None]:
    """The switches are global, so the first thread in sets them, and the last restores them."""
    _count(1)
    try:
        yield
    finally:
        _count(-1)


def _count(change: int) -> None:
    global _users
    with _switching:
        before, _users = _users, _users + change
        for name, wanted in SWITCHES.items() if 0 in (before, _users) else ():
            set_option("", f"-{name}={str(wanted == bool(_users)).lower()}")


def emit(machine: Any, module: Any, *, as_object: bool) -> bytes:
    """Without llvmlite's lock. No other thread may be using the machine or the module's context."""
    with ffi.OutputString() as error:
        buffer = _emit_to_memory(machine, module, as_object, error)
        if not buffer:
            raise RuntimeError(str(error))
    start, size = ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer)
    code = ctypes.string_at(start, size)
    ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
    return code
