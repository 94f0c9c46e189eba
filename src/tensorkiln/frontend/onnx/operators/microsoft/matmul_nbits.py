"""Weights of a few bits each, packed into bytes, with a scale for each block of them."""

from typing import Literal

from tensorkiln import dtypes, ops
from tensorkiln.frontend.onnx.operators.common import along, check_rank, shaped
from tensorkiln.frontend.onnx.operators.microsoft.fused import biased
from tensorkiln.frontend.onnx.operators.quantization import dequantize, real_values, unpacked
from tensorkiln.frontend.onnx.operators.registry import converts
from tensorkiln.frontend.onnx.operators.widening import narrowed
from tensorkiln.graph import Node, rebuild, topological
from tensorkiln.ops.type_rules import check
from tensorkiln.symbolic import ceil_div

INT8_LEVEL = 4
# What each code of bitsandbytes stands for, as a fraction of its block's largest magnitude.
_FP4 = tuple(sign * n / 12 for sign in (1, -1) for n in (0, 1 / 16, 8, 12, 4, 6, 2, 3))
_NF4 = (
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)


def _midpoint(bits: int) -> Node:
    return ops.constant(1 << (bits - 1), dtypes.uint8)


@converts("com.microsoft.MatMulNBits")
def matmul_n_bits(
    a: Node,
    b: Node,
    scales: Node,
    zero_points: Node | None = None,
    block_of_row: Node | None = None,
    bias: Node | None = None,
    *,
    K: int,
    N: int,
    accuracy_level: int = 0,
    bits: Literal[2, 4, 8] = 4,
    block_size: int,
    weight_prepacked: Literal[0] = 0,
) -> Node:
    """`accuracy_level` is the least precision for `a`. Only int8, at level 4, is any faster."""
    check(block_size > 0 and block_size % 8 == 0, f"the block size can't be {block_size}")
    blocks = ceil_div(K, block_size)
    b = ops.reshape(b, (N, blocks * block_size * bits // 8))
    scales = ops.reshape(scales, (N, blocks))
    if zero_points is None:
        zero_points = ops.broadcast_to(_midpoint(bits), scales.shape)
    elif zero_points.dtype == dtypes.uint8:
        packed = ops.reshape(zero_points, (N, ceil_div(blocks * bits, 8)))
        zero_points = ops.narrow(unpacked(packed, bits), 1, 0, blocks)
    zero_points = ops.reshape(zero_points, scales.shape)
    if block_of_row is None:
        encoding = ops.Encoding(f"uint{bits}", 1, block_size)
        if weights := _encoded(b, scales, zero_points, encoding):
            a = shaped(a, (*a.shape[:-1], K), "its first input")
            a = ops.pad(a, [(0, 0)] * (a.rank - 1) + [(0, blocks * block_size - K)])
            a = ops.ROUND_BLOCKS(a, block=block_size) if accuracy_level == INT8_LEVEL else a
            return biased(ops.matmul(a, ops.swap_last(weights)), bias)
    rows = ops.narrow(unpacked(b, bits), 1, 0, K)
    if block_of_row is None:
        weights = dequantize(rows, scales, zero_points, block_size=block_size)
    else:
        index = [ops.narrow(block_of_row, 0, 0, K)]
        weights = real_values(rows, ops.gather(scales, index, 1), ops.gather(zero_points, index, 1))
    return biased(ops.matmul(a, ops.swap_last(weights)), bias)


def _encoded(codes: Node, scales: Node, zeros: Node | None, encoding: ops.Encoding) -> Node | None:
    """The weights as one encoded constant, or None unless all their parts are constants."""
    if (codes.dtype, scales.dtype) != (dtypes.uint8, dtypes.float32):
        return None
    given = [codes, scales, *([zeros] if zeros else [])]
    folded = rebuild(
        topological(given), lambda node, operands: ops.fold(node.with_inputs(operands))
    )
    arrays = [array for x in given if (array := ops.known(folded[x])) is not None]
    if len(arrays) < len(given):
        return None
    return ops.decode_packed(arrays[0], arrays[1], arrays[2] if zeros else None, encoding)


@converts("com.microsoft.MatMulBnb4")
def matmul_bnb4(
    a: Node,
    b: Node,
    scales: Node,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: Literal[0, 1],
    training_mode: int = 0,
    transB: int = 1,
) -> Node:
    """Blocks run on from row to row, and the high half of a byte comes first."""
    check(block_size > 0 and block_size % 2 == 0, f"the block size can't be {block_size}")
    blocks, stored = ceil_div(N * K, block_size), ceil_div(N * K, 2)
    if transB and K % block_size == 0:
        rows, levels = ops.reshape(b, (N, K // 2)), _NF4 if quant_type else _FP4
        swapped = ops.bit_or(ops.shift_left(rows, 4), ops.shift_right(rows, 4))
        encoding = ops.Encoding("uint4", 1, block_size, table=levels)
        if weights := _encoded(swapped, ops.reshape(scales, (N, K // block_size)), None, encoding):
            return ops.matmul(a, ops.swap_last(weights))
    packed = ops.reshape(b, (stored, 1))
    if spare := blocks * block_size // 2 - stored:
        packed = ops.pad(packed, [(0, spare), (0, 0)])
    codes = ops.reshape(ops.flip(unpacked(packed, 4), 1), (blocks, block_size))
    picked = ops.gather(ops.constant(_NF4 if quant_type else _FP4, scales.dtype), [codes])
    flat = ops.reshape(picked * ops.reshape(scales, (blocks, 1)), [codes.size])
    weights = ops.reshape(ops.narrow(flat, 0, 0, N * K), (N, K))
    return ops.matmul(a, ops.swap_last(weights) if transB else weights)


@converts("com.microsoft.GatherBlockQuantized")
def gather_blocks(
    table: Node,
    indices: Node,
    scales: Node,
    zero_points: Node | None = None,
    *,
    bits: Literal[2, 4, 8] = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Node:
    """The table stays packed: only what is picked is dequantized. A bad index picks zeros."""
    check_rank(table, at_least=1)
    check(block_size >= 0, f"the block size can't be {block_size}")
    check(scales.rank == table.rank, "the scales must have as many dimensions as the table")
    axis = ops.normalize_axis(gather_axis, table.rank)
    blocked = ops.normalize_axis(quantize_axis, table.rank)
    is_packed, size = table.dtype == dtypes.uint8, table.shape[axis]
    check(not is_packed or bits == 8 or axis < table.rank - 1, "the packed axis can't be indexed")

    index, count = ops.cast(ops.reshape(indices, [indices.size]), dtypes.int64), ops.dims(size)
    is_valid = ops.bit_and(ops.less_equal(-count, index), ops.less(index, count))
    index = ops.where(is_valid, ops.where(ops.less(index, 0), index + count, index), 0)

    def picked(parameter: Node) -> Node:
        if parameter.shape[axis] == 1:
            return parameter
        return ops.gather(parameter, [index / block_size if axis == blocked else index], axis)

    values, scales = ops.gather(table, [index], axis), picked(scales)
    zero_points = zero_points and picked(zero_points)
    if is_packed:
        values = unpacked(values, bits)
        if zero_points is None:
            zero_points = _midpoint(bits)
        else:
            zero_points = ops.narrow(unpacked(zero_points, bits), -1, 0, scales.shape[-1])
    if axis == blocked or block_size == 0:
        y = narrowed(real_values(values, scales, zero_points), scales.dtype)
    else:
        y = dequantize(values, scales, zero_points, axis=blocked, block_size=block_size)
    y = ops.where(along(is_valid, axis, y.rank), y, 0)
    return ops.reshape(y, y.shape[:axis] + indices.shape + y.shape[axis + 1 :])
