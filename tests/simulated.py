"""Runs a GPU kernel of the loop IR on NumPy arrays, on the simulator or natively."""

import ctypes
from dataclasses import replace

import numpy as np

from tensorkiln import codegen, dtypes, loops
from tensorkiln.backends.gpu import simulation
from tensorkiln.compiler.target_lookup import find_target
from tensorkiln.loops import Builder, pointer_to
from tensorkiln.runtime.gpu.discovery import open_device


def new_kernel(group, **arrays):
    """The builder, and then a parameter for each array, with its size as the extent."""
    b = Builder("kernel", (*group, 1, 1)[:3] if isinstance(group, tuple) else (group, 1, 1))
    pointers = [b.parameter(name, pointer_to(array.dtype)) for name, array in arrays.items()]
    for pointer, array in zip(pointers, arrays.values(), strict=True):
        b.extent(pointer, array.size)
    return b, *pointers


def thread_of(b):
    width, height, _ = b.function.group
    return b.let("t", b.local_id(0) + width * (b.local_id(1) + height * b.local_id(2)))


def at(value):
    """A value, as an index."""
    return value.builder.let("at", value.builder.convert(value, dtypes.int64))


def build(kernel, target):
    """A callable that takes a grid, and then arrays and ctypes values.

    The target is "sim:32" or "sim:64", or "cpu:" and the bytes in a vector.
    """
    loops.verify(kernel)
    if target.startswith("sim"):
        target, device, write = find_target(target), open_device("sim"), simulation.simulated_module
    else:
        target = replace(find_target("cpu"), vector_bytes=int(target.partition(":")[2]))
        device, write = simulation.host_device(), simulation.native_module
    binary = codegen.object_code(write([kernel], target), target)
    (handle,) = device.load(binary, [kernel.name]).kernels

    def launch(grid, *given):
        arguments = [
            ctypes.c_void_p(x.ctypes.data) if isinstance(x, np.ndarray) else x for x in given
        ]
        device.launch(handle, np.atleast_1d(grid).tolist(), kernel.group, arguments)

    return launch


def wave_of(target):
    return 64 if target == "sim:64" else 32
