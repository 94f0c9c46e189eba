"""The whole compiler, as a list of stages."""

import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial

from tensorkiln import dtypes, graph, loops, ops, passes
from tensorkiln.backends import backend_for
from tensorkiln.backends.backend import Backend, Pass
from tensorkiln.backends.driver.control_flow import write_driver
from tensorkiln.backends.driver.driver import Driver
from tensorkiln.backends.driver.run_plan import plan_function
from tensorkiln.backends.kernels.kernel_cache import KernelCache, Launch
from tensorkiln.backends.parallel_codegen import ParallelCodegen
from tensorkiln.backends.scheduling.buffer_aliasing import WantedAliases, alias_buffers
from tensorkiln.backends.scheduling.fusion import fuse
from tensorkiln.backends.scheduling.layout_assignment import assign_layouts
from tensorkiln.compiler import launch_info
from tensorkiln.compiler.constant_products import precompute_products
from tensorkiln.compiler.weight_packing import pack_weights
from tensorkiln.graph import FusedGraph, Graph, Group, Node, bodies_of
from tensorkiln.runtime.image import Image
from tensorkiln.targets import Target, wants_bounds_checks

Progress = Callable[[str, float], None]  # told each stage as it starts, and the share that is done


def _passes(backend: Backend) -> list[Pass]:
    return [
        passes.unify_sizes,
        passes.restate_requirements,
        passes.simplify,
        passes.recognize_softmax,
        passes.recognize_attention,
        partial(passes.decompose, kept=backend.composites),
        passes.legalize_narrow_dtypes,
        passes.simplify,
        passes.quantize_early,
        passes.split_whole_reductions,
        Graph.with_own_requirements,
        *backend.passes(),
    ]


def fused_graph(
    program: Graph, target: Target, *, verify: bool = False, overwrites: Mapping[str, str] = {}
) -> FusedGraph:
    wanted = WantedAliases(overwrites, model=program)
    program = precompute_products(program, target, compile_graph)
    return _fused(program, backend_for(target), wanted, verify)


def _fused(program: Graph, backend: Backend, wanted: WantedAliases, verify: bool) -> FusedGraph:
    """The bodies of branches and loops go through the same stages, each on its own."""
    outer = program.free_symbols

    def verified(result: Graph) -> Graph:
        if verify:
            graph.verify(result, outer)
        return result

    for run_pass in _passes(backend):
        program = verified(run_pass(program))
    laid_out = assign_layouts(program, backend.operand_layouts, is_model=bool(wanted.model))
    verified(laid_out.graph)
    laid_out = backend.after_layouts(laid_out)
    verified(laid_out.graph)
    fused = fuse(laid_out)
    if verify:
        graph.verify_fused(fused)
    fused = alias_buffers(fused, wanted, laid_out.addressed, backend.has_capacities)
    fused = backend.merge_launches(fused)
    if verify:
        graph.verify_fused(fused)
    bodies = {
        body: _fused(body, backend, WantedAliases(carried=_carried_by(group.root, body)), verify)
        for group in fused.groups
        for body in bodies_of(group.root)
    }
    return replace(fused, graph=fused.graph.with_own_requirements(), bodies=bodies)


def _carried_by(node: Node, body: Graph) -> dict[str, str]:
    """For each output of a loop's body that is part of its state, the input that it replaces."""
    ports = body.inputs[: node.attrs.get("carried", 0)]
    return {name: port.name for name, port in zip(body.outputs, ports, strict=False)}


def _lower(
    fused: FusedGraph, backend: Backend, host_code: ParallelCodegen | None = None
) -> tuple[dict[Group, Launch], Driver]:
    kernels, launches = KernelCache(backend.write_kernel), {}
    for part in fused.walk():
        for group in (group for group in part.groups if group.is_kernel):
            launches[group] = kernels.launch(group, part.layouts)
            if host_code:
                backend.kernel_written(launches[group].kernel, host_code)
    write_driver(driver := backend.driver(fused, launches), fused)
    return launches, driver


def loop_functions(fused: FusedGraph, target: Target) -> list[loops.Function]:
    """The driver, and everything that it runs."""
    return _lower(fused, backend_for(target))[1].functions


def compile_graph(
    program: Graph,
    target: Target,
    *,
    progress: Progress = lambda *_: None,
    verify: bool = False,
    overwrites: Mapping[str, str] = {},
    lowered: Callable[[FusedGraph, Mapping[Group, Launch]], None] = lambda *_: None,
) -> Image:
    """With `verify`, each stage's result is checked. That is for finding faults in the compiler.

    `overwrites` gives, for some outputs, an input of the same type. Each run writes the output into
    the array that it was given for that input, which must be contiguous and overlap no other.
    `lowered` is shown the groups and their kernels, which the image doesn't keep.
    """
    progress("Optimizing the graph", 0.0)
    fused = fused_graph(program, target, verify=verify, overwrites=overwrites)
    backend = backend_for(target)
    backend.refuse_unsupported(program, fused)

    with ParallelCodegen(backend.host) as objects:
        progress("Writing kernels", 0.3)
        launches, driver = _lower(fused, backend, objects)
        lowered(fused, launches)
        declared = zip(fused.graph.output_ports, program.outputs.values(), strict=True)
        ports = [replace(port, dtype=node.dtype) for port, node in declared]
        requirements, workspace = fused.graph.input_requirements, driver.plan.workspace_bytes
        plan = plan_function(program.inputs, ports, requirements, driver.symbols, workspace)
        if verify:
            for function in (*driver.functions, plan):
                loops.verify(function)
        objects.add_driver(driver.function, plan)

        progress("Packing weights", 0.6)
        weights, portable = pack_weights(driver.plan, program)
        row_mixing = passes.find_row_mixing(passes.unify_sizes(program))

        progress("Generating machine code", 0.9)
        llvm, worker, for_device = backend.link(driver, objects)
        zipped_llvm, code = zlib.compress(llvm.encode(), level=1), objects.code()
    return Image(
        target=target,
        inputs=program.inputs,
        outputs=launch_info.output_ports(ports),
        requirements=requirements,
        metadata=program.metadata,
        code=code,
        worker_code=worker,
        zipped_llvm=zipped_llvm,
        weights=weights,
        program=portable,
        strings=tuple(dict.fromkeys(_texts(program))),
        growable_count=driver.plan.growable_count,
        steps=tuple(map(launch_info.describe, launches.values())),
        requests=tuple(driver.services.requests),
        aliases=fused.output_aliases,
        interface=program.interface,
        row_mixing=row_mixing,
        device_code=for_device,
        is_checked=wants_bounds_checks(),
    )


def _texts(program: Graph) -> Iterable[str]:
    for node in program.all_nodes():
        if node.dtype == dtypes.string and node.op in (ops.CONSTANT, ops.PAD):
            yield from ops.constant(node.attrs["value"], node.dtype).attrs["value"].flat
