"""Turns the name of a target into its description."""

from dataclasses import replace

from tensorkiln.errors import UnsupportedError
from tensorkiln.runtime.gpu.discovery import exact_target
from tensorkiln.runtime.host_target import host_target
from tensorkiln.targets import GPU_TARGETS, SIMULATED_WAVES, TARGETS, Target


def find_target(name: str) -> Target:
    if name == "cpu":
        return host_target()
    if name in SIMULATED_WAVES:
        return replace(host_target(), name=name, wave=SIMULATED_WAVES[name])
    name = exact_target(name)
    if name not in (described := TARGETS | GPU_TARGETS):
        names = ", ".join(["cpu", *described, *SIMULATED_WAVES])
        raise UnsupportedError(f"there is no target {name!r}. Use {names}.")
    return described[name]
