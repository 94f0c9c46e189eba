"""A write makes a storage's next value: the old one, with some elements replaced."""

import inspect
from collections.abc import Container, Iterable, Iterator, Sequence
from weakref import ref

from tensorkiln import dtypes, ops
from tensorkiln.graph import Node, reshape_groups
from tensorkiln.symbolic import Shape, format_shape, product
from tensorkiln.tensor import modes, sizes, views
from tensorkiln.tensor.errors import ArgumentError, UsageError
from tensorkiln.tensor.lazy_values import History, LazyValue, apply, detached, moved
from tensorkiln.tensor.places import Place, Storage
from tensorkiln.tensor.realization import realize
from tensorkiln.tensor.recipes import Pattern
from tensorkiln.tensor.views import ViewOp


def write(
    place: Place, updates: LazyValue, pickers: Sequence[LazyValue] = (), axis: int = 0
) -> None:
    """Replace all of a place, or the elements that `ops.gather` would pick from it."""
    check_writable(place)
    storage, path = place.storage, place.path
    if not modes.recording.get() or any(view.is_detached for view in place.lineage):
        updates = detached(updates)
    old = storage.current()
    updates, *pickers = (moved(x, old.gpu) if x.gpu else x for x in (updates, *pickers))
    may_fail = any(x.data is None for x in pickers) or updates.may_fail
    keep_first = may_fail or old.may_fail or storage.is_shared
    key, offsets, _ = views.pattern_of(path)
    new = apply(
        lambda data, values, *indices: _written(data, path, values, indices, axis),
        old,
        updates,
        *pickers,
        pattern=Pattern((write, key, axis, keep_first), offsets),
        keep_first=keep_first,
    )
    # Only a tensor's latest version gets a gradient, so the old one has just its history to give.
    kept = old.history if old in new.operands else History.NONE
    new.history = (
        max(kept, updates.passed_history) if dtypes.is_float(new.type.dtype) else History.NONE
    )
    new.cut = old.cut if old in new.operands else None
    new.replaces, new.may_fail = ref(old), may_fail or old.may_fail
    if old.data is not None:
        storage.result = None
    storage.replace(new)
    if storage.is_shared and not modes.tracing.get():
        try:
            realize([new])
        except BaseException:
            storage.replace(old)
            raise


def check_writable(place: Place) -> None:
    if place.is_read_only:
        raise ArgumentError(
            "assignment destination is read-only: it is a broadcast view, windows, a diagonal or"
            " borrowed memory.\n  Write to a .clone() of it."
        )


def _written(
    data: Node, path: Sequence[ViewOp], updates: Node, indices: Sequence[Node], axis: int
) -> Node:
    stages = [data]
    for step in path:
        stages.append(step(stages[-1]))
    picked = ops.gather(stages[-1], indices, axis) if indices else stages[-1]
    updates = fitted(updates, picked.shape)

    casts = [n for n, step in enumerate(path) if step.op is ops.BITCAST]
    if any(stages[n].dtype.itemsize != stages[n + 1].dtype.itemsize for n in casts):
        last = casts[-1]
        inner = _written(stages[last + 1], path[last + 1 :], updates, indices, axis)
        return _written(data, path[:last], views.reinterpret(inner, stages[last].dtype), (), 0)
    if casts:
        moves = [step for step in path if step.op is not ops.BITCAST]
        return _written(data, moves, views.reinterpret(updates, data.dtype), indices, axis)

    slices = (n for n, step in enumerate(path) if step.op is ops.SLICE)
    if not indices and all(stages[n].shape == stages[n + 1].shape for n in slices):
        for step, source in zip(path[::-1], stages[-2::-1], strict=True):
            updates = _undo(step, source.shape)(updates)
        return updates
    if picked.size == 0 and not indices:
        return data
    skipped = next((n for n, step in enumerate(path) if step.op is not ops.RESHAPE), len(path))
    scattered = _scattered(stages[skipped:], path[skipped:], updates, indices, axis)
    return ops.reshape(scattered, data.shape)


def fitted(updates: Node, shape: Shape) -> Node:
    """Broadcast as NumPy does for an assignment, which also drops leading axes of size 1."""
    extra = max(updates.rank - len(shape), 0)
    wanted = (1,) * extra + shape
    pairs = zip(updates.shape[::-1], wanted[::-1], strict=False)
    if not all(sizes.may_equal(a, 1) or sizes.may_equal(a, b) for a, b in pairs):
        raise ArgumentError(
            f"could not broadcast a value of shape {format_shape(updates.shape)}"
            f" into shape {format_shape(shape)}"
        )
    return ops.broadcast_to(ops.reshape(updates, updates.shape[extra:]), shape)


def _undo(step: ViewOp, shape: Shape) -> ViewOp:
    """The inverse of a step that loses no element. A slice like that only flips axes."""
    if step.op is ops.TRANSPOSE:
        return views.transpose(map(step.attrs["order"].index, range(len(shape))))
    return views.reshape(shape) if step.op is ops.RESHAPE else step


def _scattered(
    stages: Sequence[Node],
    path: Sequence[ViewOp],
    updates: Node,
    indices: Sequence[Node],
    axis: int,
) -> Node:
    """Following the path from a tensor of positions tells where each update goes.

    Axes at either end that the path leaves whole need no positions, and get threads and vectors.
    """
    data, origins = stages[0], _whole_axes(stages, path)
    origins[axis : axis + len(indices)] = [None] * len(indices)
    most = min(len(origins), data.rank)
    front = next((n for n in range(most) if origins[n] != n), most)
    back = next((n for n in range(most - front) if origins[~n] != data.rank + ~n), most - front)
    before, after = data.shape[:front], data.shape[data.rank - back :]
    middle = data.shape[front : data.rank - back]
    if 0 in data.shape:
        return data

    positions = ops.reshape(ops.iota(product(middle)), (1,) * front + middle + (1,) * back)
    positions = views.follow(ops.broadcast_to(positions, data.shape), path)
    ends = [*range(front), *range(positions.rank - back, positions.rank)]
    for end in ends:
        positions = ops.narrow(positions, end, 0, 1)
    positions = ops.squeeze(positions, ends)
    flat = ops.reshape(data, (*before, product(middle), *after))
    if indices and positions.rank == 1 and positions.shape == middle and not path:
        return ops.scatter(flat, indices, updates, front)
    if indices:
        positions = ops.gather(positions, indices, axis - front)
    return ops.scatter(flat, [positions], updates, front)


def _whole_axes(stages: Sequence[Node], path: Sequence[ViewOp]) -> list[int | None]:
    """For each axis of the last stage, the axis of the first that it shows whole and in order."""
    origins: list[int | None] = list(range(stages[0].rank))
    for step, old, new in zip(path, stages, stages[1:], strict=False):
        if step.op is ops.TRANSPOSE:
            origins = [origins[axis] for axis in step.attrs["order"]]
        elif step.op is ops.SLICE:
            axes = zip(origins, old.shape, new.shape, step.attrs["steps"], strict=True)
            origins = [origin if a == b and stride == 1 else None for origin, a, b, stride in axes]
        else:
            groups = reshape_groups(old.shape, new.shape)
            same = {b[0]: origins[a[0]] for a, b in groups if len(a) == len(b) == 1}
            origins = [same.get(axis) for axis in range(new.rank)]
    return origins


def check_write(
    target: Place, assigned: Place | None, key: Iterable[object] = (), through: Place | None = None
) -> None:
    """Under `strict_writes`, refuse a write that another tensor would force to copy its target.

    The assigned value doesn't count, nor does an index that is gone after the statement.
    """
    if not modes.strict.get():
        return
    storage = target.storage
    passing = [x for x in key if isinstance(x, Place) and not _name(x)]
    excused = [place for place in (target, assigned, through, *passing) if place]
    for culprit in _dependents(storage.current(), {place.storage for place in excused}):
        raise UsageError(
            f"writing to {_describe(target)} needs a hidden copy, because {_describe(culprit)} was"
            " computed from it and is not realized.\n  Realize or delete that tensor first."
        )
    if storage.result and (result := storage.result()) and _is_unrealized(result):
        for alias in _live_places(storage):
            if alias not in excused:
                raise UsageError(
                    f"{_describe(target)} is an unrealized result, and {_describe(alias)} is a live"
                    " view or alias of it.\n  Realize it before you write to it."
                )


def _is_unrealized(value: LazyValue) -> bool:
    """A value that was only computed on the way to another still holds on to its operands."""
    return value.data is None or (value.history is History.UNTIL_REALIZED and not value.is_free)


def _live_places(storage: Storage) -> list[Place]:
    return [place for place in (storage, *(storage.views or ())) if place.is_live]


def _dependents(value: LazyValue, excused: Container[Storage]) -> Iterator[Place]:
    seen, stack = {value}, [value]
    while stack:
        for reader in stack.pop().readers:
            if reader not in seen and _is_unrealized(reader):
                seen.add(reader)
                stack.append(reader)
                if (owner := reader.owner) and reader.is_current and owner.storage not in excused:
                    yield from _live_places(owner.storage)


def _describe(place: Place) -> str:
    name = _name(place)
    return f"'{name}' ({place.type})" if name else f"a tensor of {place.type}"


def _name(place: Place) -> str | None:
    """What the user's code calls the tensor."""
    tensor = place.tensor() if place.tensor else None
    frame = inspect.currentframe()
    while frame and tensor is not None:
        if not frame.f_globals.get("__name__", "").startswith("tensorkiln."):
            for name, thing in (frame.f_globals | dict(frame.f_locals)).items():
                if thing is tensor and name.isidentifier():
                    return name
        frame = frame.f_back
    return None
