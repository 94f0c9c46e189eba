"""Compiles GPU kernels for the host: checked for the simulator, or to run at full speed."""

import json
from collections.abc import Sequence
from functools import cache

from tensorkiln import codegen, dtypes, simulator
from tensorkiln.abi import HEADER_BYTES, KERNEL_INFO, WorkspaceHeader
from tensorkiln.backends.code_cache import object_code
from tensorkiln.backends.cpu.thread_pool import launch_function, worker_function
from tensorkiln.loops import Builder, Function
from tensorkiln.runtime.gpu.simulated import SHARE_OUT, ThreadedDevice
from tensorkiln.runtime.host_target import host_target
from tensorkiln.targets import Target


def simulated_module(kernels: Sequence[Function], target: Target) -> str:
    """LLVM's text, whose object code the device "sim" loads."""
    return _module([simulator.checked(kernel, target.wave) for kernel in kernels], target)


def native_module(kernels: Sequence[Function], target: Target) -> str:
    """LLVM's text, whose object code `host_device()` loads."""
    return _module([simulator.native(kernel, target) for kernel in kernels], target)


def _module(tasks: Sequence[simulator.Task], target: Target) -> str:
    lines = [codegen.llvm_module([task.function for task in tasks], target)]
    for function, info in tasks:
        text = json.dumps(info).replace("\\", "\\5C").replace('"', "\\22")
        size = len(json.dumps(info)) + 1
        lines.append(f'@{function.name}{KERNEL_INFO} = constant [{size} x i8] c"{text}\\00"\n')
    return "".join(lines)


@cache
def host_device() -> ThreadedDevice:
    """The processor, as a device that shares a kernel's groups out among the pool's threads."""
    target = host_target()
    modules = (codegen.llvm_module([x], target) for x in (_share_out(), worker_function()))
    return ThreadedDevice(*(object_code(module, target) for module in modules))


def _share_out() -> Function:
    """The pool's `launch`, in the floating-point mode that its workers have. It never polls."""
    b = Builder(SHARE_OUT)
    pool, _, _, *job = launch_function().parameters
    pool, *job = (b.parameter(x.detail, x.type) for x in (pool, *job))
    head = b.local(dtypes.int64, HEADER_BYTES // 8)
    b.store(head, WorkspaceHeader.CHECK, 0)
    b.store(head, WorkspaceHeader.FUEL, dtypes.highest(dtypes.int64))
    mode = b.swap_float_mode()
    b.call(launch_function(), pool, head, 0, *job)
    b.swap_float_mode(mode)
    return b.function
