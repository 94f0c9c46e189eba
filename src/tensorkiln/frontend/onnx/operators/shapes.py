"""Operators that rearrange, cut and join tensors."""

import itertools
from collections.abc import Sequence
from typing import Literal

from tensorkiln import ops
from tensorkiln.frontend.onnx.operators import static
from tensorkiln.frontend.onnx.operators.common import distinct_axes
from tensorkiln.frontend.onnx.operators.registry import Ints, converts
from tensorkiln.graph import Node
from tensorkiln.ops.rules import check
from tensorkiln.symbolic import (
    Dim,
    Shape,
    ceil_div,
    clamp,
    maximum,
    minimum,
    product,
    require_broadcastable,
)

# Exporters write "to the end" as the extreme of int32 or int64, or nearly so.
FAR = 2**31 - 2


@converts("Reshape")
def reshape(x: Node, shape: Node, *, allowzero: int = 0) -> Node:
    """A symbolic size is taken as it is: only a literal 0 or -1 has a special meaning."""
    sizes = list(static.sizes(shape, "Reshape's shape"))
    if not allowzero:
        check(0 not in sizes[x.rank :], "a 0 in the shape has no size to copy")
        sizes = [x.shape[axis] if size == 0 else size for axis, size in enumerate(sizes)]
    if -1 in sizes:
        rest = product(size for size in sizes if size != -1)
        check(sizes.count(-1) == 1 and rest != 0, f"the -1 in {sizes} could be any size")
        sizes[sizes.index(-1)] = x.size // rest
    return ops.reshape(x, sizes)


@converts("Flatten")
def flatten(x: Node, *, axis: int = 1) -> Node:
    check(-x.rank <= axis <= x.rank, f"axis {axis} is out of range for {x.rank} dimensions")
    return ops.reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])))


@converts("Squeeze")
def squeeze_by_attribute(x: Node, *, axes: Ints | None = None) -> Node:
    if axes is None:
        # The result's rank depends on which sizes are 1, so all of them must be known.
        sizes = static.integers(ops.dims(x.shape), "the shape given to a Squeeze without axes")
        axes = tuple(axis for axis, size in enumerate(sizes) if size == 1)
    for axis in axes:
        x = _with_unit_axis(x, ops.normalize_axis(axis, x.rank))
    return ops.squeeze(x, axes)


def _with_unit_axis(x: Node, axis: int) -> Node:
    size = x.shape[axis]
    check(size == 1 or not isinstance(size, int), f"axis {axis} has size {size}, not 1")
    return ops.reshape(x, ops.with_size(x.shape, axis, 1))


@converts("Squeeze", since=13)
def squeeze(x: Node, axes: Node | None = None) -> Node:
    listed = None if axes is None else static.integers(axes, "Squeeze's axes")
    return squeeze_by_attribute(x, axes=listed)


@converts("Unsqueeze")
def unsqueeze_by_attribute(x: Node, *, axes: Ints) -> Node:
    return ops.unsqueeze(x, axes)


@converts("Unsqueeze", since=13)
def unsqueeze(x: Node, axes: Node) -> Node:
    return ops.unsqueeze(x, static.integers(axes, "Unsqueeze's axes"))


@converts("Transpose")
def transpose(x: Node, *, perm: Ints | None = None) -> Node:
    return ops.transpose(x, reversed(range(x.rank)) if perm is None else perm)


@converts("Expand")
def expand(x: Node, shape: Node) -> Node:
    sizes = static.sizes(shape, "Expand's shape")
    result = ops.broadcast_shapes(x.shape, sizes)
    for size, target in zip(reversed(sizes), reversed(result), strict=False):
        require_broadcastable(size, target, "the shapes must broadcast")  # raises if they can't
    return ops.broadcast_to(x, result)


@converts("Tile")
def tile(x: Node, repeats: Node) -> Node:
    counts = static.sizes(repeats, "Tile's repeats")
    check(len(counts) == x.rank, f"{len(counts)} repeats were given for {x.rank} axes")
    pairs = list(zip(counts, x.shape, strict=True))
    spaced = ops.unsqueeze(x, range(0, 2 * x.rank, 2))
    copies = ops.broadcast_to(spaced, itertools.chain.from_iterable(pairs))
    return ops.reshape(copies, map(product, pairs))


@converts("Concat")
def concat(*pieces: Node, axis: int) -> Node:
    return ops.concat(pieces, axis)


@converts("Split")
def split_by_attribute(
    x: Node, *, axis: int = 0, split: Ints | None = None, output_count: int
) -> Sequence[Node]:
    return _split(x, axis, split, output_count)


@converts("Split", since=13)
def split(
    x: Node,
    lengths: Node | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    output_count: int,
) -> Sequence[Node]:
    check(num_outputs in (None, output_count), f"num_outputs is {num_outputs}, not {output_count}")
    sizes = None if lengths is None else static.sizes(lengths, "Split's lengths")
    return _split(x, axis, sizes, output_count)


def _split(x: Node, axis: int, lengths: Shape | None, count: int) -> Sequence[Node]:
    check(count > 0, "it has no outputs")
    axis = ops.normalize_axis(axis, x.rank)
    if not lengths:
        each = ceil_div(x.shape[axis], count)
        lengths = (each,) * (count - 1) + (x.shape[axis] - each * (count - 1),)
    check(len(lengths) == count, f"{len(lengths)} lengths were given for {count} outputs")
    *starts, total = itertools.accumulate(lengths, initial=0)
    x = ops.reshape(x, ops.with_size(x.shape, axis, total))  # the lengths must add up
    return [ops.narrow(x, axis, *piece) for piece in zip(starts, lengths, strict=True)]


@converts("Slice")
def slice_by_attributes(x: Node, *, starts: Ints, ends: Ints, axes: Ints | None = None) -> Node:
    return _slice(x, starts, ends, axes, None)


@converts("Slice", since=10)
def slice_(
    x: Node, starts: Node, ends: Node, axes: Node | None = None, steps: Node | None = None
) -> Node:
    return _slice(
        x,
        static.sizes(starts, "Slice's starts"),
        static.sizes(ends, "Slice's ends"),
        None if axes is None else static.integers(axes, "Slice's axes"),
        None if steps is None else static.integers(steps, "Slice's steps"),
    )


def _slice(x: Node, starts: Shape, ends: Shape, axes: Ints | None, steps: Ints | None) -> Node:
    axes = distinct_axes(range(len(starts)) if axes is None else axes, x.rank)
    steps = (1,) * len(starts) if steps is None else steps
    check(len(starts) == len(ends) == len(axes) == len(steps), "its lists differ in length")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        check(step != 0, "a step can't be 0")
        step = max(-FAR, min(step, FAR))
        first, length = (_forward if step > 0 else _backward)(start, end, x.shape[axis])
        x = ops.narrow(x, axis, first, ceil_div(maximum(length, 0), abs(step)), step)
    return x


def _forward(start: Dim, end: Dim, size: Dim) -> tuple[Dim, Dim]:
    """Where a slice starts, and how far it runs, which is negative if it is empty.

    The length is the next operator's size, so it is clamped no more than it has to be.
    """
    first, stop = maximum(_position(start, size), 0), _position(end, size)
    if isinstance(start, int) and -FAR < start < 0 and stop == size:
        return first, minimum(-start, size)
    return minimum(first, size), minimum(stop - first, size - first)


def _backward(start: Dim, end: Dim, size: Dim) -> tuple[Dim, Dim]:
    position = _position(start, size)
    first = size - 1 if position in (size, size - 1) else clamp(position, 0, size - 1)
    return first, first - maximum(_position(end, size), -1)


def _position(index: Dim, size: Dim) -> Dim:
    """An index counted from the front. It may still lie beyond either end."""
    if isinstance(index, int) and abs(index) >= FAR and not isinstance(size, int):
        return size if index > 0 else -1
    is_negative = clamp(-index, 0, 1)
    return index + is_negative * size


BlockOrder = Literal["DCR", "CRD"]


def _image_shape(x: Node, blocksize: int) -> Shape:
    check(x.rank == 4, f"it needs 4 dimensions, not {x.rank}")
    check(blocksize > 0, f"the block size can't be {blocksize}")
    return x.shape


@converts("DepthToSpace")
def depth_to_space(x: Node, *, blocksize: int, mode: BlockOrder = "DCR") -> Node:
    batch, depth, height, width = _image_shape(x, blocksize)
    block, channels = (blocksize, blocksize), depth // blocksize**2
    if mode == "DCR":
        x = ops.transpose(
            ops.reshape(x, (batch, *block, channels, height, width)), (0, 3, 4, 1, 5, 2)
        )
    else:
        x = ops.transpose(
            ops.reshape(x, (batch, channels, *block, height, width)), (0, 1, 4, 2, 5, 3)
        )
    return ops.reshape(x, (batch, channels, height * blocksize, width * blocksize))


@converts("SpaceToDepth")
def space_to_depth(x: Node, *, blocksize: int, mode: BlockOrder = "DCR") -> Node:
    batch, channels, height, width = _image_shape(x, blocksize)
    rows, columns = height // blocksize, width // blocksize
    x = ops.reshape(x, (batch, channels, rows, blocksize, columns, blocksize))
    x = ops.transpose(x, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return ops.reshape(x, (batch, channels * blocksize**2, rows, columns))
