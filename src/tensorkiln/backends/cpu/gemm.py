"""The templates for matmul and for convolution, which is a matmul whose rows are windows.

Pointwise, general and grouped convolutions differ only in their tables of addresses. No patch is
ever copied out, and a tap that falls in the padding points at zeros.
"""

from collections.abc import Callable
from dataclasses import dataclass

from tensorkiln import dtypes, ops
from tensorkiln.abi import THREADS
from tensorkiln.backends.cpu.block_multiply import Left, Right, Sums, multiply
from tensorkiln.backends.cpu.blocking import matmul_blocks
from tensorkiln.backends.cpu.context import CpuContext
from tensorkiln.backends.cpu.register_tiles import Tiling
from tensorkiln.backends.cpu.simd import sweep
from tensorkiln.backends.cpu.window_padding import filled_run, tap_address
from tensorkiln.backends.kernels.context import Schedule
from tensorkiln.backends.kernels.gemm_view import Gemm
from tensorkiln.backends.kernels.index_maps import split
from tensorkiln.graph import unflatten
from tensorkiln.loops import Value
from tensorkiln.symbolic import Dim, Shape, ceil_div, hint, product

# Roughly, in multiply-adds: bringing a weight in from afar, and finishing a sum.
FETCH_COST, FINISH_COST = 3, 8


@dataclass(frozen=True)
class Rows:
    """A left operand, each of whose rows is `taps` runs in memory of `depth` words.

    A word may hold several narrow elements.
    """

    taps: int
    depth: Dim
    address: Callable[[Shape, Dim, Dim], Value]  # of an item's row's tap


def matmul(k: CpuContext) -> Schedule:
    gemm, (left, right) = Gemm.of(k.anchor), k.anchor.inputs
    taps, depth, tiling = 1, right.shape[-2], Tiling.of(k.anchor, k.target)
    if block := tiling.encoding.block:
        taps, depth = hint(depth) // block, block
    stride = packing.words if (packing := k.anchor.attrs.get("packing")) else depth

    def row_address(item: Shape, row: Dim, tap: Dim) -> Value:
        return k.b.address(k.locate(left, gemm.index(item, row, tap * stride)))

    return _multiply(k, gemm, Rows(taps, depth // tiling.terms_per_step, row_address))


def conv(k: CpuContext) -> Schedule:
    gemm = Gemm.of(k.anchor)
    return _multiply(k, gemm, window_rows(k, gemm))


def window_rows(k: CpuContext, conv: Gemm) -> Rows:
    (x, weights), window = conv.node.inputs, ops.window_of(conv.node)
    groups, _, inputs = weights.shape[:3]
    inputs //= Tiling.of(conv.node, k.target).terms_per_step
    taps, depth = window.sizes, inputs
    if groups == 1 and window.pads[-1] == (0, 0) and window.dilations[-1] == 1:
        taps, depth = (*taps[:-1], 1), taps[-1] * inputs  # a row of taps is one run in memory
    padded = window.padded_axes
    zeros = filled_run(k, depth, 0) if any(padded) else None

    def run_address(group: Shape, row: Dim, tap: Dim) -> Value:
        image, *position = unflatten(row, conv.row_shape)
        source = window.source(position, unflatten(tap, taps))
        return tap_address(k, x, (image, group[0] * (x.shape[1] // groups), *source), padded, zeros)

    return Rows(hint(product(taps)), depth, run_address)


def _multiply(k: CpuContext, gemm: Gemm, left: Rows) -> Schedule:
    b, tiling, items = k.b, Tiling.of(k.anchor, k.target), product(gemm.batch)
    blocks = matmul_blocks(tiling, items, gemm.rows, gemm.columns, left.taps, left.depth, THREADS)
    grid = (*gemm.batch, blocks.rows.count, blocks.columns.count)
    *batch, row_block, column_block = split(b, k.task, grid)
    item = tuple(batch)
    first_row, rows = blocks.rows.piece(b.let, row_block)
    span = blocks.columns.piece(b.let, column_block)
    start, stop = span.start, span.stop

    max_rows, row_stride = blocks.rows.capacity, blocks.columns.capacity
    sums = k.scratch(tiling.dtype, max_rows * row_stride)
    row_span = first_row, rows, max_rows
    multiply_block(k, tiling, gemm, left, item, row_span, (start, stop), Sums(sums, row_stride))

    with b.range(rows, name="row") as row:
        whole_row = b.let("row", first_row + row, limit=gemm.rows)
        for step in sweep(b, gemm.columns, tiling.lanes, part=(start, stop)):
            total = b.load(sums, row * row_stride + step.position - start)
            k.finish(gemm.index(item, whole_row, step.position), total)

    columns, length = items * gemm.columns, left.taps * left.depth
    cost = columns * (gemm.rows + FETCH_COST) * (length + FINISH_COST) // tiling.lanes
    flops = columns * gemm.rows * length * 2 * tiling.terms_per_step
    return Schedule(product(grid), cost, flops)


def multiply_block(
    k: CpuContext,
    tiling: Tiling,
    gemm: Gemm,
    left: Rows,
    item: Shape,
    rows: tuple[Dim, Dim, Dim],
    columns: tuple[Dim, Dim],
    sums: Sums,
) -> None:
    """`rows` are the first, their count, and a bound on that. `columns` are a start and a stop."""
    b, (first, count, max_rows), (start, stop) = k.b, rows, columns
    table = k.scratch(dtypes.int64, left.taps * max_rows)
    with b.range(count, name="row") as row, b.range(left.taps, name="tap") as tap:
        b.store(table, tap * count + row, left.address(item, first + row, tap))
    weights = gemm.node.inputs[1]
    corner = (*item, *[0] * (weights.rank - len(item)))
    codes, *parameters = weights.inputs if weights.op is ops.DECODE else [weights]
    panel = start // tiling.width
    panel_stride = left.taps * (left.depth // tiling.steps_per_line) * tiling.width
    first_panel = b.offset(b.pointer(k.locate(codes, corner), tiling.word), panel * panel_stride)
    stride = left.taps * tiling.width
    blocks = tuple(b.offset(k.locate(x, corner), panel * stride) for x in parameters)
    right = Right(first_panel, panel_stride, ceil_div(stop - start, tiling.width), blocks, stride)
    multiply(b, tiling, Left(table, count, left.taps, left.depth), right, sums)
