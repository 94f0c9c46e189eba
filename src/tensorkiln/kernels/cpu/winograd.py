"""The template for Winograd's convolution.

A task transforms some tiles of the input into points, does one matmul over the channels for each
point, and transforms the products back into tiles of the output, all within its scratch.
"""

from collections.abc import Callable, Sequence

from tensorkiln import dtypes
from tensorkiln.abi import THREADS
from tensorkiln.dtypes import Array
from tensorkiln.kernels.context import Context
from tensorkiln.kernels.cpu.padding import filled_run, tap_address
from tensorkiln.kernels.cpu.tasks import share, split
from tensorkiln.kernels.cpu.tiles import Left, Right, Sums, multiply
from tensorkiln.kernels.cpu.tiling import TILE_ROWS, Tiling
from tensorkiln.kernels.cpu.vectors import sweep
from tensorkiln.kernels.kernel import Schedule
from tensorkiln.loops import Builder, Value
from tensorkiln.ops.specialized import winograd_transforms, winograd_window
from tensorkiln.symbolic import Dim, ceil_div, hint, minimum, product, round_up

# Each weight is used once for every tile of a block. Fewer than this would wait on the weights.
LEAST_BLOCK_TILES = 3 * TILE_ROWS


def winograd(k: Context) -> Schedule:
    b, node = k.b, k.anchor
    x, weights = node.inputs
    tile, window = node.attrs["tile"], winograd_window(node.attrs["pads"])
    into, _, back = winograd_transforms(tile)
    span, tiling = len(into), Tiling(node.dtype, k.target, node.dtype)
    chunks, points, inputs, chunk = map(hint, weights.shape)
    images, outputs, height, width = node.shape
    grid = (images, ceil_div(height, tile), ceil_div(width, tile))

    tile_bytes = points * (inputs + chunk) * node.dtype.itemsize
    most = max(k.target.l2_bytes // 2 // tile_bytes // TILE_ROWS * TILE_ROWS, LEAST_BLOCK_TILES)
    blocks = ceil_div(product(grid), most)
    # Sharing out the channels repeats the input's transform, so is only done to even out threads.
    parts = minimum(
        chunks,
        1
        + (THREADS - 1) * minimum(blocks % THREADS, 1) * (1 - minimum(blocks // (4 * THREADS), 1)),
    )
    part, block = split(b, k.task, (parts, blocks))
    first, count = share(b, product(grid), blocks, block)
    first_chunk, chunk_count = share(b, chunks, parts, part)

    # A panel's worth of slack keeps the points from competing for the same cache sets.
    input_stride, product_stride = (
        round_up(most * n, tiling.width) + tiling.width for n in (inputs, chunk)
    )
    transformed = k.scratch(node.dtype, points * input_stride)
    products = k.scratch(node.dtype, points * product_stride)
    table = k.scratch(dtypes.int64, max(points, most))
    halfway = k.scratch(node.dtype, points * tiling.width)
    zeros = filled_run(k, inputs, 0)

    with b.range(count, name="tile") as row:
        image, top, left = split(b, first + row, grid)
        with b.range(span, name="y") as i, b.range(span, name="x") as j:
            source = window.source((top * tile, left * tile), (i, j))
            b.store(
                table, i * span + j, tap_address(k, x, (image, 0, *source), (True, True), zeros)
            )
        for step in sweep(b, inputs, tiling.lanes):

            def pixel(i: int, j: Dim, channel: Dim = step.position) -> Value:
                return b.load(b.pointer(b.load(table, i * span + j), node.dtype), channel)

            def keep(i: Dim, j: int, value: Value, channel: Dim = step.position) -> None:
                b.store(transformed, (i * span + j) * input_stride + row * inputs + channel, value)

            _both_ways(b, into, halfway, step.lanes, pixel, keep)

    with b.range(chunk_count, name="chunk") as number:
        start = (first_chunk + number) * chunk
        with b.range(points, name="point") as point:
            with b.range(count, name="tile") as row:
                b.store(
                    table,
                    row,
                    b.address(b.offset(transformed, point * input_stride + row * inputs)),
                )
            panels = k.locate(weights, (first_chunk + number, point, 0, 0))
            right = Right(panels, inputs * tiling.width, chunk // tiling.width)
            sums = Sums(b.offset(products, point * product_stride), chunk)
            multiply(b, tiling, Left(table, count, 1, inputs), right, sums)

        with b.range(count, name="tile") as row:
            image, top, left = split(b, first + row, grid)
            for step in sweep(
                b, outputs, tiling.lanes, part=(start, minimum(start + chunk, outputs))
            ):

                def point_at(i: int, j: Dim, channel: Dim = step.position) -> Value:
                    place = (i * span + j) * product_stride + row * chunk + channel - start
                    return b.load(products, place)

                def finish(i: Dim, j: int, value: Value, channel: Dim = step.position) -> None:
                    y, x = top * tile + i, left * tile + j
                    with b.when(b.below(y, height) & b.below(x, width)):
                        k.finish((image, channel, y, x), value)

                _both_ways(b, back, halfway, step.lanes, point_at, finish)

    steps = product(grid) * points * inputs * outputs
    return Schedule(parts * blocks, cost=steps // tiling.lanes, flops=2 * 9 * inputs * node.size)


def _both_ways(
    b: Builder,
    matrix: Array,
    halfway: Value,
    lanes: int,
    read: Callable[[int, Dim], Value],
    write: Callable[[Dim, int, Value], None],
) -> None:
    """`matrix @ square @ matrix.T`, for a square of vectors: a column at a time, then a row."""
    rows, span = matrix.shape

    def place(i: Dim, j: Dim) -> Dim:
        return b.lanes((i * span + j) * lanes, lanes)

    with b.range(span, name="column") as j:
        for i, value in enumerate(_times(b, matrix, [read(i, j) for i in range(span)])):
            b.store(halfway, place(i, j), value)
    with b.range(rows, name="row") as row:
        line = [b.load(halfway, place(row, column)) for column in range(span)]
        for column, value in enumerate(_times(b, matrix, line)):
            write(row, column, value)


def _times(b: Builder, matrix: Array, vector: Sequence[Value]) -> list[Value]:
    results = []
    for factors in matrix.tolist():
        terms = [(factor, x) for factor, x in zip(factors, vector, strict=True) if factor]
        (factor, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
        total = total if factor == 1 else total * factor
        for factor, x in rest:
            total = (
                total + x if factor == 1 else total - x if factor == -1 else b.fma(x, factor, total)
            )
        results.append(total)
    return results
