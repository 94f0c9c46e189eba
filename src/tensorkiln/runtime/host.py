"""Describes the processor that this process runs on."""

from dataclasses import replace
from functools import cache

import llvmlite.binding as llvm

from tensorkiln import targets
from tensorkiln.errors import DeviceError
from tensorkiln.runtime import system
from tensorkiln.targets import Target


@cache
def host_target() -> Target:
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    if triple.startswith("aarch64"):
        family = targets.NEON
    elif not triple.startswith("x86_64"):
        raise DeviceError(f"tensorkiln runs on x86-64 and AArch64, and this machine is {triple}")
    elif all(features.get(f"avx512{part}") for part in ("f", "bw", "dq", "vl")):
        family = targets.AVX512
    else:
        family = targets.AVX2 if features.get("avx2") and features.get("fma") else targets.SSE
    return replace(
        family,
        name="cpu",
        triple=triple,
        cpu=llvm.get_host_cpu_name(),
        features=features.flatten(),
        l1_bytes=system.cache_bytes(1) or family.l1_bytes,
        l2_bytes=system.cache_bytes(2) or family.l2_bytes,
    )
