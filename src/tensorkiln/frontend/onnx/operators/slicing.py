"""Slice and Split."""

import itertools
from collections.abc import Sequence

from tensorkiln import dtypes, ops
from tensorkiln.frontend.onnx.operators import dynamic, static
from tensorkiln.frontend.onnx.operators.common import distinct_axes
from tensorkiln.frontend.onnx.operators.registry import Ints, converts
from tensorkiln.graph import Node
from tensorkiln.graph.node import MAX_MEASURED
from tensorkiln.ops.type_rules import check
from tensorkiln.symbolic import Dim, Shape, ceil_div, clamp, maximum, minimum, require_equal

# No axis is this long, so a bound past it is off the end. Exporters write the extremes of int64.
FAR = MAX_MEASURED
# Some write this `end` instead, even in an int64. ONNX Runtime reads it as the end of any axis.
INT32_MAX = 2**31 - 1
# A view multiplies its step by a stride, which must not overflow. A longer step makes a gather.
MAX_VIEW_STEP = 1 << 20


@converts("Split")
def split_by_attribute(
    x: Node, *, axis: int = 0, split: Ints | None = None, output_count: int
) -> Sequence[Node]:
    return _split(x, axis, split, output_count)


@converts("Split", since=13)
def split(
    x: Node,
    lengths: Node | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    output_count: int,
) -> Sequence[Node]:
    check(num_outputs in (None, output_count), f"num_outputs is {num_outputs}, not {output_count}")
    if lengths is None:
        return _split(x, axis, None, output_count)
    lengths = lengths if isinstance(lengths.size, int) else ops.reshape(lengths, [output_count])
    return _split(x, axis, static.sizes(lengths, "Split's lengths", low=0), output_count)


def _split(x: Node, axis: int, lengths: Shape | None, count: int) -> Sequence[Node]:
    check(count > 0, "it has no outputs")
    axis = ops.normalize_axis(axis, x.rank)
    if not lengths:
        each = ceil_div(x.shape[axis], count)
        lengths = (each,) * (count - 1) + (x.shape[axis] - each * (count - 1),)
    check(len(lengths) == count, f"{len(lengths)} lengths were given for {count} outputs")
    *starts, total = itertools.accumulate(lengths, initial=0)
    x = ops.requiring(x, require_equal(total, x.shape[axis], "the lengths must add up to the size"))
    return [ops.narrow(x, axis, *piece) for piece in zip(starts, lengths, strict=True)]


@converts("Slice")
def slice_by_attributes(x: Node, *, starts: Ints, ends: Ints, axes: Ints | None = None) -> Node:
    return slice_(x, ops.dims(starts), ops.dims(ends), None if axes is None else ops.dims(axes))


@converts("Slice", since=10)
def slice_(
    x: Node, starts: Node, ends: Node, axes: Node | None = None, steps: Node | None = None
) -> Node:
    count = starts.size if axes is None else axes.size
    if axes is None and isinstance(count, int):
        listed: Ints | None = tuple(range(count))
    else:
        axes = ops.iota(count) if axes is None else axes
        listed = static.integers_if_fixed(axes, "Slice's axes")
    lists = [starts, ends, ops.full((count,), 1, dtypes.int64) if steps is None else steps]
    lengths = {n for n in (count, *(each.size for each in lists)) if isinstance(n, int)}
    check(len(lengths) <= 1, "its lists differ in length")
    lists = [ops.reshape(dynamic.as_integers(each, "Slice's bounds"), [count]) for each in lists]

    if listed is None:
        assert axes is not None
        table = dynamic.axis_table(axes, x.rank, "the axes")
        whole = (0, FAR, 1)
        lists = [dynamic.spread(each, table, n) for each, n in zip(lists, whole, strict=True)]
        lists[2] = ops.dims([1] * x.rank) if steps is None else lists[2]
        listed = tuple(range(x.rank))

    known = zip(*(static.partly_known(each, "Slice's bounds") for each in lists), strict=True)
    for k, (axis, (start, end, step)) in enumerate(
        zip(distinct_axes(listed, x.rank), known, strict=True)
    ):
        check(step != 0, "a step can't be 0")
        step = _view_step(step, x.shape[axis])
        if starts.dtype == ends.dtype == dtypes.int32:
            start, end = _widened(start), _widened(end)
        end = FAR if end == INT32_MAX else end
        if start is None or end is None or step is None:
            x = _slice_by_data(x, axis, [dynamic.entry(each, k) for each in lists], step)
        else:
            first, length = (_forward if step > 0 else _backward)(start, end, x.shape[axis])
            x = ops.narrow(x, axis, first, ceil_div(maximum(length, 0), abs(step)), step)
    return x


def _view_step(step: Dim | None, size: Dim) -> int | None:
    """The step, if a view can take it. All steps that span the axis pick just one element."""
    if not isinstance(step, int):
        return None
    if abs(step) <= MAX_VIEW_STEP:
        return step
    return max(-size - 1, min(step, size + 1)) if isinstance(size, int) else None


def _widened(bound: Dim | None) -> Dim | None:
    """An int32 has no other way to say "off the end" than its extremes."""
    if isinstance(bound, int) and abs(bound) >= INT32_MAX:
        return FAR if bound > 0 else -FAR
    return bound


def _slice_by_data(x: Node, axis: int, bounds: Sequence[Node], fixed_step: int | None) -> Node:
    """With a fixed step the result is still a view."""
    start, end, step = (ops.clip(each, -FAR, FAR) for each in bounds)
    end = ops.where(ops.equal(end, INT32_MAX), FAR, end)
    if fixed_step is None:
        step = dynamic.checked(step, ops.bit_not(ops.equal(step, 0)), "a step can't be 0")
    size = ops.dims(x.shape[axis])
    start, end = (ops.where(ops.less(index, 0), index + size, index) for index in (start, end))
    back = ops.cast(ops.less(step, 0), dtypes.int64)  # going backward, both limits are 1 lower
    first = ops.clip(start, 0, size - back)
    distance = (ops.clip(end, -back, size - back) - first) * (1 - 2 * back)
    stride = ops.absolute(step)
    count = (ops.maximum(distance, 0) + stride - 1) / stride
    if fixed_step is None:
        [length] = ops.measure(count, low=0)
        return ops.gather(x, [first + ops.iota(length) * step], axis)
    offset, length = ops.measure(dynamic.stacked([first + back, count]), low=0)
    return ops.narrow(x, axis, offset - int(fixed_step < 0), length, fixed_step)


def _forward(start: Dim, end: Dim, size: Dim) -> tuple[Dim, Dim]:
    """Where a slice starts, and how far it runs, which is negative if it is empty.

    The length is the next operator's size, so it is clamped no more than it has to be.
    """
    first, stop = maximum(_position(start, size), 0), _position(end, size)
    if isinstance(start, int) and -FAR < start < 0 and stop == size:
        return first, minimum(-start, size)
    return minimum(first, size), minimum(stop - first, size - first)


def _backward(start: Dim, end: Dim, size: Dim) -> tuple[Dim, Dim]:
    position = _position(start, size)
    first = size - 1 if position in (size, size - 1) else clamp(position, 0, size - 1)
    return first, first - maximum(_position(end, size), -1)


def _position(index: Dim, size: Dim) -> Dim:
    """An index counted from the front. It may still lie beyond either end."""
    if isinstance(index, int) and abs(index) >= FAR and not isinstance(size, int):
        return size if index > 0 else -1
    is_negative = clamp(-index, 0, 1)
    return index + is_negative * size
