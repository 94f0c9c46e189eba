"""Reductions, the positions of extremes, and running totals."""

import math
from collections.abc import Callable
from typing import Literal

from tensorkiln import ops
from tensorkiln.frontend.onnx.operators import static
from tensorkiln.frontend.onnx.operators.common import as_float, flip
from tensorkiln.frontend.onnx.operators.registry import Ints, converts
from tensorkiln.graph import Node
from tensorkiln.ops.reductions import Combiner

Reduction = Callable[[Node, Ints], Node]  # keeps the axes, with size 1


def _sum(x: Node, axes: Ints) -> Node:
    return ops.reduce(x, "add", axes)


def _log_sum_exp(x: Node, axes: Ints) -> Node:
    """Shifting by the peak avoids overflow. An infinite peak would only make NaNs, so it isn't."""
    peak = ops.reduce(x, "maximum", axes)
    shift = ops.where(ops.less(ops.absolute(peak), math.inf), peak, 0)
    return ops.log(_sum(ops.exp(x - shift), axes)) + shift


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
        listed = (
            () if axes is None or axes.size == 0 else static.integers(axes, f"{op_type}'s axes")
        )
        if listed or noop_with_empty_axes:
            return over(x, listed, keepdims)
        return by_attribute(x, keepdims=keepdims)


def _register_arg_extreme(op_type: str, combine: Literal["maximum", "minimum"]) -> None:
    @converts(op_type)
    def arg_extreme(
        x: Node, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Node:
        kept = ops.arg_extreme(x, combine, axis, last=bool(select_last_index))
        return kept if keepdims else ops.squeeze(kept, [axis])


def _register_running_total(op_type: str, combine: Combiner) -> None:
    @converts(op_type)
    def running_total(x: Node, axis: Node, *, exclusive: int = 0, reverse: int = 0) -> Node:
        along = ops.normalize_axis(static.integer(axis, f"{op_type}'s axis"), x.rank)
        x = flip(x, along) if reverse else x
        if exclusive:
            pads = [(int(other == along), 0) for other in range(x.rank)]
            delayed = ops.pad(x, pads, ops.identity_of(combine, x.dtype))
            x = ops.narrow(delayed, along, 0, x.shape[along])
        totals = ops.scan(x, combine, along)
        return flip(totals, along) if reverse else totals


for _op_type, _reduction in _REDUCTIONS.items():
    _register_reduction(_op_type, _reduction)
_register_arg_extreme("ArgMax", "maximum")
_register_arg_extreme("ArgMin", "minimum")
_register_running_total("CumSum", "add")
_register_running_total("CumProd", "mul")
