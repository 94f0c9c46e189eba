"""The few things that native code asks Python to do. None of them is arithmetic."""

from tensorkiln.hostcalls import entropy, images, text  # noqa: F401 (they register functions)
from tensorkiln.hostcalls.registry import HOST_FUNCTIONS

__all__ = ["HOST_FUNCTIONS"]
