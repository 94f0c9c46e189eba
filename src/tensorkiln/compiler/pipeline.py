"""The whole compiler, as a list of stages."""

import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial

from tensorkiln import codegen, dtypes, graph, loops, ops, passes
from tensorkiln.compiler import cache, steps
from tensorkiln.compiler.driver import Driver
from tensorkiln.compiler.gpu_driver import GpuDriver
from tensorkiln.compiler.memory import plan_memory
from tensorkiln.compiler.narrowing import narrow_weights
from tensorkiln.compiler.objects import Objects
from tensorkiln.compiler.targeting import driving_target
from tensorkiln.compiler.threading import worker_function
from tensorkiln.compiler.weights import pack_weights
from tensorkiln.graph import FusedGraph, Graph, Group, bodies_of
from tensorkiln.kernels.lowering import Launch, Lowering
from tensorkiln.runtime.image import Image
from tensorkiln.targets import Target, wants_bounds_checks

Progress = Callable[[str, float], None]  # told each stage as it starts, and the share that is done


def graph_passes(target: Target) -> list[Callable[[Graph], Graph]]:
    is_cpu = not target.wave
    return [
        passes.unify_sizes,
        passes.restate_requirements,
        *[passes.keep_four_bit_weights] * is_cpu,
        passes.simplify,
        passes.recognize_softmax,
        passes.recognize_attention,
        passes.decompose,
        passes.use_carriers,
        passes.simplify,
        passes.split_totals,
        Graph.with_own_requirements,
        *[partial(passes.choose_algorithms, target=target)] * is_cpu,
    ]


def fused_graph(
    program: Graph,
    target: Target,
    *,
    verify: bool = False,
    is_body: bool = False,
    overwrites: Mapping[str, str] = {},
) -> FusedGraph:
    """The bodies of branches and loops go through the same stages, each on its own."""
    outer = program.free_symbols
    for run_pass in graph_passes(target):
        program = run_pass(program)
        if verify:
            graph.verify(program, outer)
    laid_out = passes.choose_layouts(program, target, in_place=bool(overwrites))
    laid_out = laid_out if target.wave else passes.feed_by_bands(laid_out, target)
    laid_out, appends = (
        (laid_out, ()) if is_body or overwrites or target.wave else passes.leave_room(laid_out)
    )
    fused = narrow_weights(passes.fuse(laid_out), target)
    if verify:
        graph.verify(fused.graph, outer)
        graph.verify_fused(fused)
    fused = passes.write_in_place(fused, overwrites)
    bodies = (body for group in fused.groups for body in bodies_of(group.root))
    return replace(
        fused,
        graph=fused.graph.with_own_requirements(),
        appends=appends,
        bodies={body: fused_graph(body, target, verify=verify, is_body=True) for body in bodies},
    )


def _lower(
    fused: FusedGraph,
    target: Target,
    each_kernel: Callable[[loops.Function], None] | None = None,
) -> tuple[dict[Group, Launch], Driver]:
    is_checked = wants_bounds_checks() and not target.wave
    lowering, launches = Lowering(target, is_checked), {}
    for part in fused.walk():
        for group in (group for group in part.groups if group.is_kernel):
            launches[group] = lowering.launch(group, part.layouts)
            if each_kernel:
                each_kernel(launches[group].kernel.function)
    return launches, (partial(GpuDriver, target) if target.wave else Driver)(
        fused, launches, plan_memory(fused, launches), is_checked
    )


def loop_functions(fused: FusedGraph, target: Target) -> list[loops.Function]:
    """The driver, and everything that it runs."""
    return _lower(fused, target)[1].functions


def compile_graph(
    program: Graph,
    target: Target,
    *,
    progress: Progress = lambda *_: None,
    verify: bool = False,
    overwrites: Mapping[str, str] = {},
) -> Image:
    """With `verify`, each stage's result is checked. That is for finding faults in the compiler.

    `overwrites` gives, for some outputs, an input of the same type. Each run writes the output into
    the array that it was given for that input, which must be contiguous and overlap no other.
    """
    progress("Optimizing the graph", 0.0)
    fused = fused_graph(program, target, verify=verify, overwrites=overwrites)
    if target.wave:
        from tensorkiln.compiler.device_code import device_code, refuse_host_work

        refuse_host_work(program, fused, target)

    with Objects(driving_target(target)) as objects:
        progress("Writing kernels", 0.3)
        launches, driver = _lower(fused, target, None if target.wave else objects.add)
        if verify:
            for function in driver.functions:
                loops.verify(function)
        objects.add_driver(driver.function)

        progress("Packing weights", 0.6)
        weights, portable = pack_weights(driver.plan, program)
        row_mixing = passes.find_row_mixing(passes.unify_sizes(program))

        progress("Generating machine code", 0.9)
        code = objects.code()
    if target.wave:
        worker, (llvm, for_device) = b"", device_code(driver.kernels, target)
    else:
        worker = cache.object_code(codegen.llvm_module([worker_function()], target), target)
        llvm, for_device = objects.module.text(), None
    declared = zip(fused.graph.output_ports, program.outputs.values(), strict=True)
    return Image(
        target=target,
        inputs=program.inputs,
        outputs=steps.output_ports(replace(port, dtype=node.dtype) for port, node in declared),
        requirements=fused.graph.input_requirements,
        metadata=program.metadata,
        code=code,
        worker_code=worker,
        zipped_llvm=zlib.compress(llvm.encode(), level=1),
        weights=weights,
        program=portable,
        strings=tuple(dict.fromkeys(_texts(program))),
        workspace_bytes=driver.plan.workspace_bytes,
        growable_count=driver.plan.growable_count,
        steps=tuple(map(steps.describe, launches.values())),
        requests=tuple(driver.services.requests),
        appends=fused.appends,
        interface=program.interface,
        row_mixing=row_mixing,
        overwrites=tuple(overwrites.items()),
        device_code=for_device,
        is_checked=wants_bounds_checks(),
    )


def _texts(program: Graph) -> Iterable[str]:
    for node in program.all_nodes():
        if node.dtype == dtypes.string and node.op in (ops.CONSTANT, ops.PAD):
            yield from ops.constant(node.attrs["value"], node.dtype).attrs["value"].flat
