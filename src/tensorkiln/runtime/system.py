"""Everything that depends on the operating system. Linux is the one that is supported."""

import contextlib
import ctypes
import fcntl
import math
import mmap
import os
import platform
import signal
from collections.abc import Callable, Collection, Iterator
from functools import cache
from pathlib import Path

import numpy as np

from tensorkiln.errors import DeviceError, OutOfMemoryError

HUGE_PAGE = 2 << 20

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")

AT_HWCAP, AT_HWCAP2 = 16, 26

# LLVM may turn an instruction that the target lacks into a call of a function from one of these.
C_LIBRARIES = (None, "libm.so.6", "libgcc_s.so.1")

_libc = ctypes.CDLL(None, use_errno=True)


def architecture() -> str:
    return os.uname().machine


def hardware_capabilities() -> tuple[int, ...]:
    """The bit masks in which the kernel lists an Arm processor's features."""
    _libc.getauxval.restype = ctypes.c_ulong
    return tuple(_libc.getauxval(ctypes.c_ulong(key)) for key in (AT_HWCAP, AT_HWCAP2))


def usable_cores() -> int:
    """The cores that this process may run on, within its container's quota."""
    return max(1, math.ceil(min([len(os.sched_getaffinity(0)), *_core_quotas()])))


def allowed_cores() -> tuple[int, ...]:
    return tuple(sorted(os.sched_getaffinity(0)))


def processor_name() -> str:
    fields = (line.partition(":") for line in _read(Path("/proc/cpuinfo")).splitlines())
    names = (value.strip() for key, _, value in fields if key.strip() == "model name")
    return next(names, platform.machine())


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _control_groups(root: Path, membership: Path) -> Iterator[Path]:
    """The folders of this process's control group and of each above it, in cgroup v2 or v1."""
    for line in _read(membership).splitlines():
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        yield from (root / controllers / part for part in (group, *group.parents))


def _core_quotas(root: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> list[float]:
    quotas = []
    for folder in _control_groups(root, membership):
        v1 = (folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us")
        limit = (_read(folder / "cpu.max") or " ".join(map(_read, v1))).split()
        if len(limit) == 2 and limit[0].isdigit():
            quotas.append(int(limit[0]) / int(limit[1]))
    return quotas


def usable_memory(root: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    """The machine's memory, or its container's limit if that is less."""
    limits = (
        _read(folder / name).strip()
        for folder in _control_groups(root, membership)
        for name in ("memory.max", "memory.limit_in_bytes")
    )
    return min([total_memory(), *(int(limit) for limit in limits if limit.isdigit())])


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


def resident_memory(pid: int) -> int:
    """The bytes that a process has in memory, or 0 if it is gone."""
    pages = _read(Path(f"/proc/{pid}/statm")).split()
    return int(pages[1]) * mmap.PAGESIZE if pages else 0


def allocate(size: int, purpose: str) -> mmap.mmap:
    """Zeroed pages, which go back to the system as soon as the result is dropped."""
    # Linux may promise more than it has, and kill the process when the pages are touched.
    if size < HUGE_PAGE or size <= usable_memory():
        length = -(-size // HUGE_PAGE) * HUGE_PAGE if size >= HUGE_PAGE // 2 else max(size, 1)
        with contextlib.suppress(OSError, MemoryError):
            memory = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with contextlib.suppress(OSError):
                memory.madvise(mmap.MADV_HUGEPAGE)
            return memory
    raise OutOfMemoryError(f"can't allocate {size / 2**30:,.1f} GiB for {purpose}")


def reserve(size: int, purpose: str) -> mmap.mmap:
    """As `allocate`, for memory that is touched here and there, where huge pages would waste."""
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, MemoryError):
        raise OutOfMemoryError(f"can't reserve {size / 2**30:,.1f} GiB for {purpose}") from None
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return memory


def address_of(memory: mmap.mmap | memoryview) -> int:
    return np.frombuffer(memory, np.uint8).ctypes.data


def load_code(size: int, code_at: Callable[[int], bytes | bytearray]) -> mmap.mmap:
    """Pages that can be run but not written. `code_at` gives their content, told their address.

    Linux brings an Arm processor's instruction cache up to date when a page first becomes code.
    """
    memory = allocate(size, "code")
    address = address_of(memory)
    memory[:size] = code_at(address)
    protection = mmap.PROT_READ | mmap.PROT_EXEC
    if _libc.mprotect(ctypes.c_void_p(address), ctypes.c_size_t(len(memory)), protection):
        raise DeviceError(f"this process may not run new code: {os.strerror(ctypes.get_errno())}")
    return memory


def c_function(name: str) -> int:
    for library in C_LIBRARIES:
        with contextlib.suppress(OSError, AttributeError):
            return ctypes.cast(ctypes.CDLL(library)[name], ctypes.c_void_p).value or 0
    raise DeviceError(f"compiled code can't be loaded here: no library has '{name}'")


def map_file(descriptor: int) -> mmap.mmap:
    """Read-only pages, which every process that maps the file shares."""
    mapping = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
    with contextlib.suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


def open_unnamed(folder: Path) -> int | None:
    """A new file that vanishes with this process until it is given a name, where that can be."""
    with contextlib.suppress(OSError):
        if os.path.isdir("/proc/self/fd"):
            return os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666)
    return None


def shared_file(name: str) -> int:
    """Memory that has no path and no size limit, and is gone once no process holds it.

    A Python that was built for an old C library, as conda-forge's and uv's are, has neither
    `os.memfd_create` nor these constants.
    """
    close_on_exec, allow_sealing, add_seals, seal_shrink = 1, 2, 1033, 2
    descriptor: int = _libc.memfd_create(name.encode(), close_on_exec | allow_sealing)
    if descriptor < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    # If one process could shrink the file, the other would crash on touching what was cut off.
    fcntl.fcntl(descriptor, add_seals, seal_shrink)
    return descriptor


def give_name(descriptor: int, path: Path) -> None:
    # Python asks for the link to be followed only if it is also given a descriptor.
    os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor, follow_symlinks=True)


@contextlib.contextmanager
def locked(descriptor: int) -> Iterator[None]:
    """Excludes other openers of the file, unless its file system has no locks."""
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # closing isn't enough: a child may have been forked
            fcntl.flock(descriptor, fcntl.LOCK_UN)


def forget_file_pages(mapping: mmap.mmap, start: int, length: int) -> None:
    """Stop counting part of a read-only mapping as in use. It is read again if it is touched."""
    first = start - start % mmap.PAGESIZE
    with contextlib.suppress(OSError, ValueError):
        mapping.madvise(mmap.MADV_DONTNEED, first, start + length - first)


def trim_heap() -> None:
    """Give back the freed memory that glibc keeps between live blocks. musl does so unasked."""
    if trim := getattr(_libc, "malloc_trim", None):
        trim(ctypes.c_size_t(0))


def thread_functions() -> tuple[int, ...]:
    """The addresses of `wait(semaphore)`, `post(semaphore)` and `yield()`."""
    return tuple(map(c_function, ("sem_wait", "sem_post", "sched_yield")))


@cache
def clock_function() -> int:
    """The address of `clock(id, out)`."""
    return c_function("clock_gettime")


def init_semaphore(address: int) -> None:
    _libc.sem_init(ctypes.c_void_p(address), 0, 0)


def post_semaphore(address: int) -> None:
    _libc.sem_post(ctypes.c_void_p(address))


def start_thread(function: int, argument: int) -> int:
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
    return thread.value


def join_thread(thread: int) -> None:
    _libc.pthread_join(ctypes.c_ulong(thread), None)


def pin_thread(thread: int, core: int) -> None:
    """Pinning is only for speed, so a core that the process has since lost is no error."""
    mask = (1 << core).to_bytes((core // 64 + 1) * 8, "little")
    _libc.pthread_setaffinity_np(ctypes.c_ulong(thread), ctypes.c_size_t(len(mask)), mask)


def pin_this_thread(cores: Collection[int]) -> None:
    os.sched_setaffinity(0, cores)


def keep_forever(thing: object) -> None:
    """Keep an object from being freed, even as the interpreter exits."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
