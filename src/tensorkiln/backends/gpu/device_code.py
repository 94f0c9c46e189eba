"""Turns a model's kernels into code for a GPU, and says what can't be."""

from collections.abc import Iterable

from tensorkiln import dtypes, ops
from tensorkiln.backends import code_cache
from tensorkiln.backends.gpu.driver import MAX_ARGUMENTS
from tensorkiln.backends.gpu.simulation import simulated_module
from tensorkiln.backends.kernels.context import symbols_of_group
from tensorkiln.codegen import gpu
from tensorkiln.errors import UnsupportedError
from tensorkiln.graph import FusedGraph, Graph, Node
from tensorkiln.loops import Function
from tensorkiln.runtime.image import DeviceCode
from tensorkiln.targets import Target

MAX_STAGE_ARGUMENTS = 6  # of a kernel that works in stages, besides each reduction's scratch


def device_code(
    kernels: Iterable[Function], target: Target, host: Target
) -> tuple[str, DeviceCode]:
    """Also gives LLVM's text."""
    kernels = list(kernels)
    if target.kind == "sim":
        module = simulated_module(kernels, target)
        binary = code_cache.object_code(module, target)
    else:
        module = gpu.device_module(kernels, target)
        binary = code_cache.object_code(module, target, gpu.device_binary)
    names = tuple(kernel.name for kernel in kernels)
    return module, DeviceCode(binary, names, host)


def refuse_host_work(program: Graph, fused: FusedGraph, target: Target) -> None:
    """A model that was asked to run on a GPU leaves none of its work to the CPU."""
    reasons: dict[str, str] = {}
    for node in program.all_nodes():
        if node.dtype == dtypes.string or any(x.dtype == dtypes.string for x in node.inputs):
            reasons[_name(node)] = "it works on strings"
        elif node.op is ops.HOST_CALL and node.inputs:
            reasons[_name(node)] = "it is a call to the host"
    for part in fused.walk():
        for group in part.groups:
            count = len(group.inputs) + 1 + len(symbols_of_group(group, part.layouts))
            count += MAX_STAGE_ARGUMENTS + sum(node.op is ops.REDUCE for node in group.nodes)
            if count > MAX_ARGUMENTS:
                reasons[_name(group.root)] = f"its kernel has over {MAX_ARGUMENTS} arguments"
    if reasons:
        lines = "".join(f"\n  {name}: {reason}" for name, reason in reasons.items())
        raise UnsupportedError(f"these can't run on {target.name}:{lines}")


def _name(node: Node) -> str:
    return f"input '{node.attrs['name']}'" if node.op is ops.INPUT else node.origin or node.op.name
