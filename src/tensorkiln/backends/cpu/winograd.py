"""The template for Winograd's convolution.

A task transforms some tiles of the input into points, does one matmul over the channels for each
point, and transforms the products back into tiles of the output, all within its scratch.
"""

from collections.abc import Callable, Sequence

from tensorkiln import dtypes
from tensorkiln.abi import THREADS
from tensorkiln.backends.cpu.block_multiply import Left, Right, Sums, multiply
from tensorkiln.backends.cpu.blocking import winograd_blocks
from tensorkiln.backends.cpu.context import CpuContext
from tensorkiln.backends.cpu.operators import winograd_transforms, winograd_window
from tensorkiln.backends.cpu.register_tiles import Tiling
from tensorkiln.backends.cpu.simd import VectorStep, sweep
from tensorkiln.backends.cpu.window_padding import filled_run, tap_address
from tensorkiln.backends.kernels.context import Schedule
from tensorkiln.backends.kernels.index_maps import split
from tensorkiln.dtypes import Array
from tensorkiln.loops import Builder, Value
from tensorkiln.symbolic import Dim, Shape, ceil_div, hint, minimum, product, round_up


def winograd(k: CpuContext) -> Schedule:
    b, block = k.b, _Block(k)
    blocks, parts = block.blocks
    part, number = split(b, k.task, (parts.count, blocks.count))
    first, count = blocks.piece(b.let, number)
    chunks = parts.piece(b.let, part)

    with b.range(count, name="tile") as row:
        block.transform_input(row, split(b, first + row, block.grid))
    with b.range(chunks.stop, start=chunks.start, name="chunk") as chunk:
        block.multiply(count, chunk)
        with b.range(count, name="tile") as row:
            block.transform_output(row, split(b, first + row, block.grid), chunk)

    steps = product(block.grid) * k.anchor.inputs[1].size
    direct_flops = 2 * 9 * block.inputs * k.anchor.size
    return Schedule(parts.count * blocks.count, steps // block.tiling.lanes, direct_flops)


class _Block:
    """A task's scratch. For each point it has two matrices, with a row for each of its tiles."""

    def __init__(self, k: CpuContext) -> None:
        node = k.anchor
        self.k, self.b, self.tile = k, k.b, node.attrs["tile"]
        self.tiling = tiling = Tiling.plain(node.dtype, k.target)
        self.transforms = winograd_transforms(self.tile)
        self.span = len(self.transforms.inputs)
        chunks, points, self.inputs, self.chunk = map(hint, node.inputs[1].shape)
        self.grid = (node.shape[0], *(ceil_div(size, self.tile) for size in node.shape[2:]))

        tile_bytes = points * (self.inputs + self.chunk) * node.dtype.itemsize
        self.blocks = winograd_blocks(tiling, product(self.grid), tile_bytes, chunks, THREADS)
        self.most_tiles = hint(self.blocks.rows.capacity)
        self._transformed, self._products = map(self._matrices, (self.inputs, self.chunk))
        self._table = k.scratch(dtypes.int64, max(points, self.most_tiles))
        self._halfway = k.scratch(node.dtype, points * tiling.width)
        self._zeros = filled_run(k, self.inputs, 0)

    def _matrices(self, columns: int) -> Callable[[Dim, Dim], Value]:
        """Gives a pointer to a row of a point's matrix."""
        # A panel's worth of slack keeps the points from competing for the same cache sets.
        stride = round_up(self.most_tiles * columns, self.tiling.width) + self.tiling.width
        memory = self.k.scratch(self.tiling.dtype, self.span**2 * stride)
        return lambda point, row: self.b.offset(memory, point * stride + row * columns)

    def transform_input(self, row: Dim, place: Shape) -> None:
        b, node, span = self.b, self.k.anchor, self.span
        image, *corner = place
        window = winograd_window(node.attrs["pads"])
        with b.range(span, name="y") as i, b.range(span, name="x") as j:
            index = (image, 0, *window.source([n * self.tile for n in corner], (i, j)))
            address = tap_address(self.k, node.inputs[0], index, (True, True), self._zeros)
            b.store(self._table, i * span + j, address)

        def read(channel: Dim, i: Dim, j: Dim) -> Value:
            return b.load(b.pointer(b.load(self._table, i * span + j), node.dtype), channel)

        def write(channel: Dim, i: Dim, j: Dim, value: Value) -> None:
            b.store(self._transformed(i * span + j, row), channel, value)

        for step in sweep(b, self.inputs, self.tiling.lanes):
            _both_ways(b, self.transforms.inputs, self._halfway, step, read, write)

    def multiply(self, rows: Dim, chunk: Dim) -> None:
        b, width = self.b, self.tiling.width
        with b.range(self.span**2, name="point") as point:
            with b.range(rows, name="tile") as row:
                b.store(self._table, row, b.address(self._transformed(point, row)))
            weights = self.k.locate(self.k.anchor.inputs[1], (chunk, point, 0, 0))
            left = Left(self._table, rows, 1, self.inputs)
            right = Right(weights, self.inputs * width, self.chunk // width)
            multiply(b, self.tiling, left, right, Sums(self._products(point, 0), self.chunk))

    def transform_output(self, row: Dim, place: Shape, chunk: Dim) -> None:
        b, start = self.b, chunk * self.chunk
        _, outputs, height, width = self.k.anchor.shape
        image, top, left = place

        def read(channel: Dim, i: Dim, j: Dim) -> Value:
            return b.load(self._products(i * self.span + j, row), channel - start)

        def write(channel: Dim, i: Dim, j: Dim, value: Value) -> None:
            y, x = top * self.tile + i, left * self.tile + j
            with b.when(b.below(y, height) & b.below(x, width)):
                self.k.finish((image, channel, y, x), value)

        channels = start, minimum(start + self.chunk, outputs)
        for step in sweep(b, outputs, self.tiling.lanes, part=channels):
            _both_ways(b, self.transforms.outputs, self._halfway, step, read, write)


def _both_ways(
    b: Builder,
    matrix: Array,
    halfway: Value,
    step: VectorStep,
    read: Callable[[Dim, Dim, Dim], Value],
    write: Callable[[Dim, Dim, Dim, Value], None],
) -> None:
    """`matrix @ square @ matrix.T`, for a square of vectors: a column at a time, then a row."""
    (rows, span), (channel, lanes, _) = matrix.shape, step

    def place(i: Dim, j: Dim) -> Dim:
        return b.lanes((i * span + j) * lanes, lanes)

    with b.range(span, name="column") as j:
        for i, value in enumerate(_times(b, matrix, [read(channel, i, j) for i in range(span)])):
            b.store(halfway, place(i, j), value)
    with b.range(rows, name="row") as row:
        line = [b.load(halfway, place(row, column)) for column in range(span)]
        for column, value in enumerate(_times(b, matrix, line)):
            write(channel, row, column, value)


def _times(b: Builder, matrix: Array, vector: Sequence[Value]) -> list[Value]:
    results = []
    for factors in matrix.tolist():
        terms = [(factor, x) for factor, x in zip(factors, vector, strict=True) if factor]
        (factor, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
        total = total if factor == 1 else total * factor
        for factor, x in rest:
            total = total + x if factor == 1 else b.fma(x, factor, total)
        results.append(total)
    return results
