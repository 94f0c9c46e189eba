"""Turns the name of a target into its description."""

from tensorkiln.errors import UnsupportedError
from tensorkiln.runtime.host import host_target
from tensorkiln.targets import TARGETS, Target


def find_target(name: str) -> Target:
    if name == "cpu":
        return host_target()
    if name not in TARGETS:
        raise UnsupportedError(f"there is no target {name!r}. Use cpu, {', '.join(TARGETS)}.")
    return TARGETS[name]
