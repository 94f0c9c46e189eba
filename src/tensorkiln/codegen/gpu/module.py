"""Gathers kernels into an LLVM module, and turns that into a binary."""

from collections.abc import Sequence

from tensorkiln.codegen.gpu.amd import AmdWriter
from tensorkiln.codegen.gpu.limits import check_limits
from tensorkiln.codegen.gpu.nvidia import NvidiaWriter
from tensorkiln.codegen.gpu.tools import link
from tensorkiln.codegen.gpu.writer import KernelWriter
from tensorkiln.codegen.machine import assembly, data_layout, object_code
from tensorkiln.loops import Function
from tensorkiln.targets import Target

WRITERS: dict[str, type[KernelWriter]] = {"amdgpu": AmdWriter, "cuda": NvidiaWriter}


def device_module(kernels: Sequence[Function], target: Target) -> str:
    """The text of an LLVM module that has these kernels, and needs nothing else."""
    writer = WRITERS[target.kind]
    declarations = dict.fromkeys(writer.module_flags)
    definitions = []
    for kernel in dict.fromkeys(kernels):
        check_limits(kernel, target)
        definitions.append(writer(kernel, target, declarations).definition())
    header = f'target datalayout = "{data_layout(target)}"\ntarget triple = "{target.triple}"'
    return "\n\n".join([header, *definitions, "\n".join(declarations)]) + "\n"


def device_binary(module: str, target: Target) -> bytes:
    """A linked HSA code object for AMD, and the text of PTX for NVIDIA."""
    if target.kind == "cuda":
        return assembly(module, target).encode()
    return link(object_code(module, target))
