"""What workers need from Linux in particular."""

import fcntl
import mmap
import os
import signal


def shared_file(name: str) -> int:
    """Memory that has no path and no size limit, and is gone once no process holds it."""
    descriptor = os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    # If one process could shrink the file, the other would crash on touching what was cut off.
    fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
    return descriptor


def discard_pages(mapping: mmap.mmap, start: int, length: int) -> None:
    """Give part of a shared file back to the system. It reads as zeros afterwards."""
    mapping.madvise(mmap.MADV_REMOVE, start, length)


def die_with(lifeline: int) -> None:
    """Have the kernel kill this process group when the other end of an idle pipe closes.

    That needs no Python to run, so it ends a worker that is stuck in native code, and its children.
    """
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
