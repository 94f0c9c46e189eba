"""Reductions, the positions of extremes, and running totals."""

from collections.abc import Callable
from typing import Literal

from tensorkiln import dtypes, ops
from tensorkiln.frontend.onnx.operators import dynamic, static
from tensorkiln.frontend.onnx.operators.common import as_float, as_scalar
from tensorkiln.frontend.onnx.operators.registry import Ints, converts
from tensorkiln.graph import Node
from tensorkiln.ops.reductions import Combiner
from tensorkiln.ops.type_rules import check

Reduction = Callable[[Node, Ints], Node]  # keeps the axes, with size 1


def _sum(x: Node, axes: Ints) -> Node:
    return ops.reduce(x, "add", axes)


def _log_sum_exp(x: Node, axes: Ints) -> Node:
    return ops.log_sum_exp(x, axes, ops.reduce(x, "maximum", axes))


def _in_floats(reduction: Reduction) -> Reduction:
    return lambda x, axes: ops.cast(reduction(as_float(x), axes), x.dtype)


_REDUCTIONS: dict[str, Reduction] = {
    "ReduceL1": lambda x, axes: _sum(ops.absolute(x), axes),
    "ReduceL2": _in_floats(lambda x, axes: ops.sqrt(_sum(x * x, axes))),
    "ReduceLogSum": _in_floats(lambda x, axes: ops.log(_sum(x, axes))),
    "ReduceLogSumExp": _in_floats(_log_sum_exp),
    "ReduceMax": lambda x, axes: ops.reduce(x, "maximum", axes),
    "ReduceMean": ops.mean,
    "ReduceMin": lambda x, axes: ops.reduce(x, "minimum", axes),
    "ReduceProd": lambda x, axes: ops.reduce(x, "mul", axes),
    "ReduceSum": _sum,
    "ReduceSumSquare": lambda x, axes: _sum(x * x, axes),
}


def _over_axes_from_data(
    reduction: Reduction, x: Node, axes: Node, keepdims: int, noop_with_empty_axes: int
) -> Node:
    """Each axis becomes two, (n, 1) if it stays and (1, n) if not, and the odd ones are reduced."""
    is_reduced = dynamic.listed(dynamic.axis_table(axes, x.rank, "the axes"))
    if not noop_with_empty_axes and not isinstance(axes.size, int):
        is_reduced = ops.bit_or(is_reduced, ops.equal(ops.dims(axes.size), 0))
    is_whole = ops.equal(ops.unsqueeze(is_reduced, [1]), ops.constant([False, True]))
    pairs = ops.measure(ops.where(is_whole, ops.unsqueeze(ops.dims(x.shape), [1]), 1), low=0)
    y = reduction(ops.reshape(x, pairs), tuple(range(1, len(pairs), 2)))
    if keepdims:
        return ops.reshape(y, pairs[::2])
    count = dynamic.length_of(axes, "a reduction's axes")
    check(count <= x.rank, f"{count} axes were given for {x.rank}")
    return ops.reshape(y, dynamic.without_axes(x.shape, is_reduced, count))


def _register_reduction(op_type: str, reduction: Reduction) -> None:
    def over(x: Node, axes: Ints, keepdims: int) -> Node:
        kept = reduction(x, axes)
        return kept if keepdims else ops.squeeze(kept, axes)

    @converts(op_type)
    def by_attribute(x: Node, *, axes: Ints = (), keepdims: int = 1) -> Node:
        return over(x, axes or tuple(range(x.rank)), keepdims)

    @converts(op_type, since=13 if op_type == "ReduceSum" else 18)
    def by_operand(
        x: Node, axes: Node | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Node:
        if axes is None or axes.size == 0:
            listed: Ints | None = ()
        elif (listed := static.integers_if_fixed(axes, f"{op_type}'s axes")) is None:
            return _over_axes_from_data(reduction, x, axes, keepdims, noop_with_empty_axes)
        if listed or noop_with_empty_axes:
            return over(x, listed or (), keepdims)
        return by_attribute(x, keepdims=keepdims)


def _register_arg_extreme(op_type: str, combine: Literal["maximum", "minimum"]) -> None:
    @converts(op_type)
    def arg_extreme(
        x: Node, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Node:
        kept = ops.arg_extreme(x, combine, axis, last=bool(select_last_index))
        return kept if keepdims else ops.squeeze(kept, [axis])


def _around_axis_from_data(x: Node, axis: Node) -> Node:
    """`x` as (everything before the axis, the axis, everything after it)."""
    table = dynamic.axis_table(axis, x.rank, "the axis")
    reached = ops.scan(ops.cast(table, dtypes.int64), "add", 1)
    part = 2 * reached - ops.cast(table, dtypes.int64)  # for the middle of five: 0 0 1 2 2
    sizes = ops.where(ops.equal(part, ops.unsqueeze(ops.iota(3), [1])), ops.dims(x.shape), 1)
    return ops.reshape(x, ops.measure(ops.reduce(sizes, "mul", [1]), low=0))


def _register_running_total(op_type: str, combine: Combiner) -> None:
    def along(x: Node, axis: int, exclusive: int, reverse: int) -> Node:
        x = ops.flip(x, axis) if reverse else x
        if exclusive:
            pads = [(int(other == axis), 0) for other in range(x.rank)]
            delayed = ops.pad(x, pads, ops.identity_of(combine, x.dtype))
            x = ops.narrow(delayed, axis, 0, x.shape[axis])
        totals = ops.scan(x, combine, axis)
        return ops.flip(totals, axis) if reverse else totals

    @converts(op_type)
    def running_total(x: Node, axis: Node, *, exclusive: int = 0, reverse: int = 0) -> Node:
        axis = as_scalar(axis)
        if fixed := static.integers_if_fixed(axis, f"{op_type}'s axis"):
            return along(x, ops.normalize_axis(fixed[0], x.rank), exclusive, reverse)
        return ops.reshape(along(_around_axis_from_data(x, axis), 1, exclusive, reverse), x.shape)


for _op_type, _reduction in _REDUCTIONS.items():
    _register_reduction(_op_type, _reduction)
_register_arg_extreme("ArgMax", "maximum")
_register_arg_extreme("ArgMin", "minimum")
_register_running_total("CumSum", "add")
_register_running_total("CumProd", "mul")
