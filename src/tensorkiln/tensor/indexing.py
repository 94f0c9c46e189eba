"""NumPy's indexing. Numbers and slices make a view, from which arrays then pick elements."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorkiln import dtypes, ops, symbolic
from tensorkiln.dtypes import Array
from tensorkiln.graph import Node, Type
from tensorkiln.symbolic import Dim, Expr, Shape, format_shape
from tensorkiln.tensor import modes, sizes, views
from tensorkiln.tensor.errors import ArgumentError, BadIndexError
from tensorkiln.tensor.lazy_values import LazyValue, apply, apply_many, follow_recipe
from tensorkiln.tensor.places import Place
from tensorkiln.tensor.realization import realize
from tensorkiln.tensor.recipes import Pattern, recall_recipe, write_recipe
from tensorkiln.tensor.variables import Variable, as_size
from tensorkiln.tensor.views import ViewOp


class Range(NamedTuple):
    start: Dim
    length: Dim
    step: int = 1


class Selection(NamedTuple):
    """`pickers` index the view's axes from `axis` on. `is_element`: integers index every axis."""

    view: Place
    pickers: Sequence[LazyValue] = ()
    axis: int = 0
    is_element: bool = False

    def read(self) -> LazyValue:
        value = apply(
            lambda data, *indices: ops.gather(data, indices, self.axis),
            self.view.read(),
            *self.pickers,
            pattern=Pattern((ops.gather, self.axis)),
        )
        value.may_fail |= any(picker.data is None for picker in self.pickers)
        return value


def select(place: Place, key: Sequence[Any]) -> Selection:
    """Tensors in the key are given as their places."""
    items, shape = [_item(item) for item in key], place.type.shape
    taken = sum(map(_axes_taken, items))
    if sum(item is ... for item in items) > 1:
        raise BadIndexError("an index can only have a single ellipsis ('...')")
    if taken > len(shape):
        raise BadIndexError(f"too many indices: {taken}, for {len(shape)} dimensions")
    is_element = len(items) == len(shape) and all(isinstance(x, int | Expr) for x in items)
    if not any(item is ... for item in items):
        items.append(...)

    ranges: list[Range] = []
    kept: list[Dim] = []
    pickers: dict[int, LazyValue] = {}
    for item in items:
        axis = len(ranges)
        count = len(shape) - taken if item is ... else _axes_taken(item)
        covered = shape[axis : axis + count]
        if item is None:
            kept.append(1)
        elif isinstance(item, slice):
            ranges.append(slice_range(item, shape, axis))
            kept.append(ranges[-1].length)
        elif isinstance(item, int | Expr):
            ranges.append(_position(item, shape[axis], axis))
        else:
            if item is not ...:
                pickers.update(enumerate(_pickers(item, covered, axis), len(kept)))
            ranges += [Range(0, size) for size in covered]
            kept += covered if count or item is ... else [1]

    steps = slicing(shape, ranges)
    if kept != [r.length for r in ranges]:
        steps.append(views.reshape(kept))
    if not pickers:
        return Selection(place.view(*steps), is_element=is_element)
    _check_pickers(pickers, kept)
    advanced = [
        n for n, item in enumerate(items) if isinstance(item, int | Expr | Place | np.ndarray)
    ]
    if advanced[-1] - advanced[0] < len(advanced):
        return Selection(place.view(*steps), list(pickers.values()), min(pickers))
    order = [*pickers, *(axis for axis in range(len(kept)) if axis not in pickers)]
    return Selection(place.view(*steps, views.transpose(order)), list(pickers.values()))


def _item(item: Any) -> Any:
    if item is None or item is ... or type(item) is int or isinstance(item, slice):
        return item
    if isinstance(item, Variable | np.integer):
        return as_size(item)
    if not isinstance(item, Place):
        is_empty_list = isinstance(item, list | tuple) and not np.size(item)
        item = np.array(item, np.int64 if is_empty_list else None, order="C")
    if _type(item).dtype.kind not in "iub":
        raise BadIndexError(
            "only integers, slices, ellipsis, None and integer or boolean arrays are valid"
            f" indices, not {_type(item).dtype}"
        )
    return item


def _type(item: Place | Array) -> Type:
    return item.type if isinstance(item, Place) else Type(item.dtype, item.shape)


def _axes_taken(item: Any) -> int:
    if isinstance(item, Place | np.ndarray) and _type(item).dtype == dtypes.bool_:
        return len(_type(item).shape)
    return 0 if item is None or item is ... else 1


def slicing(shape: Shape, ranges: Sequence[Range]) -> list[ViewOp]:
    if all(r == (0, size, 1) for r, size in zip(ranges, shape, strict=True)):
        return []
    starts, lengths, strides = zip(*ranges, strict=True)
    return [ViewOp(ops.SLICE, {"starts": starts, "steps": strides, "shape": lengths})]


def _position(index: Dim, size: Dim, axis: int) -> Range:
    now, limit = sizes.peek(index), sizes.peek(size)
    if now is not None and limit is not None and not -limit <= now < limit:
        raise BadIndexError(f"index {now} is out of bounds for axis {axis} with size {limit}")
    if isinstance(index, int) and isinstance(size, int):
        return Range(sizes.offset(index % size, 0, size - 1), 1)
    if isinstance(index, int) and index >= 0:
        return Range(sizes.offset(index, 0, sizes.MAX_LENGTH), 1)
    return Range(_from_the_front(index, size), 1)


def _from_the_front(index: Dim, size: Dim) -> Dim:
    return index + size * symbolic.clamp(-index, 0, 1)


def slice_range(item: slice, shape: Shape, axis: int) -> Range:
    """Numbers are clipped to the axis, as in NumPy. A variable must lie within it."""
    size, step = shape[axis], 1 if item.step is None else sizes.whole(item.step)
    start, stop = (None if end is None else as_size(end) for end in (item.start, item.stop))
    if step == 0:
        raise ArgumentError("slice step cannot be zero")
    if size == 0:
        return Range(0, 0)
    if start is None and stop is None and abs(step) == 1:
        return Range(0 if step > 0 else size - 1, size, step)
    if isinstance(size, int) and not isinstance(start, Expr) and not isinstance(stop, Expr):
        chosen = range(size)[start:stop:step]
        if len(chosen) == size and abs(step) == 1:
            return Range(max(chosen.start, 0), size, step)
        if not chosen:
            return Range(0, 0)
        step = step if len(chosen) > 1 else 1
        reach = (len(chosen) - 1) * step
        first = sizes.offset(chosen.start, max(-reach, 0), size - 1 - max(reach, 0))
        return Range(first, len(chosen), step)

    low, high = (0, size) if step > 0 else (-1, size - 1)
    # In `t[v - 1 : v + 1]` the ends move together, so that the length is a number.
    is_window = isinstance(start, Expr) and isinstance(stop, Expr) and isinstance(stop - start, int)

    def resolve(end: Dim | None, default: Dim) -> Dim:
        if end is None:
            return default
        if isinstance(end, int):
            return symbolic.clamp(end + size if end < 0 else end, low, high)
        return end if is_window and symbolic.bounds(end)[1] > 0 else _from_the_front(end, size)

    first = resolve(start, low if step > 0 else high)
    span = (resolve(stop, high if step > 0 else low) - first) * (1 if step > 0 else -1)
    return Range(first, symbolic.maximum(symbolic.ceil_div(span, abs(step)), 0), step)


def _pickers(item: Place | Array, covered: Shape, axis: int) -> list[LazyValue]:
    """An integer array for each axis that the item covers."""
    if _type(item).dtype == dtypes.bool_:
        check_mask(_type(item).shape, covered)
        if isinstance(item, Place):
            return nonzero(item)
        return [_held(x) for x in np.nonzero(np.atleast_1d(item))]
    if isinstance(item, Place):
        if item.storage.current().data is None:
            return [item.read()]
        item = item.array().copy()
    size = sizes.peek(covered[0])
    for extreme in (int(item.min()), int(item.max())) if item.size and size is not None else ():
        _position(extreme, covered[0], axis)
    return [_held(item)]


def _held(indices: Array) -> LazyValue:
    return LazyValue.of(np.asarray(indices, indices.dtype.newbyteorder("="), order="C"))


def check_mask(shape: Shape, covered: Shape) -> None:
    if len(shape) != len(covered) or not all(map(sizes.may_equal, shape, covered)):
        raise BadIndexError(
            f"a mask of shape {format_shape(shape)} doesn't match axes of {format_shape(covered)}"
        )


def nonzero(mask: Place) -> list[LazyValue]:
    """The coordinates. Outside a trace they are computed at once, to know their shape."""

    def coordinates(x: Node) -> list[Node]:
        return ops.nonzero(x if x.rank else ops.reshape(x, [1]))

    if modes.tracing.get():
        return apply_many(coordinates, mask.read())
    # Each new recipe has its own symbol for the count, so it would be compiled again.
    types = [mask.type]
    pattern = Pattern(nonzero, shares_sizes=True)
    written = recall_recipe(pattern, types, lambda: write_recipe(coordinates, types))
    found = follow_recipe(written, [mask.read()])
    realize(found, keep_history=True)
    return [_held(x.data) for x in found if x.data is not None]


def _check_pickers(pickers: dict[int, LazyValue], shape: Sequence[Dim]) -> None:
    shapes = [picker.type.shape for picker in pickers.values()]
    if all(sizes.peek(size) is not None for each in shapes for size in each):
        actual = [sizes.actual_shape(each) for each in shapes]
        try:
            picked = np.broadcast_shapes(*actual)
        except ValueError:
            raise BadIndexError(
                f"indices of shapes {', '.join(map(str, actual))} could not be broadcast together"
            ) from None
        if 0 not in picked and any(shape[axis] == 0 for axis in pickers):
            raise BadIndexError("an index is out of bounds for an axis with size 0")
