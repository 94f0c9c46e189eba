"""The seed from which generated code makes random numbers."""

import os

from tensorkiln.hostcalls.registry import host_function


@host_function
def random_seed() -> int:
    return int.from_bytes(os.urandom(8), signed=True)
