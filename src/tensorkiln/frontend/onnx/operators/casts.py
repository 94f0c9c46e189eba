"""Changes of dtype."""

import math
from typing import Literal

from tensorkiln import dtypes, ops
from tensorkiln.dtypes import DType
from tensorkiln.frontend.onnx.element_types import dtype_of
from tensorkiln.frontend.onnx.operators.common import as_float
from tensorkiln.frontend.onnx.operators.float_sizes import truncated_sizes
from tensorkiln.frontend.onnx.operators.registry import converts
from tensorkiln.frontend.onnx.operators.text import cast_string
from tensorkiln.graph import Node

RoundMode = Literal["up", "down", "nearest"]


@converts("Cast")
def cast(x: Node, *, to: int, saturate: int = 1, round_mode: RoundMode = "up") -> Node:
    return converted(x, dtype_of(to), saturate, round_mode)


@converts("CastLike")
def cast_like(x: Node, target: Node, *, saturate: int = 1, round_mode: RoundMode = "up") -> Node:
    return converted(x, target.dtype, saturate, round_mode)


def converted(x: Node, dtype: DType, saturate: int = 1, round_mode: RoundMode = "up") -> Node:
    """A cast as ONNX defines it. `saturate` and `round_mode` only concern 8-bit floats."""
    if x.dtype == dtype:
        return x
    if dtype == dtypes.string:
        return cast_string(ops.cast(x, dtypes.widened(x.dtype)), dtype)
    if x.dtype == dtypes.string:
        x = cast_string(x, dtypes.float64 if dtype in dtypes.NARROW else dtype)
    if sizes := truncated_sizes(x, dtype):
        return sizes
    if dtype.name == "float8_e8m0fnu":
        x = _power_of_two(x, saturate, round_mode)
    elif dtype in dtypes.FLOAT8S and saturate:
        largest = float(dtypes.float_info(dtype).max)
        x = ops.clip(as_float(ops.cast(x, dtypes.widened(x.dtype))), -largest, largest)
    return ops.cast(x, dtype)


def _power_of_two(x: Node, saturate: int, round_mode: RoundMode) -> Node:
    """The magnitude, rounded by carrying into its exponent and then clearing its fraction."""
    least, largest, one = 2.0**-127, 2.0**127, 1 << 52
    size = ops.absolute(ops.cast(x, dtypes.float64))
    bits = (
        ops.bitcast(size, dtypes.int64)
        + {"up": one - 1, "nearest": one // 2, "down": 0}[round_mode]
    )
    power = ops.bitcast(ops.bit_and(bits, -one), dtypes.float64)
    if saturate:
        return ops.where(ops.is_nan(size), math.nan, ops.clip(power, least, largest))
    return ops.where(ops.less_equal(least, size), power, math.nan)


@converts("BitCast")
def bit_cast(x: Node, *, to: int) -> Node:
    """A bool is the byte 0 or 1, and every byte but 0 reads as true."""
    dtype = dtype_of(to)
    x = ops.cast(x, dtypes.uint8) if x.dtype == dtypes.bool_ else x
    if dtype == dtypes.bool_:
        return ops.cast(ops.bitcast(x, dtypes.uint8), dtype)
    return ops.bitcast(x, dtype)
