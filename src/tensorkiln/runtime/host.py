"""Describes the processor that this process runs on."""

from dataclasses import replace
from functools import cache

import llvmlite.binding as llvm

from tensorkiln import targets
from tensorkiln.errors import DeviceError
from tensorkiln.runtime import system
from tensorkiln.targets import Target

_V2 = ("cx16", "popcnt", "sahf", "sse4.2", "ssse3")
_V3 = (*_V2, "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
_X86_LEVELS = {"x86-64-v2": _V2, "x86-64-v3": _V3, "x86-64-v4": _V4}


@cache
def host_target() -> Target:
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    if triple.startswith("aarch64"):
        family = targets.NEON
    elif not triple.startswith("x86_64"):
        raise DeviceError(f"tensorkiln runs on x86-64 and AArch64, and this machine is {triple}")
    elif all(map(features.get, _V4)):
        family = targets.AVX512
    else:
        family = targets.AVX2 if all(map(features.get, _V3)) else targets.SSE
    return replace(
        family,
        name="cpu",
        triple=triple,
        cpu=llvm.get_host_cpu_name(),
        features=features.flatten(),
        l1_bytes=system.cache_bytes(1) or family.l1_bytes,
        l2_bytes=system.cache_bytes(2) or family.l2_bytes,
    )


def why_not_runnable(target: Target) -> str | None:
    """What keeps this machine from running a target's code, if anything does."""
    host = host_target()
    if target.architecture != host.architecture:
        return f"this machine is {host.architecture}"
    present = {feature[1:] for feature in host.features.split(",") if feature.startswith("+")}
    missing = [feature for feature in _X86_LEVELS.get(target.cpu, ()) if feature not in present]
    return f"this processor lacks {', '.join(missing)}" if missing else None
