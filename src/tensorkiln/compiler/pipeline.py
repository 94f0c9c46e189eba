"""The whole compiler, as a list of stages."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass

from tensorkiln import codegen, graph, loops, passes
from tensorkiln.compiler import cache, steps
from tensorkiln.compiler.driver import driver_function
from tensorkiln.compiler.memory import MemoryPlan, plan_memory
from tensorkiln.compiler.threading import worker_function
from tensorkiln.compiler.weights import pack_weights
from tensorkiln.graph import FusedGraph, Graph, requirements_of
from tensorkiln.kernels.lowering import Launch, Lowering
from tensorkiln.runtime.image import Image
from tensorkiln.targets import Target

Progress = Callable[[str, float], None]  # told each stage as it starts, and the share that is done

PORTABLE_PASSES: tuple[Callable[[Graph], Graph], ...] = (
    passes.unify_sizes,
    passes.simplify,
    passes.recognize_softmax,
    passes.recognize_attention,
    passes.decompose,
    passes.simplify,
)


def fused_graph(program: Graph, target: Target, *, verify: bool = False) -> FusedGraph:
    for run_pass in PORTABLE_PASSES:
        program = run_pass(program)
        if verify:
            graph.verify(program)
    fused = passes.fuse(passes.choose_layouts(program, target))
    if verify:
        graph.verify(fused.graph)
        graph.verify_fused(fused)
    return fused


@dataclass(frozen=True)
class _Lowered:
    launches: list[Launch]
    memory: MemoryPlan
    driver: loops.Function


def _lower(fused: FusedGraph, target: Target) -> _Lowered:
    lowering = Lowering(target)
    launches = [lowering.launch(group, fused.layouts) for group in fused.groups]
    memory = plan_memory(fused, launches)
    return _Lowered(launches, memory, driver_function(fused, launches, memory))


def loop_functions(fused: FusedGraph, target: Target) -> list[loops.Function]:
    """The driver, and everything that it runs."""
    return loops.reachable([_lower(fused, target).driver])


def compile_graph(
    program: Graph, target: Target, *, progress: Progress = lambda *_: None, verify: bool = False
) -> Image:
    """With `verify`, each stage's result is checked. That is for finding faults in the compiler."""
    progress("Optimizing the graph", 0.0)
    fused = fused_graph(program, target, verify=verify)

    progress("Writing kernels", 0.2)
    lowered = _lower(fused, target)
    if verify:
        for function in loops.reachable([lowered.driver]):
            loops.verify(function)
    module = codegen.llvm_module([lowered.driver], target)

    progress("Generating machine code", 0.4)
    code = cache.object_code(module, target)
    worker_code = cache.object_code(codegen.llvm_module([worker_function()], target), target)

    progress("Packing weights", 0.8)
    weights = pack_weights(fused, lowered.memory)

    requirements = dict.fromkeys(program.requirements + requirements_of(fused.graph.nodes))
    return Image(
        target=target,
        inputs=program.inputs,
        outputs=fused.graph.output_ports,
        requirements=tuple(requirements),
        metadata=program.metadata,
        code=code,
        worker_code=worker_code,
        zipped_llvm=zlib.compress(module.encode(), level=1),
        weights=weights,
        workspace_bytes=lowered.memory.workspace_bytes,
        steps=tuple(map(steps.describe, lowered.launches)),
    )
