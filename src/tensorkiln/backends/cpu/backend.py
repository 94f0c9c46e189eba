"""The CPU's list of passes, its layouts and its table of templates."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from tensorkiln import codegen, ops
from tensorkiln.backends import code_cache
from tensorkiln.backends.backend import Backend, Linked, Pass
from tensorkiln.backends.cpu import (
    attention,
    conv_depthwise,
    decision_trees,
    elementwise,
    gemm,
    gemv,
    paged_attention,
    planar_window,
    quantize_rows,
    reduce,
    scatter,
    simt,
    sliding_window,
    sort,
    winograd,
)
from tensorkiln.backends.cpu.algorithms import choose_algorithms, separate_pools
from tensorkiln.backends.cpu.blocking import planar_tile
from tensorkiln.backends.cpu.bounds_checks import BoundsChecker
from tensorkiln.backends.cpu.context import CpuContext
from tensorkiln.backends.cpu.depthwise_fusion import fuse_conv_depthwise
from tensorkiln.backends.cpu.driver import CpuDriver
from tensorkiln.backends.cpu.group_norms import ungroup_norms
from tensorkiln.backends.cpu.merged_products import merge_products
from tensorkiln.backends.cpu.operators import (
    DIRECT_CONV,
    GEMV,
    PACKING_MATMUL,
    PLANAR_CONV,
    QUANTIZED_MATMUL,
    WINOGRAD,
)
from tensorkiln.backends.cpu.pairing import pair_weights
from tensorkiln.backends.cpu.register_tiles import Tiling
from tensorkiln.backends.cpu.thread_pool import worker_function
from tensorkiln.backends.cpu.window_layouts import choose_window_layouts
from tensorkiln.backends.driver.driver import Driver
from tensorkiln.backends.kernels.context import Kernel, Schedule, nothing, template_name
from tensorkiln.backends.kernels.kernel_cache import Launch
from tensorkiln.backends.parallel_codegen import ParallelCodegen
from tensorkiln.backends.scheduling.layout_assignment import LaidOut, is_made_channels_last
from tensorkiln.backends.scheduling.weight_narrowing import narrow_weights
from tensorkiln.graph import FusedGraph, Group, Layout, Node
from tensorkiln.graph.layout import Panels
from tensorkiln.symbolic import hint
from tensorkiln.targets import Target, wants_bounds_checks

TEMPLATES: dict[str, Callable[[CpuContext], Schedule]] = {
    "argsort": sort.argsort,
    "attention": attention.attention,
    "conv": gemm.conv,
    "depthwise": sliding_window.depthwise,
    "direct_conv": sliding_window.direct_conv,
    "elementwise": elementwise.elementwise,
    "find_leaves": decision_trees.find_leaves,
    "launch": simt.launch,
    "conv_depthwise": conv_depthwise.conv_depthwise,
    "matmul": gemm.matmul,
    "nothing": nothing,
    "packing_matmul": gemm.packing_matmul,
    "paged_attention": paged_attention.paged_attention,
    "planar_conv": planar_window.planar_window,
    "planar_pool": planar_window.planar_window,
    "pool": sliding_window.pool,
    "quantize_rows": quantize_rows.quantize_rows,
    "quantized_matmul": gemm.matmul,
    "reduce": reduce.reduce,
    "scan": reduce.scan,
    "scatter": scatter.scatter,
    "gemv": gemv.gemv,
    "winograd": winograd.winograd,
}


class CpuBackend(Backend):
    has_capacities = True

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.host, self._checker = target, BoundsChecker() if wants_bounds_checks() else None
        self.composites = [ops.ROUND_BLOCKS, ops.FIND_LEAVES]
        self.composites += [ops.PAGED_ATTENTION] * ("f16c" in target.extensions)

    def passes(self) -> Sequence[Pass]:
        halves = ("bfloat16", "float16") if "f16c" in self.target.extensions else ("bfloat16",)
        return [
            separate_pools,
            ungroup_norms,
            partial(choose_window_layouts, target=self.target),
            partial(choose_algorithms, target=self.target, composites=self.composites),
            partial(narrow_weights, elements=("int8", *halves)),
            partial(pair_weights, target=self.target),
        ]

    def operand_layouts(self, anchor: Node) -> Sequence[Layout | None]:
        (x, *others), target = anchor.inputs, self.target
        if anchor.op is PLANAR_CONV:
            panels = Panels(1, planar_tile(target, hint(others[0].shape[1])).outputs)
            planes = Layout.row_major(x.rank) if is_made_channels_last(x) else None
            return [planes, Layout(tuple(range(others[0].rank)), panels)]
        if anchor.op in (GEMV, PACKING_MATMUL):
            return [
                Layout.row_major(y.rank) for y in anchor.inputs[: 1 if anchor.attrs["fused"] else 2]
            ]
        if anchor.op in (ops.MATMUL, QUANTIZED_MATMUL):
            *batch, rows, columns = range(others[0].rank)
            return [
                Layout.row_major(x.rank),
                Layout((*batch, columns, rows), _panels(anchor, target, columns, rows)),
            ]
        if anchor.op is ops.FIND_LEAVES:
            return [Layout.row_major(y.rank) for y in anchor.inputs]
        if anchor.op is ops.PAGED_ATTENTION:
            return [Layout.row_major(x.rank)] * 2
        if anchor.op is WINOGRAD:
            panels = Panels(3, target.panel_width(anchor.dtype))
            return [Layout.channels_last(x.rank), Layout((0, 1, 3, 2), panels)]
        if anchor.op is DIRECT_CONV:
            groups, outputs, inputs, *lines, last = range(others[0].rank)
            order = (groups, *lines, inputs, last, outputs)
            if sliding_window.spans_groups(anchor, target):
                order = (*lines, inputs, last, groups, outputs)
            return [Layout.channels_last(x.rank), Layout(order)]
        if anchor.op is ops.CONV:
            groups, outputs, inputs, *taps = range(others[0].rank)
            if ops.is_channelwise(anchor):
                return [Layout.channels_last(x.rank), Layout((outputs, inputs, *taps, groups))]
            weights = Layout(
                (groups, outputs, *taps, inputs), _panels(anchor, target, outputs, inputs)
            )
            return [Layout.channels_last(x.rank), weights]
        return [Layout.channels_last(x.rank)] if anchor.op is ops.POOL else []

    def after_layouts(self, laid_out: LaidOut) -> LaidOut:
        return fuse_conv_depthwise(laid_out, self.target)

    def merge_launches(self, fused: FusedGraph) -> FusedGraph:
        return merge_products(fused, self.target)

    def write_kernel(self, number: int, group: Group, layouts: Mapping[Node, Layout]) -> Kernel:
        template, checker = TEMPLATES[template_name(group)], self._checker
        k = CpuContext(f"{template.__name__}_{number}", group, layouts, self.target, bool(checker))
        kernel = k.kernel(template(k))
        return replace(kernel, function=checker.kernel(kernel.function)) if checker else kernel

    def kernel_written(self, kernel: Kernel, host_code: ParallelCodegen) -> None:
        host_code.add(kernel.function)

    def driver(self, model: FusedGraph, launches: Mapping[Group, Launch]) -> Driver:
        return CpuDriver(model, launches, bool(self._checker))

    def link(self, driver: Driver, host_code: ParallelCodegen) -> Linked:
        worker = codegen.llvm_module([worker_function()], self.target)
        return Linked(host_code.module.text(), code_cache.object_code(worker, self.target))


def _panels(node: Node, target: Target, columns: int, summed: int) -> Panels:
    tiling = Tiling.of(node, target)
    interleave = tiling.microkernel.group // tiling.encoding.codes_per_byte
    return Panels(columns, tiling.width, summed, interleave)
