"""The template for a few rows times a matrix that is only known at run time.

Packing it would cost more than the product, so it is read once, where it lies. The sums are the
same chains as in `block_multiply.py`, and so have the same bits.
"""

from collections.abc import Sequence

from tensorkiln.abi import THREADS
from tensorkiln.backends.cpu.blocking import gemv_columns
from tensorkiln.backends.cpu.context import CpuContext
from tensorkiln.backends.cpu.simd import sweep, transpose
from tensorkiln.backends.kernels.context import Schedule
from tensorkiln.backends.kernels.index_maps import Index, split
from tensorkiln.graph import unflatten
from tensorkiln.loops import Value
from tensorkiln.symbolic import Dim, Shape, ceil_div, hint, maximum, minimum, product

LINES_AT_ONCE = 8
BYTES_AHEAD = 1024  # in each stream


def gemv(k: CpuContext) -> Schedule:
    b, node = k.b, k.anchor
    batch, depth, columns = node.inputs[1].shape[:-2], node.inputs[0].shape[-1], node.shape[-1]
    row_shape, unit = node.shape[len(batch) : -1], 2 * k.target.lanes(node.dtype)
    parts = gemv_columns(columns, unit, THREADS)
    *item, part = split(b, k.task, (*batch, parts.count))
    piece = parts.piece(b.let, part)
    span = piece.start, piece.stop
    rows = [(*item, *unflatten(row, row_shape)) for row in range(hint(product(row_shape)))]

    sums = k.scratch(node.dtype, len(rows) * parts.capacity)
    homes = [b.offset(sums, row * parts.capacity) for row in range(len(rows))]
    multiply_unpacked(k, tuple(item), rows, span, homes)
    for row, home in zip(rows, homes, strict=True):
        for step in sweep(b, columns, unit // 2, part=span):
            k.finish((*row, step.position), b.load(home, step.position - span[0]))
    steps = node.size * maximum(depth, 1)
    return Schedule(
        product(batch) * parts.count, cost=8 * steps // unit, flops=2 * node.size * depth
    )


def multiply_unpacked(
    k: CpuContext, item: Shape, rows: Sequence[Index], span: tuple[Dim, Dim], homes: Sequence[Value]
) -> None:
    """Each row's sums for a span of columns go to its home."""
    mode = k.b.swap_float_mode("flush")
    (_along_depth if k.anchor.attrs["transposed"] else _along_columns)(k, item, rows, span, homes)
    k.b.swap_float_mode(mode)


def _along_columns(
    k: CpuContext, item: Shape, rows: Sequence[Index], span: tuple[Dim, Dim], homes: Sequence[Value]
) -> None:
    b, (left, right) = k.b, k.anchor.inputs
    (depth, columns), lanes = right.shape[-2:], k.target.lanes(right.dtype)
    for step in sweep(b, columns, lanes, part=span):
        for home in homes:
            b.store(home, step.position - span[0], 0)

    def add_lines(lines: Sequence[Dim]) -> None:
        factors = [[k.load(left, (*row, line)) for line in lines] for row in rows]
        is_fused = k.anchor.attrs["fused"]
        starts = [] if is_fused else [k.locate(right, (*item, line, 0)) for line in lines]
        for step in sweep(b, columns, lanes, unroll=1, part=span):
            values = [b.load(start, step.position) for start in starts]
            if is_fused:
                values = [k.load(right, (*item, line, step.position)) for line in lines]
            for start in starts:
                b.prefetch(start, LINES_AT_ONCE * columns + step.position)
            for home, mine in zip(homes, factors, strict=True):
                total = b.load(home, step.position - span[0])
                for factor, value in zip(mine, values, strict=True):
                    total = b.fma(factor, value, total)
                b.store(home, step.position - span[0], total)

    with b.range(depth // LINES_AT_ONCE, name="lines") as group:
        add_lines([group * LINES_AT_ONCE + n for n in range(LINES_AT_ONCE)])
    with b.range(depth, start=depth // LINES_AT_ONCE * LINES_AT_ONCE, name="line") as line:
        add_lines([line])


def _along_depth(
    k: CpuContext, item: Shape, rows: Sequence[Index], span: tuple[Dim, Dim], homes: Sequence[Value]
) -> None:
    """Squares of the matrix are transposed in registers, which is quicker than memory is.

    A square's columns lie `gap` apart, so that each lane reads one long stream.
    """
    b, (left, right) = k.b, k.anchor.inputs
    (columns, depth), lanes = right.shape[-2:], k.target.lanes(right.dtype)
    gap = b.let("gap", ceil_div(span[1] - span[0], lanes))
    with b.range(span[0] + gap, start=span[0], name="column") as first:
        picks = (minimum(first + n * gap, columns - 1) for n in range(lanes))
        starts = [k.locate(right, (*item, b.let("column", x, limit=columns), 0)) for x in picks]
        totals = [b.variable(b.constant(0, right.dtype, lanes)) for _ in rows]

        def add_line(line: Dim, values: Value) -> None:
            for row, total in zip(rows, totals, strict=True):
                total.set(b.fma(k.load(left, (*row, line)), values, total.get()))

        with b.range(depth // lanes, name="square") as square:
            for start in starts:
                b.prefetch(start, square * lanes + BYTES_AHEAD // right.dtype.itemsize)
            lines = transpose(b, [b.load(x, b.lanes(square * lanes, lanes)) for x in starts])
            for n, values in enumerate(lines):
                add_line(square * lanes + n, values)
        if depth % lanes != 0:
            with b.range(depth, start=depth // lanes * lanes, name="line") as line:
                column = minimum(first + b.lanes(0, lanes) * gap, columns - 1)
                add_line(line, k.load(right, (*item, column, line)))
        for home, total in zip(homes, totals, strict=True):
            for n in range(lanes):
                b.store(home, first - span[0] + n * gap, b.extract(total.get(), n))
