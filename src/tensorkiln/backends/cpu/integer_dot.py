"""Gives quantized products the instructions that multiply several integers in each lane."""

from typing import NamedTuple

import numpy as np

from tensorkiln import dtypes, ops
from tensorkiln.backends.cpu import operators
from tensorkiln.dtypes import Array, DType
from tensorkiln.graph import Node
from tensorkiln.passes.rewriting import Declined
from tensorkiln.targets import Target


def pair_small_integers(node: Node) -> Node | Declined:
    """Every processor multiplies and adds pairs of int16."""
    if not (_has_weights_in(node, dtypes.int16) and _fits(node.inputs[0], dtypes.int16)):
        return Declined("it is not a product of int16 values and int16 weights")
    if not _divides_into(node, 2):
        return Declined("its groups have an odd number of channels")
    x, values, axis = _in_multiples(node, ops.cast(node.inputs[0], dtypes.int16), 2)
    op = operators.PAIRED_CONV if node.op is ops.CONV else operators.PAIRED_MATMUL
    return op(x, ops.constant(operators.pair_up(values, axis)), **node.attrs)


def multiply_bytes(node: Node, target: Target) -> Node | Declined:
    """Some do so with fours of bytes. `(q - z) @ w` is `q @ w - z * sum(w)`, even if it wraps."""
    if not (target.byte_factor and _has_weights_in(node, dtypes.int8) and _divides_into(node, 4)):
        return Declined("the processor or the weights don't suit")
    x, dtype, attrs = node.inputs[0], np.dtype(target.byte_factor), dict(node.attrs)
    if (offset := _offset_into(dtype, x, _summed_axes(node))) is None:
        return Declined("its other operand isn't bytes less a zero point")
    is_centered = ops.uniform_value(offset) == 0
    if node.op is ops.CONV and not is_centered:  # padding must stand for 0 too
        x = ops.pad(x, [(0, 0), (0, 0), *attrs["pads"]])
        attrs["pads"] = ((0, 0),) * (x.rank - 2)
    shifted = ops.cast(x if is_centered else x + offset, dtype)
    shifted, values, axis = _in_multiples(node, shifted, 4)
    op = operators.QUAD_CONV if node.op is ops.CONV else operators.QUAD_MATMUL
    sums = op(shifted, ops.constant(operators.in_words(values.astype(np.int8), axis)), **attrs)
    if is_centered:
        return sums
    if node.op is ops.CONV:
        totals = values.sum(tuple(range(2, values.ndim))).reshape(1, -1, *[1] * (x.rank - 2))
    else:
        totals = values.sum(-2, keepdims=True)
    return sums - offset * ops.constant(totals.astype(np.int32))


def _summed_axes(node: Node) -> range:
    """Those of the first operand along which a sum takes its terms."""
    return range(1 if node.op is ops.CONV else node.rank - 1, node.rank)


def _offset_into(dtype: DType, x: Node, summed: range) -> Node | None:
    """What to add for `x` to fit in a byte. It is the same throughout each sum."""
    if _fits(x, dtype):
        return ops.constant(0, x.dtype)
    low, high = _range_of(x)
    if high - low <= 255:
        return ops.constant(np.array(dtypes.lowest(dtype) - low).astype(x.dtype))
    if x.op.name != "sub" or x.inputs[1].op is not ops.BROADCAST:
        return None
    (low, high), (zero,) = _range_of(x.inputs[0]), x.inputs[1].inputs
    if high - low > 255 or any(zero.shape[axis] != 1 for axis in summed):
        return None
    shift = dtypes.lowest(dtype) - low
    if (value := ops.uniform_value(zero)) is not None:
        return ops.constant(np.array(int(value) + shift).astype(x.dtype))
    return zero + shift


def _has_weights_in(node: Node, dtype: DType) -> bool:
    weights = node.inputs[1]
    return node.dtype == dtypes.int32 and weights.op is ops.CONSTANT and _fits(weights, dtype)


def _divides_into(node: Node, count: int) -> bool:
    """Channels can be added to make up the count, unless they are in groups."""
    shape = node.inputs[1].shape
    return node.op is not ops.CONV or shape[0] == 1 or shape[2] % count == 0


class _Operands(NamedTuple):
    x: Node
    weights: Array
    summed: int  # the weights' axis


def _in_multiples(node: Node, x: Node, count: int) -> _Operands:
    values = node.inputs[1].attrs["value"]
    mine, theirs = (1, 2) if node.op is ops.CONV else (x.rank - 1, values.ndim - 2)
    if spare := -values.shape[theirs] % count:
        values = np.pad(values, [(0, spare * (axis == theirs)) for axis in range(values.ndim)])
        x = ops.pad(x, [(0, spare * (axis == mine)) for axis in range(x.rank)])
    return _Operands(x, values, theirs)


def _fits(node: Node, dtype: DType) -> bool:
    low, high = _range_of(node)
    return dtypes.lowest(dtype) <= low and high <= dtypes.highest(dtype)


def _range_of(node: Node, depth: int = 8) -> tuple[float, float]:
    """Bounds on an integer tensor's elements."""
    low, high = dtypes.lowest(node.dtype), dtypes.highest(node.dtype)
    if node.op is ops.CONSTANT:
        return int(node.attrs["value"].min(initial=0)), int(node.attrs["value"].max(initial=0))
    if depth == 0 or not all(dtypes.is_integer(operand.dtype) for operand in node.inputs):
        return low, high
    if node.op.kind == "view" or node.op in (ops.CAST, ops.PAD):
        ends = [*_range_of(node.inputs[0], depth - 1), node.attrs.get("value", 0)]
    elif node.op.name == "sub":
        (a, b), (c, d) = (_range_of(operand, depth - 1) for operand in node.inputs)
        ends = [a - d, b - c]
    else:
        return low, high
    return (min(ends), max(ends)) if low <= min(ends) and max(ends) <= high else (low, high)
