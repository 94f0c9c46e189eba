"""The seed from which generated code makes random numbers."""

import os

from tensorkiln.hostcalls.registry import host_function


@host_function
def random_seed(*, stream: int = 0) -> int:
    """`stream` only tells calls apart, since equal nodes are merged into one."""
    return int.from_bytes(os.urandom(8), signed=True)
