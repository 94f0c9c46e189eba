"""The templates for matmul and for convolution, which is a matmul whose rows are windows.

Pointwise, general and grouped convolutions differ only in their tables of addresses. No patch is
ever copied out, and a tap that falls in the padding points at zeros.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tensorkiln import dtypes, ops
from tensorkiln.abi import THREADS
from tensorkiln.backends.cpu.block_multiply import Left, Right, Sums, multiply
from tensorkiln.backends.cpu.blocking import matmul_blocks
from tensorkiln.backends.cpu.context import CpuContext
from tensorkiln.backends.cpu.register_tiles import Tiling
from tensorkiln.backends.cpu.simd import sweep
from tensorkiln.backends.cpu.window_padding import filled_run, tap_address
from tensorkiln.backends.kernels.index_maps import split
from tensorkiln.backends.kernels.kernel import Schedule
from tensorkiln.graph import Node, unflatten
from tensorkiln.loops import Value
from tensorkiln.symbolic import Dim, Shape, ceil_div, hint, product

# Roughly, in multiply-adds: bringing a weight in from afar, and finishing a sum.
FETCH_COST, FINISH_COST = 3, 8


@dataclass(frozen=True)
class Product:
    """A batch of (rows, taps * depth) by (taps * depth, columns) products, and where they lie.

    `depth` counts words of the left operand, each of which may hold several narrow elements.
    """

    batch: Shape
    rows: Dim
    columns: Dim
    taps: int
    depth: Dim
    left: Callable[[Shape, Dim, Dim], Value]  # the address of a batch's row's tap
    right: Node  # its first axes are the batch's
    index: Callable[[Shape, Dim, Dim], Sequence[Dim]]  # the anchor's, for a batch, row and column


def matmul(k: CpuContext) -> Schedule:
    node = k.anchor
    left, right = node.inputs
    batch = right.shape[:-2]
    row_shape = node.shape[len(batch) : -1]  # one right matrix serves all of these
    taps, depth, tiling = 1, right.shape[-2], Tiling.of(node, k.target)
    if block := tiling.encoding.block:
        taps, depth = hint(depth) // block, block

    def index(item: Shape, row: Dim, column: Dim) -> Shape:
        return (*item, *unflatten(row, row_shape), column)

    def row_address(item: Shape, row: Dim, tap: Dim) -> Value:
        return k.b.address(k.locate(left, index(item, row, tap * depth)))

    sizes = product(row_shape), node.shape[-1], taps, depth // tiling.terms_per_step
    return _multiply(k, Product(batch, *sizes, row_address, right, index))


def conv(k: CpuContext) -> Schedule:
    return _multiply(k, conv_product(k, k.anchor))


def conv_product(k: CpuContext, node: Node) -> Product:
    x, weights = node.inputs
    window = ops.window_of(node)
    groups, outputs, inputs = weights.shape[:3]
    inputs //= Tiling.of(node, k.target).terms_per_step
    pixels = (node.shape[0], *node.shape[2:])
    taps, depth = window.sizes, inputs
    if groups == 1 and window.pads[-1] == (0, 0) and window.dilations[-1] == 1:
        taps, depth = (*taps[:-1], 1), taps[-1] * inputs  # a row of taps is one run in memory
    padded = window.padded_axes
    zeros = filled_run(k, depth, 0) if any(padded) else None

    def index(group: Shape, row: Dim, column: Dim) -> Shape:
        image, *position = unflatten(row, pixels)
        return (image, group[0] * outputs + column, *position)

    def run_address(group: Shape, row: Dim, tap: Dim) -> Value:
        image, *position = unflatten(row, pixels)
        source = window.source(position, unflatten(tap, taps))
        return tap_address(k, x, (image, group[0] * (x.shape[1] // groups), *source), padded, zeros)

    sizes = product(pixels), outputs, hint(product(taps)), depth
    return Product((groups,), *sizes, run_address, weights, index)


def _multiply(k: CpuContext, p: Product) -> Schedule:
    b, node = k.b, k.anchor
    tiling = Tiling.of(node, k.target)
    blocks = matmul_blocks(tiling, product(p.batch), p.rows, p.columns, p.taps, p.depth, THREADS)
    grid = (*p.batch, blocks.rows.count, blocks.columns.count)
    *batch, row_block, column_block = split(b, k.task, grid)
    item = tuple(batch)
    first_row, rows = blocks.rows.piece(b.let, row_block)
    span = blocks.columns.piece(b.let, column_block)
    start, stop = span.start, span.stop

    max_rows, row_stride = blocks.rows.capacity, blocks.columns.capacity
    sums = k.scratch(tiling.dtype, max_rows * row_stride)
    multiply_block(
        k, tiling, p, item, (first_row, rows, max_rows), (start, stop), Sums(sums, row_stride)
    )

    with b.range(rows, name="row") as row:
        whole_row = b.let("row", first_row + row, limit=p.rows)
        for step in sweep(b, p.columns, tiling.lanes, part=(start, stop)):
            total = b.load(sums, row * row_stride + step.position - start)
            k.finish(p.index(item, whole_row, step.position), total)

    columns, length = product(p.batch) * p.columns, p.taps * p.depth
    cost = columns * (p.rows + FETCH_COST) * (length + FINISH_COST) // tiling.lanes
    flops = columns * p.rows * length * 2 * tiling.terms_per_step
    return Schedule(product(grid), cost, flops)


def multiply_block(
    k: CpuContext,
    tiling: Tiling,
    p: Product,
    item: Shape,
    rows: tuple[Dim, Dim, Dim],
    columns: tuple[Dim, Dim],
    sums: Sums,
) -> None:
    """`rows` are the first, their count, and a bound on that. `columns` are a start and a stop."""
    b, (first, count, most), (start, stop) = k.b, rows, columns
    table = k.scratch(dtypes.int64, p.taps * most)
    with b.range(count, name="row") as row, b.range(p.taps, name="tap") as tap:
        b.store(table, tap * count + row, p.left(item, first + row, tap))
    corner = (*item, *[0] * (p.right.rank - len(item)))
    codes, *parameters = p.right.inputs if p.right.op is ops.DECODE else [p.right]
    panel, panel_stride = (
        start // tiling.width,
        p.taps * (p.depth // tiling.steps_per_line) * tiling.width,
    )
    first_panel = b.offset(b.pointer(k.locate(codes, corner), tiling.word), panel * panel_stride)
    stride = p.taps * tiling.width
    blocks = tuple(b.offset(k.locate(x, corner), panel * stride) for x in parameters)
    right = Right(first_panel, panel_stride, ceil_div(stop - start, tiling.width), blocks, stride)
    multiply(b, tiling, Left(table, count, p.taps, p.depth), right, sums)
