"""The template for groups in which each element is made on its own."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tensorkiln import ops
from tensorkiln.backends.cpu.context import CpuContext
from tensorkiln.backends.cpu.partitions import GRAIN, count_tasks, rows_of_task
from tensorkiln.backends.cpu.simd import interleave, sweep, transpose
from tensorkiln.backends.kernels.context import Schedule
from tensorkiln.backends.kernels.index_maps import Index, as_index, nest
from tensorkiln.graph import unflatten
from tensorkiln.symbolic import Dim, Shape, ceil_div, hint, maximum, minimum, product, prove_below

# A square repeats the group's code for each of its lines.
MAX_NODES_TRANSPOSED = 8
MAX_INTERLEAVED, MAX_SEAMS = 4, 2
MOVING_COST = 8  # instructions' worth of time, to read a vector and write one


@dataclass(frozen=True)
class Walk:
    """An order in which to visit the elements of `shape`.

    Tasks share out the `outer` axes. The `vector` axes are swept as if they were one, in pieces if
    they are long. What happens along the other axes is up to the caller, who does `depth` elements
    of work at each step.
    """

    shape: Shape
    outer: Sequence[int]
    vector: Sequence[int]
    lanes: int
    depth: Dim = 1
    seams: Sequence[int] = ()  # places along a short vector axis that no vector crosses

    def sizes(self, axes: Sequence[int]) -> Shape:
        return tuple(self.shape[axis] for axis in axes)

    @property
    def _length(self) -> Dim:
        return product(self.sizes(self.vector))

    @property
    def _piece(self) -> int:
        step = 2 * self.lanes
        return max(GRAIN // max(hint(self.depth), 1) // step, 1) * step

    @property
    def _rows(self) -> tuple[Shape, Dim]:
        pieces = ceil_div(self._length, self._piece)
        return (*self.sizes(self.outer), pieces), minimum(self._length, self._piece) * self.depth

    @property
    def tasks(self) -> Dim:
        return count_tasks(*self._rows)

    def steps(self, k: CpuContext) -> Iterator[dict[int, Dim]]:
        """Emit the loops, and give the position along each outer and vector axis."""
        with rows_of_task(k.b, k.task, *self._rows) as (*row, piece):
            for along in self._positions(k, piece * self._piece):
                position = unflatten(along, self.sizes(self.vector))
                yield dict(zip((*self.outer, *self.vector), (*row, *position), strict=True))

    def _positions(self, k: CpuContext, start: Dim) -> Iterator[Dim]:
        if not self.seams:
            part = start, minimum(start + self._piece, self._length)
            yield from (x.position for x in sweep(k.b, self._length, self.lanes, part=part))
            return
        for first, stop in itertools.pairwise((0, *self.seams, hint(self._length))):
            lanes = self.lanes if 2 * (stop - first) >= self.lanes else 1
            yield from (first + x.position for x in sweep(k.b, stop - first, lanes))


def elementwise(k: CpuContext) -> Schedule:
    walk, inner = _choose_walk(k)
    cost = product(walk.shape) * (len(k.group.nodes) + MOVING_COST) // walk.lanes
    if not inner and (axis := _axis_to_transpose(k, walk)) is not None:
        return Schedule(_emit_squares(k, walk, axis), cost)
    if not inner and (period := _period_of_shuffle(k, walk)):
        return Schedule(_emit_periodic(k, walk, period), cost)
    _emit(k, walk if inner else replace(walk, seams=_seams(k, walk)), inner)
    return Schedule(walk.tasks, cost)


def _seams(k: CpuContext, walk: Walk) -> list[int]:
    """Where a row's padding or pieces meet. Between them, no lane needs a mask of its own."""
    root, (axis, *others) = k.group.root, walk.vector or (0, 0)
    if others or root.op not in (ops.PAD, ops.CONCAT) or k.output.layout.capacity:
        return []
    length, places = root.shape[axis], []
    if root.op is ops.PAD:
        before, after = root.attrs["pads"][axis]
        places = [before, length - after]
    elif root.attrs["axis"] == axis:
        places = list(itertools.accumulate(x.shape[axis] for x in root.inputs))
    inside = {place for place in places if place not in (0, length)}
    is_short = all(isinstance(x, int) and x < GRAIN // 2 for x in (length, *inside))
    suits = is_short and hint(length) > walk.lanes and len(inside) <= MAX_SEAMS
    return sorted(inside) if suits else []


def _emit(k: CpuContext, walk: Walk, inner: Sequence[int]) -> None:
    for positions in walk.steps(k):
        if _may_interleave(k, walk, inner) and not k.b.is_masked:
            _store_interleaved(k, walk, positions, inner)
            continue
        with nest(k.b, walk.sizes(inner)) as rest:
            index = as_index(len(walk.shape), positions | dict(zip(inner, rest, strict=True)))
            if capacity := k.output.layout.capacity:
                index = ops.with_size(index, capacity.axis, index[capacity.axis] + capacity.filled)
            k.store(index, {})


def _may_interleave(k: CpuContext, walk: Walk, inner: Sequence[int]) -> bool:
    count, layout = product(walk.sizes(inner)), k.output.layout
    is_few = count in range(2, MAX_INTERLEAVED + 1) and len(k.group.nodes) <= MAX_NODES_TRANSPOSED
    return is_few and not layout.capacity and not layout.panels


def _store_interleaved(
    k: CpuContext, walk: Walk, positions: dict[int, Dim], inner: Sequence[int]
) -> None:
    """A vector is made for each place along the short inner axes, and all are stored as one."""
    places = itertools.product(*(range(hint(size)) for size in walk.sizes(inner)))
    each = (positions | dict(zip(inner, place, strict=True)) for place in places)
    _store_neighbours(k, [as_index(len(walk.shape), position) for position in each])


def _store_neighbours(k: CpuContext, indices: Sequence[Index]) -> None:
    """In memory, each lane of an index comes right after that lane of the index before."""
    b, root, lanes = k.b, k.group.root, k.b.lanes_in(*indices[0])
    vectors = [b.splat(k.load(root, index), lanes) for index in indices]
    run = b.run_of(k.output.offset(indices[0]))
    assert run
    for n, vector in enumerate(interleave(b, vectors) if lanes > 1 else vectors):
        b.store(k.output.pointer, b.lanes(run.first + n * lanes, lanes), vector)


def _period_of_shuffle(k: CpuContext, walk: Walk) -> int | None:
    """The period of a row that interleaves a few runs, as shuffled channels do."""
    layout, is_turned = k.output.layout, any(x.op is ops.TRANSPOSE for x in k.group.nodes)
    # Vectors will overlap, so none may read what an earlier one has written over.
    if not is_turned or k.group.aligned_inputs or layout.capacity or layout.panels:
        return None
    length = walk.shape[walk.vector[0]] if len(walk.vector) == 1 else None
    if not isinstance(length, int) or length > GRAIN or _is_contiguous(k, walk):
        return None
    for period in range(2, MAX_INTERLEAVED + 1):
        if all(place % period == 0 for place in (*_seams(k, walk), length)):
            _emit_periodic(trial := k.trial(), walk, period)
            if not trial.has_scattered_access():
                return period
    return None


def _emit_periodic(k: CpuContext, walk: Walk, period: int) -> Dim:
    """The last vector of a stretch overlaps the one before, so needs no mask. Gives the tasks."""
    b, (axis,), rows = k.b, walk.vector, walk.sizes(walk.outer)
    with rows_of_task(b, k.task, rows, walk.shape[axis]) as row:
        position = dict(zip(walk.outer, row, strict=True))
        for first, stop in itertools.pairwise((0, *_seams(k, walk), hint(walk.shape[axis]))):
            count = (stop - first) // period
            lanes = min(walk.lanes, 1 << count.bit_length() - 1)
            with b.range(count, step=lanes, name="vector") as start:
                start = b.let("start", minimum(start, count - lanes), limit=count - lanes + 1)
                place = first + period * b.lanes(start, lanes, count)
                each = (position | {axis: place + n} for n in range(period))
                _store_neighbours(k, [as_index(len(walk.shape), x) for x in each])
    return count_tasks(rows, walk.shape[axis])


def _choose_walk(k: CpuContext) -> tuple[Walk, list[int]]:
    """Vectors run along the axis that is innermost in memory, unless it is too short for them."""
    root, layout = k.group.root, k.output.layout
    shape, lanes = root.shape, k.target.lanes(root.dtype)
    if capacity := layout.capacity:
        shape = ops.with_size(
            shape, capacity.axis, maximum(shape[capacity.axis] - capacity.filled, 0)
        )
    axes = [axis for axis in layout.order if shape[axis] != 1]
    if layout.panels:
        axes.sort(key=layout.panels.axis.__eq__)
    cut = len(axes) - 1
    while cut > 0 and prove_below(product(shape[axis] for axis in axes[cut:]), lanes):
        cut -= 1
    cut = max(cut, 0)
    joined = Walk(shape, axes[:cut], axes[cut:], lanes)
    if len(joined.vector) <= 1 or _is_contiguous(k, joined):
        return joined, []
    inner = axes[cut + 1 :]
    return Walk(shape, axes[:cut], [axes[cut]], lanes, product(joined.sizes(inner))), inner


def _is_contiguous(k: CpuContext, walk: Walk) -> bool:
    trial = k.trial()
    _emit(trial, walk, [])
    return not trial.has_scattered_access()


def _axis_to_transpose(k: CpuContext, walk: Walk) -> int | None:
    """An axis along which the inputs are contiguous, if they aren't along the output's."""
    nodes, lanes = k.group.nodes, walk.lanes
    if len(walk.vector) != 1 or k.output.layout.capacity or len(nodes) > MAX_NODES_TRANSPOSED:
        return None
    tensors = (x for x in (*k.group.inputs, nodes[-1]) if x.rank - x.shape.count(1) > 1)
    arrangements = {(k.layouts[x].order, k.layouts[x].panels) for x in tensors}
    if len(arrangements) <= 1 and all(node.op is not ops.TRANSPOSE for node in nodes):
        return None

    def is_contiguous_along(axis: int) -> bool:
        trial = k.trial()
        index: list[Dim] = [trial.b.let("i", 0, limit=size) for size in walk.shape]
        index[axis] = trial.b.lanes(trial.b.let("vector", 0) * lanes, lanes, walk.shape[axis])
        trial.load(k.group.root, index)
        return not any(value.op == "gather" for value in trial.b.function.instructions())

    if prove_below(walk.shape[walk.vector[0]], lanes // 2) or is_contiguous_along(walk.vector[0]):
        return None
    long = (axis for axis in reversed(walk.outer) if not prove_below(walk.shape[axis], lanes // 2))
    return next(filter(is_contiguous_along, long), None)


def _emit_squares(k: CpuContext, walk: Walk, read: int) -> Dim:
    """Compute vectors along one axis, and store them along another. Gives the number of tasks."""
    b, shape, lanes, (written,) = k.b, walk.shape, walk.lanes, walk.vector
    others = [axis for axis in walk.outer if axis != read]
    grid = (*walk.sizes(others), ceil_div(shape[written], lanes), ceil_div(shape[read], lanes))
    with rows_of_task(b, k.task, grid, lanes * lanes) as (*rest, row, column):
        starts = {written: row * lanes, read: column * lanes}

        def lines(along: int, across: int) -> Iterator[Index]:
            """The last comes first, so that those past the end can stand in for it harmlessly."""
            first, size = starts[along], shape[along]
            place = dict(zip(others, rest, strict=True)) | {along: b.lanes(first, lanes, size)}
            with b.masked(None if size % lanes == 0 else b.lanes_below(first, lanes, size)):
                for n in reversed(range(lanes)):
                    i = starts[across] + n
                    if shape[across] % lanes != 0:
                        i = b.let("i", minimum(i, shape[across] - 1), limit=shape[across])
                    yield as_index(len(shape), place | {across: i})

        square = transpose(b, [k.load(k.group.root, index) for index in lines(read, written)][::-1])
        for index, vector in zip(lines(written, read), reversed(square), strict=True):
            k.store(index, {k.group.root: vector})
    return count_tasks(grid, lanes * lanes)
