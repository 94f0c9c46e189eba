"""The templates in which each thread works alone: maps, gathers, windows and users' kernels."""

from tensorkiln import ops
from tensorkiln.backends.gpu.grid import groups_for, only_if, positions_of_thread
from tensorkiln.backends.kernels.context import Context, Schedule
from tensorkiln.backends.kernels.index_maps import as_index, is_inside
from tensorkiln.backends.kernels.procedure_writer import Checks, ProcedureWriter
from tensorkiln.backends.kernels.row_operations import combiner_of
from tensorkiln.backends.kernels.user_kernels import (
    check_numbers,
    element_strides,
    kernel_arguments,
)
from tensorkiln.graph import unflatten
from tensorkiln.symbolic import product

ELEMENTS_PER_THREAD = 4


def elementwise(k: Context) -> Schedule:
    root = k.group.root
    walk = root.shape, k.output.layout.order, ELEMENTS_PER_THREAD
    with positions_of_thread(k, *walk) as positions:
        k.store(as_index(root.rank, positions), {})
    return Schedule(groups_for(*walk))


def channelwise(k: Context) -> Schedule:
    """Pooling, or depthwise convolution. Neighbouring threads take neighbouring channels."""
    b, node = k.b, k.anchor
    x, window, taps = node.inputs[0], ops.window_of(node), product(ops.window_of(node).sizes)
    combine, identity = combiner_of(b, node)
    walk = node.shape, (0, *range(2, node.rank), 1)
    with positions_of_thread(k, *walk) as positions:
        image, channel, *position = index = as_index(node.rank, positions)
        total = b.variable(identity)
        with b.range(taps, name="tap") as number:
            tap = unflatten(number, window.sizes)
            source = (image, channel, *window.source(position, tap))
            inside = is_inside(b, source[2:], x.shape[2:], window.padded_axes)
            element = only_if(inside, lambda: k.load(x, source), identity)
            if node.op is ops.POOL:
                total.set(combine(total.get(), element))
            else:
                total.set(
                    b.fma(element, k.load(node.inputs[1], (channel, 0, 0, *tap)), total.get())
                )
        k.finish(index, total.get())
    return Schedule(groups_for(*walk), flops=2 * node.size * taps)


def launch(k: Context) -> Schedule:
    b, procedure, grid = k.b, k.anchor.attrs["procedure"], k.anchor.attrs["grid"]
    b.function.group = procedure.group
    given = kernel_arguments(k)
    ids = reversed(unflatten(k.task, grid[::-1]))
    given.update(zip(procedure.group_ids, map(b.index, ids), strict=True))
    checks = Checks(k.fault, check_numbers(k))
    ProcedureWriter(b, procedure, given, k.target.wave, checks, element_strides(k)).write()
    return Schedule(product(grid))
