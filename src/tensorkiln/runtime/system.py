"""Everything that depends on the operating system. Linux is the one that is supported."""

import contextlib
import ctypes
import math
import mmap
import os
import signal
from pathlib import Path

import numpy as np

from tensorkiln.errors import DeviceError, OutOfMemoryError

HUGE_PAGE = 2 << 20

_libc = ctypes.CDLL(None)


def usable_cores() -> int:
    """The cores that this process may run on, within its container's quota."""
    return max(1, math.ceil(min([len(os.sched_getaffinity(0)), *_core_quotas()])))


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _core_quotas(
    root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> list[float]:
    """The quota of this process's control group and of each above it, in cgroup v2 or v1."""
    quotas = []
    for line in _read(membership).splitlines():
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for folder in (root / controllers / part for part in (group, *group.parents)):
            v1 = (folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us")
            limit = (_read(folder / "cpu.max") or " ".join(map(_read, v1))).split()
            if len(limit) == 2 and limit[0].isdigit():
                quotas.append(int(limit[0]) / int(limit[1]))
    return quotas


def cache_bytes(level: int) -> int | None:
    """The size of a core's data cache at that level, if the system tells."""
    for folder in sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*")):
        holds_data = _read(folder / "type").strip() != "Instruction"
        size = _read(folder / "size").strip()
        if holds_data and _read(folder / "level").strip() == str(level) and size.endswith("K"):
            return int(size[:-1]) * 1024
    return None


def total_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE


def allocate(size: int, purpose: str) -> mmap.mmap:
    """Zeroed pages, which go back to the system as soon as the result is dropped."""
    # Linux may promise more than it has, and kill the process when the pages are touched.
    if size <= total_memory():
        length = -(-size // HUGE_PAGE) * HUGE_PAGE if size >= HUGE_PAGE // 2 else max(size, 1)
        with contextlib.suppress(OSError, MemoryError):
            memory = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with contextlib.suppress(OSError):
                memory.madvise(mmap.MADV_HUGEPAGE)
            return memory
    raise OutOfMemoryError(f"can't allocate {size / 2**30:,.1f} GiB for {purpose}")


def address_of(memory: mmap.mmap) -> int:
    return np.frombuffer(memory, np.uint8).ctypes.data


def forget_file_pages(mapping: mmap.mmap, start: int, length: int) -> None:
    """Stop counting part of a read-only mapping as in use. It is read again if it is touched."""
    first = start - start % mmap.PAGESIZE
    with contextlib.suppress(OSError, ValueError):
        mapping.madvise(mmap.MADV_DONTNEED, first, start + length - first)


def thread_functions() -> tuple[int, ...]:
    """The addresses of `wait(semaphore)`, `post(semaphore)`, `yield()` and `clock(id, out)`."""
    functions = (_libc.sem_wait, _libc.sem_post, _libc.sched_yield, _libc.clock_gettime)
    return tuple(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions)


def init_semaphore(address: int) -> None:
    _libc.sem_init(ctypes.c_void_p(address), 0, 0)


def start_thread(function: int, argument: int) -> None:
    """Run native code on a thread that Python doesn't know of, and that takes no signals."""
    thread = ctypes.c_ulong()
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        error = _libc.pthread_create(
            ctypes.byref(thread), None, ctypes.c_void_p(function), ctypes.c_void_p(argument)
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    if error:
        raise DeviceError(f"can't start a worker thread: {os.strerror(error)}")
    _libc.pthread_detach(thread)


def keep_forever(thing: object) -> None:
    """Keep an object from being freed, even as the interpreter exits."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
