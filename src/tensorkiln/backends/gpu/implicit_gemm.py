"""The templates for matmul and for convolution, a matmul that finds its windows as it fetches."""

from collections.abc import Callable

from tensorkiln import ops
from tensorkiln.backends.gpu.grid import only_if
from tensorkiln.backends.gpu.shared_tiles import Operand, Tile
from tensorkiln.backends.gpu.tile_sizes import Corner, TileChoice
from tensorkiln.backends.kernels.context import Context, Schedule
from tensorkiln.backends.kernels.gemm_view import Gemm
from tensorkiln.backends.kernels.index_maps import is_inside
from tensorkiln.graph import unflatten
from tensorkiln.loops import Value
from tensorkiln.symbolic import Dim, Shape, product

Hook = Callable[[Shape, Dim, Dim], Value]  # takes an item, a row or a column, and a depth


def matmul(k: Context) -> Schedule:
    gemm, (left, right) = Gemm.of(k.anchor), k.anchor.inputs

    def from_left(item: Shape, row: Dim, depth: Dim) -> Value:
        return k.load(left, gemm.index(item, row, depth))

    def from_right(item: Shape, column: Dim, depth: Dim) -> Value:
        return k.load(right, (*item, depth, column))

    return _multiply(k, gemm, right.shape[-2], from_left, from_right)


def conv(k: Context) -> Schedule:
    gemm, window, (x, weights) = Gemm.of(k.anchor), ops.window_of(k.anchor), k.anchor.inputs
    inputs = weights.shape[2]
    summed = (*window.sizes, inputs)

    def from_image(group: Shape, row: Dim, depth: Dim) -> Value:
        image, *position = unflatten(row, gemm.row_shape)
        *tap, channel = unflatten(depth, summed)
        source = window.source(position, tap)
        inside = is_inside(k.b, source, x.shape[2:], window.padded_axes)
        element = (image, group[0] * inputs + channel, *source)
        return only_if(inside, lambda: k.load(x, element), k.b.constant(0, x.dtype))

    def from_weights(group: Shape, column: Dim, depth: Dim) -> Value:
        *tap, channel = unflatten(depth, summed)
        return k.load(weights, (group[0], column, channel, *tap))

    return _multiply(k, gemm, product(summed), from_image, from_weights)


def _multiply(k: Context, gemm: Gemm, length: Dim, from_left: Hook, from_right: Hook) -> Schedule:
    # A thread's sums of the largest tile would take too many registers in a wider dtype.
    sizes = [128, 64] if k.anchor.dtype.itemsize == 4 else [64]
    tiling = TileChoice(k, gemm.batch, gemm.rows, gemm.columns, sizes)

    def multiply_tile(tile: Tile, corner: Corner) -> None:
        item, sums = corner.item, tile.new_sums(k.anchor.dtype)
        left = Operand(lambda i, depth: from_left(item, corner.row(i), depth), True)
        right = Operand(lambda j, depth: from_right(item, corner.column(j), depth), False)
        tile.multiply(left, right, length, sums)
        corner.finish(tile, sums, lambda row, column: gemm.index(item, row, column))

    tiling.emit(multiply_tile)
    return Schedule(tiling.tasks, flops=2 * product(gemm.batch) * gemm.rows * gemm.columns * length)
