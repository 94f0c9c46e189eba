"""Operators that make tensors out of attributes and sizes."""

import math
from typing import Any

import numpy as np

from tensorkiln import dtypes, ops
from tensorkiln.dtypes import Array
from tensorkiln.frontend.onnx.element_types import dtype_of
from tensorkiln.frontend.onnx.operators import dynamic, static
from tensorkiln.frontend.onnx.operators.common import as_scalar
from tensorkiln.frontend.onnx.operators.registry import Floats, Ints, converts
from tensorkiln.graph import Node
from tensorkiln.ops.type_rules import check, check_same_dtype
from tensorkiln.symbolic import Dim, Expr, ceil_div, maximum

_MUST_BE_FINITE = "its bounds must be finite"


@converts("Constant")
def constant(
    *,
    value: Array | None = None,
    sparse_value: Array | None = None,
    value_float: float | None = None,
    value_floats: Floats | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
    value_string: str | None = None,
    value_strings: tuple[str, ...] | None = None,
) -> Node:
    forms = [
        (value, None),
        (sparse_value, None),
        (value_float, dtypes.float32),
        (value_floats, dtypes.float32),
        (value_int, dtypes.int64),
        (value_ints, dtypes.int64),
        (value_string, dtypes.string),
        (value_strings, dtypes.string),
    ]
    given = [ops.constant(each, dtype) for each, dtype in forms if each is not None]
    check(len(given) == 1, f"it must have one value, not {len(given)}")
    return given[0]


@converts("ConstantOfShape")
def constant_of_shape(shape: Node, *, value: Array | None = None) -> Node:
    fill = as_scalar(ops.constant(np.float32(0) if value is None else value))
    return ops.broadcast_to(fill, static.sizes(shape, "ConstantOfShape's shape", low=0))


@converts("Shape")
def shape_of(x: Node, *, start: int = 0, end: int | None = None) -> Node:
    return ops.dims(x.shape[start:end])


@converts("Size")
def size_of(x: Node) -> Node:
    return ops.dims(x.size)


@converts("EyeLike")
def eye_like(x: Node, *, dtype: int | None = None, k: int = 0) -> Node:
    check(x.rank == 2, "it needs a matrix")
    on_diagonal = ops.equal(ops.positions(x.shape, 1) - ops.positions(x.shape, 0), k)
    return ops.cast(on_diagonal, x.dtype if dtype is None else dtype_of(dtype))


@converts("Range")
def arange(start: Node, limit: Node, delta: Node, *, stash_type: int = 1) -> Node:
    """`stash_type` only concerns 16-bit floats."""
    check_same_dtype(start, limit, delta)
    first, last, step = map(_bound, (start, limit, delta))
    check(step != 0, "its delta can't be 0")
    if first is None or last is None or step is None or isinstance(step, Expr):
        [count] = ops.measure(_count_steps(*map(as_scalar, (start, limit, delta))), low=0)
    else:
        count = _steps_between(first, last, step)
    values = ops.cast(ops.iota(count), start.dtype)
    values = values if step == 1 else values * as_scalar(delta)
    return values if first == 0 else values + as_scalar(start)


def _bound(node: Node) -> Any:
    """Exporters cast a length to float to count up to it, so look behind the cast."""
    if node.op is ops.CAST and node.inputs[0].op is ops.DIMS and dtypes.is_float(node.dtype):
        node = node.inputs[0]
    return static.partly_known(as_scalar(node), "Range's bounds")[0]


def _count_steps(start: Node, limit: Node, delta: Node) -> Node:
    delta = dynamic.checked(delta, ops.bit_not(ops.equal(delta, 0)), "its delta can't be 0")
    if dtypes.is_float(start.dtype):
        start, limit, delta = (ops.cast(x, dtypes.float64) for x in (start, limit, delta))
        count = ops.ceil((limit - start) / delta)
        count = dynamic.checked(count, ops.less(ops.absolute(count), math.inf), _MUST_BE_FINITE)
        return ops.cast(ops.maximum(count, 0), dtypes.int64)
    start, limit, delta = (ops.cast(x, dtypes.int64) for x in (start, limit, delta))
    rises = ops.less(0, delta)
    low, high = ops.where(rises, start, limit), ops.where(rises, limit, start)
    # Read as unsigned, the distance is right even where it wraps.
    distance, stride = (ops.cast(x, dtypes.uint64) for x in (high - low, ops.absolute(delta)))
    return ops.where(ops.less(low, high), (distance - 1) / stride + 1, 0)


def _steps_between(start: Any, limit: Any, step: float) -> Dim:
    numbers = [n for n in (start, limit, step) if not isinstance(n, Expr)]
    check(all(map(math.isfinite, numbers)), _MUST_BE_FINITE)
    # Scaled by a common denominator, floats become integers that the algebra can divide.
    scale = math.lcm(*(n.as_integer_ratio()[1] for n in numbers))
    if len(numbers) == 3 and scale > 1:
        return max(math.ceil((limit - start) / step), 0)
    first, last, stride = (
        n * scale if isinstance(n, Expr) else int(n * scale) for n in (start, limit, step)
    )
    distance = last - first if step > 0 else first - last
    return maximum(ceil_div(distance, stride if step > 0 else -stride), 0)
