"""Gives quantized products the instructions that multiply several integers in each lane."""

import numpy as np

from tensorkiln import dtypes, ops
from tensorkiln.backends.cpu import microkernels
from tensorkiln.backends.cpu.microkernels import Microkernel
from tensorkiln.backends.cpu.operators import (
    QUANTIZE_ROWS,
    QUANTIZED_MATMUL,
    RowPacking,
    suits_winograd,
)
from tensorkiln.dtypes import DType
from tensorkiln.graph import Node
from tensorkiln.passes.requantizing import dequantized, split_number
from tensorkiln.passes.rewriting import Declined
from tensorkiln.symbolic import hint, product, prove_below
from tensorkiln.targets import Target

MIN_QDQ_DEPTH = 48


def use_integer_dot(node: Node, target: Target) -> Node | Declined:
    """Takes the first microkernel whose dtypes both operands' values can be brought into."""
    x, weights = node.inputs
    if x.dtype != dtypes.int32 or weights.op not in (ops.CONSTANT, ops.DECODE):
        return Declined("it is not a product of int32 values and constant weights")
    low, high = _range_of(weights)
    for each in microkernels.MICROKERNELS:
        is_dot = each.accumulator == node.dtype.name != each.left and not each.is_blocked
        if is_dot and each.runs_on(target):
            fitting = (
                n for n in each.weights if np.iinfo(n).min <= low and high <= np.iinfo(n).max
            )
            if (element := next(fitting, None)) and _divides_into(node, each.group):
                offset = _offset_into(np.dtype(each.left), x, _summed_axes(node))
                if offset is not None:
                    return _with_microkernel(node, each, element, offset)
    return Declined("no microkernel's dtypes hold its values")


def keep_codes_integers(node: Node, target: Target) -> Node | Declined:
    """`(a * s) @ (w * t)` is `(a @ w) * (s * t)`, so a QDQ model's products can be of its codes."""
    x, weights = node.inputs
    is_bytes = weights.op is ops.DECODE and weights.attrs["encoding"] == ops.Encoding("int8")
    if not is_bytes or len(weights.inputs) != 1 or node.dtype != dtypes.float32:
        return Declined("its weights are not bytes whose scales have moved after it")
    views = []
    while x.op.kind == "view":
        views.append(x)
        x = x.inputs[0]
    scale = ops.uniform_value(x.inputs[1]) if x.op.name == "mul" else None
    if scale is None or x.inputs[0].op is not ops.CAST or ops.is_channelwise(node):
        return Declined("its input is not dequantized with one scale, or it is depthwise")
    counts = ops.cast(x.inputs[0].inputs[0], dtypes.int32)
    is_whole = dtypes.is_integer(x.inputs[0].inputs[0].dtype)
    low, high = _range_of(x.inputs[0].inputs[0]) if is_whole else (-np.inf, np.inf)
    depth = product(weights.shape[2:]) if node.op is ops.CONV else weights.shape[-2]
    if max(-low, high) > 255 or not prove_below(depth * 255 * 128, 2**31):
        return Declined("its input is not of bytes, or a sum might overflow")
    if prove_below(depth, MIN_QDQ_DEPTH):
        return Declined("with short sums, floats are as quick")
    if _byte_dtype(target) is None and (
        "ssse3" not in target.extensions or (node.op is ops.CONV and suits_winograd(node))
    ):
        return Declined("it would multiply pairs of int16, and floats are quicker here")
    for view in reversed(views):
        counts = view.with_inputs([counts])
    sums = node.with_inputs([counts, weights.with_inputs(weights.inputs, dtype=dtypes.int32)])
    return ops.cast(sums, dtypes.float32) * scale


def bytes_in_a_step(conv: Node, target: Target) -> int:
    """How many terms a convolution is likely to sum in each lane at once. It is only a guess."""
    x, weights = conv.inputs
    is_qdq = weights.op is ops.DECODE and dequantized(x) is not None
    is_deep = hint(product(weights.shape[2:])) >= MIN_QDQ_DEPTH
    return 4 if is_qdq and is_deep and _byte_dtype(target) is not None else 1


def match_sign_of_codes(node: Node, target: Target) -> Node | Declined:
    """A dot product takes bytes of one sign. If every user reads those, only they are stored."""
    (codes,), wanted = node.inputs, _byte_dtype(target)
    is_rounded = codes.op is ops.CAST and dtypes.is_float(codes.inputs[0].dtype)
    if (
        codes.dtype not in (dtypes.int8, dtypes.uint8)
        or node.dtype != dtypes.int32
        or not is_rounded
    ):
        return Declined("it doesn't widen bytes that were just rounded")
    if wanted is None or wanted == codes.dtype:
        return Declined("this processor multiplies them as they are")
    shift = int(dtypes.lowest(wanted) - dtypes.lowest(codes.dtype))
    return ops.cast(ops.bit_xor(ops.bitcast(codes, wanted), shift), node.dtype) - shift


def _byte_dtype(target: Target) -> DType | None:
    """That of the left operand, if the processor has a dot product of bytes."""
    weights = ops.Encoding("int8")
    for left in (dtypes.uint8, dtypes.int8):
        if microkernels.find_microkernel(target, left, weights, dtypes.int32):
            return left
    return None


def _less_a_number(x: Node) -> tuple[Node, float]:
    rest, zero = split_number(x, "sub")
    return rest, zero or 0


def merge_zero_points(node: Node) -> Node | Declined:
    """Integers wrap alike in any order."""
    inner, second = _less_a_number(node)
    x, first = _less_a_number(inner)
    if node.dtype != dtypes.int32 or x is inner or abs(first + second) >= 2**31:
        return Declined("it doesn't subtract two numbers from int32 values")
    return x - (first + second) if first + second else x


def center_in_int16(node: Node, target: Target) -> Node | Declined:
    """Pairs are multiplied without their zero point. If all read those, only they are stored."""
    wide, zero = _less_a_number(node)
    is_widened = wide.op is ops.CAST and wide.inputs[0].dtype in (dtypes.int8, dtypes.uint8)
    if node.dtype != dtypes.int32 or not is_widened or abs(zero) > 255:
        return Declined("it doesn't take a zero point from bytes")
    if _byte_dtype(target) is not None or "ssse3" not in target.extensions:
        return Declined("this processor doesn't multiply them in pairs")
    return ops.cast(ops.cast(wide.inputs[0], dtypes.int16) - zero, node.dtype)


def _as_codes(x: Node, offset: Node, dtype: DType) -> Node:
    """`x + offset`, which may be the very codes that `x` was made from."""
    (wide, zero), added = _less_a_number(x), ops.uniform_value(offset)
    if added == zero and wide.op is ops.CAST and wide.inputs[0].dtype == dtype:
        return wide.inputs[0]
    return ops.cast(x if added == 0 else x + offset, dtype)


def use_integer_blocks(node: Node, target: Target) -> Node | Declined:
    """Rounded activations are multiplied as their codes, if their blocks are the weights' own."""
    x, weights = node.inputs
    if x.op is not ops.ROUND_BLOCKS or weights.op is not ops.DECODE or weights.rank != 2:
        return Declined("it is not a product of rounded values and encoded weights")
    encoding = weights.attrs["encoding"]
    if (encoding.axis, encoding.block) != (0, x.attrs["block"]):
        return Declined("the blocks of its operands differ")
    for left in (dtypes.int8, dtypes.int16):
        if found := microkernels.find_microkernel(target, left, encoding, dtypes.int32):
            zero = encoding.zero + microkernels.code_offset(encoding, np.dtype(found.codes))
            packing = RowPacking(left, encoding.block, found.group, zero, found.rows)
            rows = QUANTIZE_ROWS(x.inputs[0], packing=packing)
            return QUANTIZED_MATMUL(rows, weights, packing=packing)
    return Declined("no microkernel takes its codes")


def _with_microkernel(node: Node, microkernel: Microkernel, element: str, offset: Node) -> Node:
    """`(q - z) @ w` is `q @ w - z * sum(w)`, even if it wraps."""
    (x, weights), attrs, is_conv = node.inputs, dict(node.attrs), node.op is ops.CONV
    values = (weights.inputs or [weights])[0].attrs["value"]
    is_centered = ops.uniform_value(offset) == 0
    left, zero = np.dtype(microkernel.left), ops.uniform_value(offset)
    if is_conv and not is_centered:  # padding must stand for 0 too
        pads, attrs["pads"] = [(0, 0), (0, 0), *attrs["pads"]], ((0, 0),) * (x.rank - 2)
        if zero is not None and dtypes.lowest(left) <= zero <= dtypes.highest(left):
            x = ops.pad(_as_codes(x, offset, left), pads, zero)
        else:
            x = _as_codes(ops.pad(x, pads), offset, left)
    else:
        x = _as_codes(x, offset, left)
    mine, theirs = (1, 2) if is_conv else (x.rank - 1, values.ndim - 2)
    if spare := -values.shape[theirs] % microkernel.group:
        values = np.pad(values, [(0, spare * (axis == theirs)) for axis in range(values.ndim)])
        x = ops.pad(x, [(0, spare * (axis == mine)) for axis in range(x.rank)])
    weights = ops.DECODE(ops.constant(values), encoding=ops.Encoding(element), dtype=node.dtype)
    sums = node.op(x, weights, accumulator=node.dtype, **attrs)
    if is_centered:
        return sums
    if is_conv:
        totals = values.sum(tuple(range(2, values.ndim))).reshape(1, -1, *[1] * (x.rank - 2))
    else:
        totals = values.sum(-2, keepdims=True)
    if zero is not None:
        return sums - ops.constant((totals * int(zero)).astype(np.int32))
    return sums - offset * ops.constant(totals.astype(np.int32))


def _summed_axes(node: Node) -> range:
    """Those of the first operand along which a sum takes its terms."""
    return range(1 if node.op is ops.CONV else node.rank - 1, node.rank)


def _offset_into(dtype: DType, x: Node, summed: range) -> Node | None:
    """What to add for `x` to fit in the dtype. It is the same throughout each sum."""
    if _fits(x, dtype):
        return ops.constant(0, x.dtype)
    (low, high), span = _range_of(x), dtypes.highest(dtype) - dtypes.lowest(dtype)
    if span > 255:  # a wider one is only worth having if it needs no correction
        return None
    if high - low <= span:
        return ops.constant(np.array(dtypes.lowest(dtype) - low).astype(x.dtype))
    if x.op.name != "sub" or x.inputs[1].op is not ops.BROADCAST:
        return None
    (low, high), (zero,) = _range_of(x.inputs[0]), x.inputs[1].inputs
    if high - low > span or any(zero.shape[axis] != 1 for axis in summed):
        return None
    shift = dtypes.lowest(dtype) - low
    if (value := ops.uniform_value(zero)) is not None:
        return ops.constant(np.array(int(value) + shift).astype(x.dtype))
    return zero + shift


def _divides_into(node: Node, count: int) -> bool:
    """Channels can be added to make up the count, unless they are in groups."""
    shape = node.inputs[1].shape
    return node.op is not ops.CONV or shape[0] == 1 or shape[2] % count == 0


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
    if node.op.kind == "view" or node.op in (ops.CAST, ops.DECODE, ops.PAD):
        ends = [*_range_of(node.inputs[0], depth - 1), node.attrs.get("value", 0)]
    elif node.op.name == "sub":
        (a, b), (c, d) = (_range_of(operand, depth - 1) for operand in node.inputs)
        ends = [a - d, b - c]
    else:
        return low, high
    return (min(ends), max(ends)) if low <= min(ends) and max(ends) <= high else (low, high)
