"""Operators that treat what a sliding window sees as the columns of a matrix."""

import functools
import itertools

from tensorkiln import dtypes, ops
from tensorkiln.errors import UnsupportedError
from tensorkiln.frontend.onnx.operators.common import check_float, check_rank, counts, shaped
from tensorkiln.frontend.onnx.operators.conv_pool import add_bias, explicit_window
from tensorkiln.frontend.onnx.operators.registry import Ints, converts
from tensorkiln.frontend.onnx.unsupported import FreeSizeError
from tensorkiln.graph import Node
from tensorkiln.ops import Window
from tensorkiln.ops.nn.grid_sample import MAX_SPATIAL_AXES
from tensorkiln.ops.nn.resize import triangle
from tensorkiln.ops.type_rules import check
from tensorkiln.symbolic import Shape, product


def _placement(image: Node, strides: Ints, dilations: Ints, pads: Ints) -> Window:
    """How a window moves. Its own size is left out, since a run may decide that."""
    return explicit_window(image, (1,) * (image.rank - 2), strides, dilations, pads)


def _sources(sizes: Shape, kernel: Shape, window: Window) -> tuple[Shape, list[Node]]:
    """The places that the window takes along each axis, and the coordinates that its taps read.

    Coordinates count from the start of the padding, and broadcast to (*kernel, *places).
    """
    axes = zip(sizes, kernel, window.dilations, strict=True)
    places = window.output_sizes(tuple(size - (taps - 1) * gap for size, taps, gap in axes))
    grid = (*kernel, *places)
    return places, [
        ops.positions(grid, axis) * gap + ops.positions(grid, len(kernel) + axis) * stride
        for axis, (gap, stride) in enumerate(zip(window.dilations, window.strides, strict=True))
    ]


@converts("Col2Im")
def columns_to_image(
    x: Node,
    image_shape: Node,
    block_shape: Node,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Node:
    check(x.rank == 3, "its input must be (batch, channels * block size, blocks)")
    hints = (image_shape.size, block_shape.size, len(strides or dilations) or len(pads) // 2)
    rank = next((n for n in hints if isinstance(n, int) and n), None)
    if rank is None:
        raise FreeSizeError(
            "Col2Im whose rank is unknown: the length of its shapes must be fixed",
            (image_shape.size,),
        )
    sizes = counts(image_shape, rank, "Col2Im's image_shape")
    block = counts(block_shape, rank, "Col2Im's block_shape", low=1)
    batch, channels = x.shape[0], x.shape[1] // product(block)
    blank = ops.full((batch, channels, *sizes), 0, x.dtype)
    window = _placement(blank, strides, dilations, pads)
    places, sources = _sources(sizes, block, window)

    x = shaped(x, (batch, channels * product(block), product(places)), "its input")
    margins = ((0, 0), (0, 0), *window.pads)
    updates = ops.reshape(x, (batch, channels, *block, *places))
    summed = ops.scatter(ops.pad(blank, margins), sources, updates, 2, "add")
    return ops.crop(summed, [(-before, -after) for before, after in margins])


@converts("DeformConv")
def deformable_conv(
    x: Node,
    weights: Node,
    offsets: Node,
    bias: Node | None = None,
    mask: Node | None = None,
    *,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    offset_group: int = 1,
    pads: Ints = (),
    strides: Ints = (),
) -> Node:
    """Each tap reads the image a little off its usual place. The rest is one matrix product."""
    check_float(x)
    check_rank(x, at_least=3)
    check(weights.rank == x.rank, "the image and the weights must have one rank")
    check(min(group, offset_group) > 0, "its group and offset_group must be positive")
    rank, kernel = x.rank - 2, kernel_shape or weights.shape[2:]
    if rank > MAX_SPATIAL_AXES:
        raise UnsupportedError(f"DeformConv in more than {MAX_SPATIAL_AXES} dimensions")
    batch, inputs, outputs = x.shape[0], x.shape[1] // group, weights.shape[0] // group
    x = shaped(x, (batch, group * inputs, *x.shape[2:]), "the image")
    weights = shaped(weights, (group * outputs, inputs, *kernel), "the weights")
    window = _placement(x, strides, dilations, pads)
    places, sources = _sources(x.shape[2:], kernel, window)
    taps, area = product(kernel), product(places)

    def by_place(operand: Node, parts: int, what: str) -> Node:
        """As (parts, batch, place, tap, offset group)."""
        operand = shaped(operand, (batch, offset_group * taps * parts, *places), what)
        split = ops.reshape(operand, (batch, offset_group, taps, parts, area))
        return ops.transpose(split, (3, 0, 4, 2, 1))

    shifts, coordinates = by_place(offsets, rank, "the offsets"), []
    for axis, (source, (before, _)) in enumerate(zip(sources, window.pads, strict=True)):
        usual = ops.broadcast_to(source - ops.dims(before), (*kernel, *places))
        usual = ops.transpose(ops.reshape(usual, (taps, area, 1)), (1, 0, 2))
        coordinates.append(
            ops.cast(usual, x.dtype) + ops.squeeze(ops.narrow(shifts, 0, axis, 1), [0])
        )
    seen = _interpolated(x, coordinates, offset_group)
    if mask is not None:
        seen *= ops.unsqueeze(ops.squeeze(by_place(mask, 1, "the mask"), [0]), [4])

    columns = ops.transpose(ops.reshape(seen, (batch * area, taps, group, inputs)), (2, 0, 1, 3))
    filters = ops.transpose(ops.reshape(weights, (group, outputs, inputs, taps)), (0, 3, 2, 1))
    y = ops.matmul(
        ops.reshape(columns, (group, batch * area, taps * inputs)),
        ops.reshape(filters, (group, taps * inputs, outputs)),
    )
    y = ops.transpose(ops.reshape(y, (group, batch, area, outputs)), (1, 0, 3, 2))
    return add_bias(ops.reshape(y, (batch, group * outputs, *places)), bias)


def _interpolated(x: Node, coordinates: list[Node], groups: int) -> Node:
    """Each group's channels at coordinates that are (batch, ..., group). Outside, `x` is zero."""
    batch, channels, *sizes = x.shape
    pixels = ops.transpose(x, (0, *range(2, x.rank), 1))
    # A border of zeros stands for everything outside.
    pixels = ops.pad(pixels, [(0, 0), *[(1, 1)] * len(sizes), (0, 0)])
    pixels = ops.reshape(pixels, (*pixels.shape[:-1], groups, channels // groups))
    neighbours = []
    for at, size in zip(coordinates, sizes, strict=True):
        points = (ops.floor(at), ops.floor(at) + 1)
        indices = (ops.clip(ops.cast(p + 1, dtypes.int64), 0, ops.dims(size + 1)) for p in points)
        neighbours.append([(i, triangle(p - at)) for i, p in zip(indices, points, strict=True)])
    shape = (batch, *coordinates[0].shape[1:])
    image, group = ops.positions(shape, 0), ops.positions(shape, -1)
    terms = []
    for corner in itertools.product(*neighbours):
        weight = functools.reduce(ops.mul, (weight for _, weight in corner))
        found = ops.gather(pixels, [image, *(index for index, _ in corner), group])
        terms.append(ops.unsqueeze(weight, [-1]) * found)
    return functools.reduce(ops.add, terms)
