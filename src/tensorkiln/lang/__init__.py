"""Kernels that are written in Python, for CPUs and GPUs.

    @lang.kernel
    def double(x):
        i = lang.global_id(0)
        if i < len(x):
            x[i] *= 2

    double[4, 64](x)

The names in `__all__` are the public interface. Every submodule is internal.
"""

from tensorkiln.lang.custom_ops import operator, zeros
from tensorkiln.lang.intrinsics import (
    atomic_add,
    atomic_and,
    atomic_compare_swap,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_swap,
    atomic_xor,
    barrier,
    bitcast,
    global_id,
    global_size,
    group_count,
    group_id,
    group_size,
    lane_id,
    local,
    local_id,
    shared,
    shuffle,
    shuffle_down,
    shuffle_up,
    shuffle_xor,
    wave_size,
)
from tensorkiln.lang.kernels import CompiledKernel, Kernel, device, kernel
from tensorkiln.lang.ufuncs import Vectorized, vectorize

__all__ = [
    "CompiledKernel",
    "Kernel",
    "Vectorized",
    "atomic_add",
    "atomic_and",
    "atomic_compare_swap",
    "atomic_max",
    "atomic_min",
    "atomic_or",
    "atomic_swap",
    "atomic_xor",
    "barrier",
    "bitcast",
    "device",
    "global_id",
    "global_size",
    "group_count",
    "group_id",
    "group_size",
    "kernel",
    "lane_id",
    "local",
    "local_id",
    "operator",
    "shared",
    "shuffle",
    "shuffle_down",
    "shuffle_up",
    "shuffle_xor",
    "vectorize",
    "wave_size",
    "zeros",
]
