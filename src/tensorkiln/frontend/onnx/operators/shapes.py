"""Operators that pass tensors on, rearrange them or join them."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from tensorkiln import dtypes, ops
from tensorkiln.frontend.onnx import flow
from tensorkiln.frontend.onnx.operators import dynamic, static
from tensorkiln.frontend.onnx.operators.registry import Ints, converts
from tensorkiln.frontend.onnx.values import Value
from tensorkiln.graph import Measured, Node
from tensorkiln.ops.type_rules import check, check_same_dtype
from tensorkiln.signature import MAX_PACKED_AXES
from tensorkiln.symbolic import (
    Condition,
    Dim,
    Shape,
    clamp,
    minimum,
    product,
    prove_below,
    require_at_most,
    require_broadcastable,
    require_equal,
    symbols_of,
)

MAX_SYMBOLIC_AXES = 4  # each doubles the branches of a Squeeze without axes


@converts("Identity")
@converts("MemcpyFromHost")  # ONNX Runtime leaves these two in a model that it optimizes for a GPU
@converts("MemcpyToHost")
def identity(x: Value) -> Value:
    return x


@converts("Reshape")
def reshape(x: Node, shape: Node, *, allowzero: int = 0) -> Node:
    listed = dynamic.as_integers(shape, "Reshape's shape")
    sizes = list(static.partly_known(listed, "Reshape's shape"))
    if not allowzero:
        check(0 not in sizes[x.rank :], "a 0 in the shape has no size to copy")
        is_open = -1 in sizes
        for axis, (size, own) in enumerate(zip(sizes, x.shape, strict=False)):
            if size is not None:
                sizes[axis], needs = _copied_if_zero(size, own, x, is_open=is_open)
                x = ops.requiring(x, needs)
    if None in sizes:
        settled = tuple(None if size == -1 else size for size in sizes)
        return ops.reshape(x, static.completed(settled, _resolved(x, listed, allowzero), low=0))
    if -1 in sizes:
        rest = product(size for size in sizes if size != -1)
        check(sizes.count(-1) == 1 and rest != 0, f"the -1 in {sizes} could be any size")
        sizes[sizes.index(-1)] = x.size // rest
    return ops.reshape(x, sizes)


def _copied_if_zero(size: Dim, own: Dim, x: Node, *, is_open: bool) -> tuple[Dim, list[Condition]]:
    """What an entry of a shape means, where a 0 stands for the size `own`.

    Allowing for a 0 in a formula would complicate every later size, and exporters compute nearly
    all shapes. So a formula is taken as it is if it comes from the sizes of `x`, or if it tells
    more about them. Should it be 0 after all, the run fails unless no other shape could be meant.
    """
    if isinstance(size, int) or size == own:
        return size if size != 0 else own, []
    if not symbols_of(size).isdisjoint(symbols_of(*x.shape)) or _is_measured(*x.shape):
        why = "a computed 0 beside a -1 needs the inputs' shapes to be pinned"
        return size, require_at_most(minimum(own, 1), size, why) if is_open else []
    # Beside a -1, the formula says nothing about `x`: the quotient is intricate in any case.
    return size + _is_zero(size) * own if is_open or _is_measured(size) else size, []


def _is_measured(*sizes: Dim) -> bool:
    return any(isinstance(symbol, Measured) for symbol in symbols_of(*sizes))


def _is_zero(size: Dim) -> Dim:
    return 1 - clamp(size, 0, 1) - clamp(-size, 0, 1)


def _resolved(x: Node, shape: Node, allowzero: int) -> Node:
    """A shape from data, with each 0 and -1 replaced by what it stands for."""
    if not allowzero:
        nothing = -2  # which is refused below
        copies = ops.dims((*x.shape, *[nothing] * dynamic.length_of(shape, "the shape")))
        shape = ops.where(ops.equal(shape, 0), ops.narrow(copies, 0, 0, shape.size), shape)
    is_open = ops.equal(shape, -1)
    given = ops.where(is_open, 1, shape)
    rest = ops.reduce(given, "mul", [0])
    open_count = ops.reduce(ops.cast(is_open, dtypes.int64), "add", [0])
    # The product is also taken in floats, where it can't wrap around to the right size.
    fits = ops.less(ops.reduce(ops.cast(given, dtypes.float64), "mul", [0]), 2.0**62)
    is_clear = ops.bit_and(fits, ops.less_equal(open_count, ops.minimum(rest, 1)))
    return dynamic.checked(
        ops.where(is_open, ops.dims(x.size) / rest, shape),
        ops.bit_and(is_clear, ops.less_equal(0, given)),
        "a shape holds sizes, and at most one -1 that the others determine",
    )


@converts("Flatten")
def flatten(x: Node, *, axis: int = 1) -> Node:
    check(-x.rank <= axis <= x.rank, f"axis {axis} is out of range for {x.rank} dimensions")
    return ops.reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])))


@converts("Squeeze")
def squeeze_by_attribute(x: Node, *, axes: Ints | None = None, rank_may_vary: bool) -> Value:
    if axes is None:
        x = ops.squeeze(x, [axis for axis, size in enumerate(x.shape) if size == 1])
        doubtful = [axis for axis, size in enumerate(x.shape) if _is_one(size) != 0]
        if rank_may_vary and len(doubtful) <= MAX_SYMBOLIC_AXES and x.rank <= MAX_PACKED_AXES:
            return _without_ones(x, doubtful)
        rule = "without axes, no size that varies may be 1, which would change the rank (pin it)"
        return ops.requiring(x, require_equal(sum(map(_is_one, x.shape)), 0, rule))
    for axis in axes:
        x = _with_unit_axis(x, ops.normalize_axis(axis, x.rank))
    return ops.squeeze(x, axes)


def _is_one(size: Dim) -> Dim:
    return clamp(size, 0, 1) - clamp(size - 1, 0, 1)


def _without_ones(x: Node, axes: Sequence[int]) -> Value:
    """Branch on whether each of the axes has the size 1, and drop it if so."""
    if not axes:
        return x
    *others, last = axes
    [result] = flow.choose(
        ops.equal(ops.dims(x.shape[last]), 1),
        lambda: [_without_ones(ops.squeeze(_with_unit_axis(x, last), [last]), others)],
        lambda: [_without_ones(x, others)],
    )
    return result


def _with_unit_axis(x: Node, axis: int) -> Node:
    size = x.shape[axis]
    check(size == 1 or not isinstance(size, int), f"axis {axis} has size {size}, not 1")
    return ops.reshape(x, ops.with_size(x.shape, axis, 1))


@converts("Squeeze", since=13)
def squeeze(x: Node, axes: Node | None = None, *, rank_may_vary: bool) -> Value:
    listed = None if axes is None else static.integers_if_fixed(axes, "Squeeze's axes")
    if axes is None or listed is not None:
        return squeeze_by_attribute(x, axes=listed, rank_may_vary=rank_may_vary)
    count = dynamic.length_of(axes, "Squeeze's axes")
    check(count <= x.rank, f"{count} axes were given for {x.rank}")
    is_dropped = dynamic.listed(dynamic.axis_table(axes, x.rank, "the axes"))
    are_units = ops.equal(ops.where(is_dropped, ops.dims(x.shape), 1), 1)
    x = dynamic.checked(x, are_units, "only an axis of size 1 can be squeezed")
    return ops.reshape(x, dynamic.without_axes(x.shape, is_dropped, count))


@converts("Unsqueeze")
def unsqueeze_by_attribute(x: Node, *, axes: Ints) -> Node:
    return ops.unsqueeze(x, axes)


@converts("Unsqueeze", since=13)
def unsqueeze(x: Node, axes: Node) -> Node:
    if (listed := static.integers_if_fixed(axes, "Unsqueeze's axes")) is not None:
        return ops.unsqueeze(x, listed)
    table = dynamic.axis_table(
        axes, x.rank + dynamic.length_of(axes, "Unsqueeze's axes"), "the axes"
    )
    return ops.reshape(x, dynamic.with_unit_axes(x.shape, dynamic.listed(table)))


@converts("Transpose")
def transpose(x: Node, *, perm: Ints | None = None) -> Node:
    return ops.transpose(x, reversed(range(x.rank)) if perm is None else perm)


@converts("Expand")
def expand(x: Node, shape: Node) -> Node:
    sizes = static.sizes(shape, "Expand's shape", low=0)
    result = ops.broadcast_shapes(x.shape, sizes)
    pairs = zip(reversed(sizes), reversed(result), strict=False)
    needs = [n for pair in pairs for n in require_broadcastable(*pair, "the shapes must broadcast")]
    y = ops.broadcast_to(x, result)
    return ops.requiring(y, needs) if ops.known(shape) is None else y


@converts("Tile")
def tile(x: Node, repeats: Node) -> Node:
    repeats = repeats if isinstance(repeats.size, int) else ops.reshape(repeats, [x.rank])
    counts = static.sizes(repeats, "Tile's repeats", low=0)
    check(len(counts) == x.rank, f"{len(counts)} repeats were given for {x.rank} axes")
    return ops.tile(x, counts)


@converts("Concat")
def concat(*pieces: Node, axis: int) -> Node:
    """As in ONNX Runtime, a piece of length 0 need not match the others' remaining sizes.

    Sizes that the inputs' shapes decide must match all the same. That is what tells the compiler
    that a key/value cache has the batch size of the tokens.
    """
    check(len(pieces) > 0, "there is nothing to join")
    check_same_dtype(*pieces)
    check(len({piece.rank for piece in pieces}) == 1, "joined tensors must have one rank")
    axis = ops.normalize_axis(axis, pieces[0].rank)
    filled = [piece for piece in pieces if piece.shape[axis] != 0] or [pieces[0]]
    if len({_across(piece, axis) for piece in filled}) == 1:
        return ops.concat(filled, axis)
    is_loose = [
        _is_measured(*_across(x, axis)) and not prove_below(0, x.shape[axis]) for x in filled
    ]
    firm = [x for x, loose in zip(filled, is_loose, strict=True) if not loose]
    shape = _across(firm[0], axis) if firm else _across_first_filled(filled, axis)
    fitted = zip(filled, is_loose, strict=True)
    return ops.concat([_fitted(x, shape, axis) if loose else x for x, loose in fitted], axis)


def _across(piece: Node, axis: int) -> Shape:
    """The sizes that joined pieces share, with 0 in the place of the length."""
    return ops.with_size(piece.shape, axis, 0)


def _across_first_filled(pieces: Sequence[Node], axis: int) -> Shape:
    """The shared sizes of the first piece whose length isn't 0, or else of the very first."""
    lengths = ops.dims([piece.shape[axis] for piece in pieces])
    first = ops.arg_extreme(ops.minimum(lengths, 1), "maximum", 0)
    shapes = [_across(piece, axis) for piece in pieces]
    measured = ops.measure(ops.gather(ops.dims(np.array(shapes, object)), [first]), low=0)
    columns = zip(zip(*shapes, strict=True), measured, strict=True)
    return tuple(sizes[0] if len({*sizes}) == 1 else size for sizes, size in columns)


def _fitted(piece: Node, across: Shape, axis: int) -> Node:
    """The piece with these other sizes, which must be its own unless its length is 0."""
    length, rule = piece.shape[axis], f"joined tensors must have the same sizes off axis {axis}"
    is_filled = clamp(length, 0, 1)
    sizes = zip(_across(piece, axis), across, strict=True)
    needs = [n for a, b in sizes for n in require_equal(is_filled * a, is_filled * b, rule)]
    return ops.reshape(ops.requiring(piece, needs), ops.with_size(across, axis, length))


BlockOrder = Literal["DCR", "CRD"]


def _image_shape(x: Node, blocksize: int) -> Shape:
    check(x.rank == 4, f"it needs 4 dimensions, not {x.rank}")
    check(blocksize > 0, f"the block size can't be {blocksize}")
    return x.shape


@converts("DepthToSpace")
def depth_to_space(x: Node, *, blocksize: int, mode: BlockOrder = "DCR") -> Node:
    batch, depth, height, width = _image_shape(x, blocksize)
    block, channels = (blocksize, blocksize), depth // blocksize**2
    depths = (*block, channels) if mode == "DCR" else (channels, *block)
    x = ops.reshape(x, (batch, *depths, height, width))
    x = ops.transpose(x, (0, 3, 4, 1, 5, 2) if mode == "DCR" else (0, 1, 4, 2, 5, 3))
    return ops.reshape(x, (batch, channels, height * blocksize, width * blocksize))


@converts("SpaceToDepth")
def space_to_depth(x: Node, *, blocksize: int, mode: BlockOrder = "DCR") -> Node:
    batch, channels, height, width = _image_shape(x, blocksize)
    rows, columns = height // blocksize, width // blocksize
    x = ops.reshape(x, (batch, channels, rows, blocksize, columns, blocksize))
    x = ops.transpose(x, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return ops.reshape(x, (batch, channels * blocksize**2, rows, columns))
