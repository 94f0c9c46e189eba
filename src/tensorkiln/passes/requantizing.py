"""Keeps a QDQ network in bytes where it only moves them: through concats, views and max pools."""

import math
from typing import NamedTuple

from tensorkiln import dtypes, ops
from tensorkiln.dtypes import DType
from tensorkiln.graph import Graph, Node
from tensorkiln.passes.rewriting import Declined, Rules, rewrite

BYTES = (dtypes.int8, dtypes.uint8)
MIN_SCALE, MAX_SCALE = 2.0**-100, 2.0**100  # so that a byte times it is a normal number

_rules = Rules()


class Grid(NamedTuple):
    """The numbers that a dtype's codes stand for."""

    dtype: DType
    scale: float
    zero: float


def quantize_early(graph: Graph) -> Graph:
    has_bytes = any(node.op is ops.CAST and node.dtype in BYTES for node in graph.nodes)
    return rewrite(graph, _rules) if has_bytes else graph


def split_number(node: Node, name: str) -> tuple[Node, float | None]:
    """Its first operand and its second, if it is that function and the second is one number."""
    number = ops.uniform_value(node.inputs[1]) if node.op.name == name else None
    return (node, None) if number is None else (node.inputs[0], number)


def dequantized(node: Node) -> tuple[Node, Grid] | None:
    """The codes that it is made from, with one scale."""
    real, scale = split_number(node, "mul")
    if node.dtype != dtypes.float32 or real.op is not ops.CAST or not _is_moderate(scale):
        return None
    wide, zero = split_number(real.inputs[0], "sub")
    if wide.op is not ops.CAST or wide.dtype != dtypes.int32 or wide.inputs[0].dtype not in BYTES:
        return None
    assert scale
    return wide.inputs[0], Grid(wide.inputs[0].dtype, scale, zero or 0)


def _quantized(node: Node) -> tuple[Node, Grid] | None:
    """The values that it rounds to codes, with one scale."""
    whole, zero = split_number(node.inputs[0], "add")
    if node.dtype not in BYTES or whole.op.name != "rint" or whole.dtype != dtypes.float32:
        return None
    x, scale = split_number(whole.inputs[0], "div")
    if scale is None:  # dividing by a power of two has become multiplying
        x, factor = split_number(x, "mul")
        scale = 1 / factor if factor and abs(math.frexp(factor)[0]) == 0.5 else None
    return (x, Grid(node.dtype, scale, zero or 0)) if scale and _is_moderate(scale) else None


def _is_moderate(scale: float | None) -> bool:
    return scale is not None and MIN_SCALE < scale < MAX_SCALE


def _shows_codes(node: Node) -> bool:
    while node.op.kind == "view":
        node = node.inputs[0]
    return dequantized(node) is not None


@_rules(ops.CAST)
def quantize_before_moving(node: Node) -> Node | Declined:
    """Quantizing keeps the order of numbers, and undoes dequantizing on the same grid."""
    if (found := _quantized(node)) is None:
        return Declined("it doesn't quantize to bytes with one scale")
    x, grid = found
    if (source := dequantized(x)) is not None:
        is_same = source[1] == grid and abs(grid.zero) <= 255
        return source[0] if is_same else Declined("the scale or the zero point changes")
    is_max_pool = x.op is ops.POOL and x.attrs["combine"] == "maximum"
    moves = is_max_pool or x.op is ops.CONCAT or x.op.kind == "view"
    if not moves or not all(map(_shows_codes, x.inputs)):
        return Declined("its values aren't codes that have only been moved")
    steps = (ops.rint(piece / grid.scale) for piece in x.inputs)
    return x.with_inputs([ops.cast(each + grid.zero, grid.dtype) for each in steps])
