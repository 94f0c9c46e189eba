"""The templates that combine along rows: reductions, with the softmaxes and norms made of them."""

from collections.abc import Callable, Iterator, Sequence

from tensorkiln import ops
from tensorkiln.backends.cpu.context import CpuContext
from tensorkiln.backends.cpu.elementwise import Walk
from tensorkiln.backends.cpu.simd import Total, VectorStep, sweep, sweep_widths
from tensorkiln.backends.kernels.context import Schedule
from tensorkiln.backends.kernels.index_maps import Index, as_index, nest
from tensorkiln.backends.kernels.row_operations import MAX_SUM_CHAIN, combiner_of
from tensorkiln.graph import Node, unflatten
from tensorkiln.loops import Value
from tensorkiln.loops.builder import MAX_SHUFFLED_STRIDE
from tensorkiln.symbolic import Dim, Shape, ceil_div, maximum, minimum, product, prove_at_most

# Four independent sums keep the adders busy, since an addition takes three or four cycles.
UNROLL = 4
SCAN_VECTORS = 4


def _walk_rows(
    k: CpuContext, shape: Shape, row_axes: Sequence[int], lanes: int
) -> tuple[Walk, list[int]]:
    """The walk over rows, and the axes within a row, outermost first.

    Each lane takes a row of its own, if the axis that is innermost in memory is not one of a row's
    or if the rows are very short.
    """
    # Most of the traffic is to or from a whole tensor. In a batch of one a weight may be whole too,
    # so operands that are only in the default order come last.
    operands = sorted(k.group.inputs, key=lambda x: k.layouts[x].order == tuple(range(x.rank)))
    guide = next((x for x in (k.group.root, *operands) if x.shape == shape), k.group.root)
    order = k.layouts[guide].order if guide.rank == len(shape) else range(len(shape))
    axes = [axis for axis in order if shape[axis] != 1]
    within = [axis for axis in axes if axis in row_axes]
    is_short = prove_at_most(product(shape[axis] for axis in within), MAX_SHUFFLED_STRIDE)
    others = [axis for axis in axes if axis not in row_axes]
    across = others[-1:] if is_short or axes[-1:] == others[-1:] else []
    outer = others[: len(others) - len(across)]
    return Walk(shape, outer, across, lanes, product(shape[axis] for axis in within)), within


def reduce(k: CpuContext) -> Schedule:
    """Each reduction is a pass over the row, which stays in cache, and the root is one more."""
    reductions = [node for node in k.group.nodes if node.op is ops.REDUCE]
    shape, row_axes = reductions[0].inputs[0].shape, reductions[0].attrs["axes"]
    lanes = k.target.lanes(reductions[0].dtype)
    walk, within = _walk_rows(k, shape, row_axes, lanes)
    # A lone short row is summed in order, as it would be in a lane of its own.
    swept = [] if walk.vector or prove_at_most(walk.depth, MAX_SHUFFLED_STRIDE) else within[-1:]
    if swept and len(within) > 1 and _lie_together(k, reductions[0].inputs[0], within, lanes):
        swept = within
    length = product(walk.sizes(swept))
    looped = within[: len(within) - len(swept)]

    # A softmax's powers take longer to compute again than to keep.
    is_row = swept and not looped and k.group.root.shape == shape
    powers = (x for node in reductions if is_row and (x := node.inputs[0]).op.name == "exp")
    kept = {x: k.scratch(x.dtype, length) for x in powers if x in k.group.nodes}

    def line(
        positions: dict[int, Dim], unroll: int, part: tuple[Dim, Dim] | None = None
    ) -> Iterator[tuple[VectorStep, Index]]:
        for step in sweep(k.b, length, lanes, unroll, part):
            along = zip(swept, unflatten(step.position, walk.sizes(swept)), strict=True)
            yield step, as_index(len(shape), positions | dict(along))

    def total(node: Node, positions: dict[int, Dim], axes: Sequence[int]) -> Value:
        """Each loop has a total of its own, which keeps the rounding error of long sums down."""
        combine, identity = combiner_of(k.b, node)
        start = k.b.splat(identity, k.b.lanes_in(*positions.values()))

        def over(count: Dim, term: Callable[[Dim], Value]) -> Value:
            partial = k.b.variable(start)
            with k.b.range(count) as i:
                value = term(i)
                partial.set(combine(partial.get(), value))
            return partial.get()

        def in_pieces(size: Dim, most: int, piece: Callable[[Dim, Dim], Value]) -> Value:
            if prove_at_most(size, most):
                return piece(0, size)

            def term(n: Dim) -> Value:
                first, stop = n * most, minimum((n + 1) * most, size)
                k.allow_stop(stop - first)
                return piece(first, stop)

            return over(ceil_div(size, most), term)

        def looped_piece(first: Dim, stop: Dim) -> Value:
            def term(i: Dim) -> Value:
                position = k.b.let("i", first + i, limit=shape[axes[0]])
                return total(node, positions | {axes[0]: position}, axes[1:])

            return over(maximum(stop - first, 0), term)

        def swept_piece(first: Dim, stop: Dim) -> Value:
            across_lanes = Total(combine, identity, sweep_widths(lanes, UNROLL))
            for step, index in line(positions, UNROLL, (first, stop)):
                across_lanes.add(step, term := k.elements(totals).at(node.inputs[0], index))
                if node.inputs[0] in kept:
                    k.b.store(kept[node.inputs[0]], step.position, term)
            return across_lanes.result()

        if axes:
            return in_pieces(shape[axes[0]], MAX_SUM_CHAIN, looped_piece)
        if swept:
            return in_pieces(length, MAX_SUM_CHAIN * UNROLL * lanes, swept_piece)
        return k.elements(totals).at(node.inputs[0], as_index(len(shape), positions))

    for positions in walk.steps(k):
        totals: dict[Node, Value] = {}
        for node in reductions:
            totals[node] = total(node, positions, looped)
        if k.group.root.shape == reductions[0].shape:
            k.store(as_index(len(shape), positions), totals)
            continue
        with nest(k.b, walk.sizes(looped)) as rest:
            for step, index in line(positions | dict(zip(looped, rest, strict=True)), unroll=2):
                k.store(
                    index, totals | {x: k.b.load(row, step.position) for x, row in kept.items()}
                )
    return Schedule(walk.tasks, cost=product(shape) * (len(k.group.nodes) + 2) // lanes)


def _lie_together(k: CpuContext, x: Node, axes: Sequence[int], lanes: int) -> bool:
    """Whether the axes can be swept as one, with no access that takes each lane on its own."""
    trial, sizes = k.trial(), [x.shape[axis] for axis in axes]
    b, outer = trial.b, {axis: trial.b.let("i", 0, limit=n) for axis, n in enumerate(x.shape)}
    place = unflatten(b.lanes(b.let("vector", 0) * lanes, lanes, product(sizes)), sizes)
    index = as_index(x.rank, outer | dict(zip(axes, place, strict=True)))
    totals = {n: b.constant(0, n.dtype) for n in k.group.nodes if n.op is ops.REDUCE}
    for node in totals:
        trial.elements(totals).at(node.inputs[0], index)
    if k.group.root.shape == x.shape:
        trial.store(index, totals)
    return not trial.has_scattered_access()


def scan(k: CpuContext) -> Schedule:
    b, node = k.b, k.anchor
    axis, lanes = node.attrs["axis"], k.target.lanes(node.dtype)
    # Going down columns, each step takes several cache lines, or every one would be a miss.
    walk, _ = _walk_rows(k, node.shape, [axis], SCAN_VECTORS * lanes)
    for positions in walk.steps(k):
        combine, identity = combiner_of(b, node)
        running = b.variable(b.splat(identity, b.lanes_in(*positions.values())))
        with k.long_range(node.shape[axis], cost=4) as i:
            index = as_index(node.rank, positions | {axis: i})
            running.set(combine(running.get(), k.load(node.inputs[0], index)))
            k.finish(index, running.get())
    return Schedule(walk.tasks, cost=node.size * len(k.group.nodes))
