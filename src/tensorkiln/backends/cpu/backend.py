"""The CPU's list of passes and its table of templates."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from tensorkiln import codegen
from tensorkiln.backends import code_cache
from tensorkiln.backends.backend import Backend, Linked, Pass
from tensorkiln.backends.cpu import (
    attention,
    conv_depthwise,
    elementwise,
    gemm,
    gemv,
    heapsort,
    layouts,
    reduce,
    scatter,
    simt,
    sliding_window,
    winograd,
)
from tensorkiln.backends.cpu.algorithms import choose_algorithms
from tensorkiln.backends.cpu.bounds_checks import BoundsChecker
from tensorkiln.backends.cpu.context import CpuContext
from tensorkiln.backends.cpu.depthwise_fusion import fuse_conv_depthwise
from tensorkiln.backends.cpu.driver import CpuDriver
from tensorkiln.backends.cpu.thread_pool import worker_function
from tensorkiln.backends.driver.driver import Driver
from tensorkiln.backends.kernels.context import nothing, template_name
from tensorkiln.backends.kernels.kernel import Kernel, Schedule
from tensorkiln.backends.kernels.kernel_cache import Launch
from tensorkiln.backends.parallel_codegen import ParallelCodegen
from tensorkiln.backends.scheduling.layout_assignment import LaidOut
from tensorkiln.backends.scheduling.weight_narrowing import narrow_weights
from tensorkiln.graph import FusedGraph, Group, Layout, Node
from tensorkiln.targets import Target, wants_bounds_checks

TEMPLATES: dict[str, Callable[[CpuContext], Schedule]] = {
    "argsort": heapsort.argsort,
    "attention": attention.attention,
    "conv": gemm.conv,
    "depthwise": sliding_window.depthwise,
    "elementwise": elementwise.elementwise,
    "launch": simt.launch,
    "conv_depthwise": conv_depthwise.conv_depthwise,
    "matmul": gemm.matmul,
    "nothing": nothing,
    "pool": sliding_window.pool,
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

    def passes(self) -> Sequence[Pass]:
        halves = ("bfloat16", "float16") if "f16c" in self.target.extensions else ("bfloat16",)
        return [
            partial(choose_algorithms, target=self.target),
            partial(narrow_weights, elements=("int8", *halves)),
        ]

    def operand_layouts(self, anchor: Node) -> Sequence[Layout]:
        return layouts.operand_layouts(anchor, self.target)

    def after_layouts(self, laid_out: LaidOut) -> LaidOut:
        return fuse_conv_depthwise(laid_out, self.target)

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
