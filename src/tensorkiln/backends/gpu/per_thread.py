"""The templates in which each thread works alone: maps, gathers, windows, scans and sorts."""

from tensorkiln import ops
from tensorkiln.backends.gpu.grid import groups_for, only_if, positions_of_thread
from tensorkiln.backends.kernels.context import Context
from tensorkiln.backends.kernels.index_maps import as_index, is_inside
from tensorkiln.backends.kernels.kernel import Schedule
from tensorkiln.backends.kernels.procedure_writer import Checks, ProcedureWriter
from tensorkiln.backends.kernels.row_operations import combiner_of, is_before, scan_row, sort_entry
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


def scan(k: Context) -> Schedule:
    node = k.anchor
    walk = node.shape, [axis for axis in range(node.rank) if axis != node.attrs["axis"]]
    with positions_of_thread(k, *walk) as positions:
        scan_row(k, positions)
    return Schedule(groups_for(*walk))


def argsort(k: Context) -> Schedule:
    """An element's place is the number that go before it. Most stop counting early in a top-k."""
    b, node = k.b, k.anchor
    (x,), axis, count = node.inputs, node.attrs["axis"], node.attrs["count"]
    walk = x.shape, range(x.rank)
    with positions_of_thread(k, *walk) as positions:
        mine, ahead = sort_entry(k, positions, positions[axis]), b.variable(b.index(0))
        with b.repeat():
            with b.range(x.shape[axis]) as i:
                with b.when(is_before(sort_entry(k, positions, i), mine)):
                    ahead.set(ahead.get() + 1)
                b.break_if(ahead.get() >= count)
            with b.when(ahead.get() < count):
                place = b.let("place", ahead.get(), limit=count)
                k.finish(as_index(x.rank, positions | {axis: place}), mine[1])
            b.break_if(b.below(0, 1))
    return Schedule(groups_for(*walk))


def launch(k: Context) -> Schedule:
    b, procedure, grid = k.b, k.anchor.attrs["procedure"], k.anchor.attrs["grid"]
    b.function.group = procedure.group
    given = kernel_arguments(k)
    ids = reversed(unflatten(k.task, grid[::-1]))
    given.update(zip(procedure.group_ids, map(b.index, ids), strict=True))
    checks = Checks(k.fault, check_numbers(k))
    ProcedureWriter(b, procedure, given, k.target.wave, checks, element_strides(k)).write()
    return Schedule(product(grid))
