"""The templates for matmul and for convolution, a matmul that finds its windows as it fetches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tensorkiln import ops
from tensorkiln.backends.gpu.grid import only_if
from tensorkiln.backends.gpu.shared_tiles import Operand, Tile
from tensorkiln.backends.gpu.tile_sizes import Corner, TileChoice
from tensorkiln.backends.kernels.context import Context
from tensorkiln.backends.kernels.index_maps import is_inside
from tensorkiln.backends.kernels.kernel import Schedule
from tensorkiln.graph import unflatten
from tensorkiln.loops import Value
from tensorkiln.symbolic import Dim, Shape, product

Hook = Callable[[Shape, Dim, Dim], Value]


@dataclass(frozen=True)
class Product:
    """A batch of (rows, depth) by (depth, columns) products."""

    batch: Shape
    rows: Dim
    columns: Dim
    depth: Dim
    left: Hook  # takes an item of the batch, a row and a depth
    right: Hook  # takes an item, a column and a depth
    index: Callable[[Shape, Dim, Dim], Sequence[Dim]]  # the anchor's, for an item, row and column


def matmul(k: Context) -> Schedule:
    node = k.anchor
    left, right = node.inputs
    batch = right.shape[:-2]
    row_shape = node.shape[len(batch) : -1]  # one right matrix serves all of these

    def index(item: Shape, row: Dim, column: Dim) -> Shape:
        return (*item, *unflatten(row, row_shape), column)

    def from_left(item: Shape, row: Dim, depth: Dim) -> Value:
        return k.load(left, index(item, row, depth))

    def from_right(item: Shape, column: Dim, depth: Dim) -> Value:
        return k.load(right, (*item, depth, column))

    sizes = product(row_shape), node.shape[-1], right.shape[-2]
    return _multiply(k, Product(batch, *sizes, from_left, from_right, index))


def conv(k: Context) -> Schedule:
    node, window = k.anchor, ops.window_of(k.anchor)
    x, weights = node.inputs
    groups, outputs, inputs = weights.shape[:3]
    pixels, summed = (node.shape[0], *node.shape[2:]), (*window.sizes, inputs)

    def index(group: Shape, row: Dim, column: Dim) -> Shape:
        image, *position = unflatten(row, pixels)
        return (image, group[0] * outputs + column, *position)

    def from_image(group: Shape, row: Dim, depth: Dim) -> Value:
        (image, *position), (*tap, channel) = unflatten(row, pixels), unflatten(depth, summed)
        source = window.source(position, tap)
        inside = is_inside(k.b, source, x.shape[2:], window.padded_axes)
        element = (image, group[0] * inputs + channel, *source)
        return only_if(inside, lambda: k.load(x, element), k.b.constant(0, x.dtype))

    def from_weights(group: Shape, column: Dim, depth: Dim) -> Value:
        *tap, channel = unflatten(depth, summed)
        return k.load(weights, (group[0], column, channel, *tap))

    sizes = product(pixels), outputs, product(summed)
    return _multiply(k, Product((groups,), *sizes, from_image, from_weights, index))


def _multiply(k: Context, p: Product) -> Schedule:
    # A thread's sums of the largest tile would take too many registers in a wider dtype.
    sizes = [128, 64] if k.anchor.dtype.itemsize == 4 else [64]
    tiling = TileChoice(k, p.batch, p.rows, p.columns, sizes)

    def multiply_tile(tile: Tile, corner: Corner) -> None:
        item, sums = corner.item, tile.new_sums(k.anchor.dtype)
        left = Operand(lambda i, depth: p.left(item, corner.row(i), depth), True)
        right = Operand(lambda j, depth: p.right(item, corner.column(j), depth), False)
        tile.multiply(left, right, p.depth, sums)
        corner.finish(tile, sums, lambda row, column: p.index(item, row, column))

    tiling.emit(multiply_tile)
    return Schedule(tiling.tasks, flops=2 * product(p.batch) * p.rows * p.columns * p.depth)
