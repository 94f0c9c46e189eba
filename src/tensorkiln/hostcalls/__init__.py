"""The few things that native code asks Python to do. None of them is arithmetic."""

from tensorkiln.hostcalls import entropy  # noqa: F401 (it registers its functions)
from tensorkiln.hostcalls.registry import HOST_FUNCTIONS

__all__ = ["HOST_FUNCTIONS"]
