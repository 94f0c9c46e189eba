"""Operators that move elements without changing them."""

from collections.abc import Iterable, Sequence

import numpy as np

from tensorkiln import symbolic
from tensorkiln.dtypes import Array
from tensorkiln.graph import Node, Op, Type
from tensorkiln.ops.type_rules import (
    Inferred,
    check,
    check_same_dtype,
    normalize_axis,
    require_same_shape,
    require_sizes,
)
from tensorkiln.symbolic import Dim, Shape, format_shape, product, require_at_most, require_equal

Padding = tuple[tuple[Dim, Dim], ...]  # before and after, for each axis


def _infer_reshape(x: Node, *, shape: Shape) -> Inferred:
    reason = f"reshaping {format_shape(x.shape)} to {format_shape(shape)} must keep the size"
    return Type(x.dtype, shape), require_sizes(shape) + require_equal(
        x.size, product(shape), reason
    )


RESHAPE = Op("reshape", "view", _infer_reshape, lambda x, *, shape: x.reshape(shape))


def reshape(x: Node, shape: Iterable[Dim]) -> Node:
    shape = tuple(shape)
    return x if shape == x.shape else RESHAPE(x, shape=shape)


def unsqueeze(x: Node, axes: Sequence[int]) -> Node:
    """Insert axes of size 1, at these positions of the result."""
    rank = x.rank + len(axes)
    new = {normalize_axis(axis, rank) for axis in axes}
    check(len(new) == len(axes), f"axes {list(axes)} repeat")
    old = iter(x.shape)
    return reshape(x, [1 if axis in new else next(old) for axis in range(rank)])


def squeeze(x: Node, axes: Sequence[int]) -> Node:
    gone = {normalize_axis(axis, x.rank) for axis in axes}
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in gone])


def _infer_transpose(x: Node, *, order: tuple[int, ...]) -> Inferred:
    check(sorted(order) == list(range(x.rank)), f"{list(order)} is no order of {x.rank} axes")
    return Type(x.dtype, tuple(x.shape[axis] for axis in order)), ()


TRANSPOSE = Op("transpose", "view", _infer_transpose, lambda x, *, order: x.transpose(order))


def transpose(x: Node, order: Iterable[int]) -> Node:
    order = tuple(order)
    return x if order == tuple(range(x.rank)) else TRANSPOSE(x, order=order)


def _infer_broadcast(x: Node, *, shape: Shape) -> Inferred:
    reason = f"{format_shape(x.shape)} must broadcast to {format_shape(shape)}"
    check(x.rank == len(shape), reason)
    needs = require_sizes(shape)
    for size, target in zip(x.shape, shape, strict=True):
        needs += symbolic.require_broadcastable(size, target, reason)
    return Type(x.dtype, shape), needs


BROADCAST = Op("broadcast", "view", _infer_broadcast, lambda x, *, shape: np.broadcast_to(x, shape))


def broadcast_to(x: Node, shape: Iterable[Dim]) -> Node:
    shape = tuple(shape)
    x = reshape(x, (1,) * (len(shape) - x.rank) + x.shape)
    return x if shape == x.shape else BROADCAST(x, shape=shape)


def broadcast_shapes(*shapes: Shape) -> Shape:
    """NumPy's rule. `broadcast_to` is what checks that each shape really fits the result."""
    rank = max(map(len, shapes))
    result: Shape = (1,) * rank
    for shape in shapes:
        result = tuple(map(symbolic.broadcast, result, (1,) * (rank - len(shape)) + shape))
    return result


def _infer_slice(x: Node, *, starts: Shape, steps: tuple[int, ...], shape: Shape) -> Inferred:
    needs = require_sizes(shape)
    reason = f"a slice must lie inside {format_shape(x.shape)}"
    for size, start, step, count in zip(x.shape, starts, steps, shape, strict=True):
        check(step != 0, "a slice's step can't be 0")
        last = start + (count - 1) * step
        low, high = (start, last) if step > 0 else (last, start)
        needs += require_at_most(0, low, reason, is_index=True)
        needs += require_at_most(high + 1, size, reason, is_index=True)
    return Type(x.dtype, shape), needs


def _evaluate_slice(
    x: Array, *, starts: Sequence[int], steps: Sequence[int], shape: Sequence[int]
) -> Array:
    strided = x[tuple(np.s_[start::step] for start, step in zip(starts, steps, strict=True))]
    return strided[tuple(np.s_[:count] for count in shape)]


SLICE = Op("slice", "view", _infer_slice, _evaluate_slice)


def narrow(x: Node, axis: int, start: Dim, count: Dim, step: int = 1) -> Node:
    """`count` elements along `axis`: those at `start`, `start + step` and so on."""
    axis = normalize_axis(axis, x.rank)
    if (start, count, step) == (0, x.shape[axis], 1):
        return x
    return SLICE(
        x,
        starts=tuple(start if a == axis else 0 for a in range(x.rank)),
        steps=tuple(step if a == axis else 1 for a in range(x.rank)),
        shape=with_size(x.shape, axis, count),
    )


def with_size(shape: Shape, axis: int, size: Dim) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _infer_pad(x: Node, *, pads: Padding, value: float) -> Inferred:
    check(len(pads) == x.rank, f"{len(pads)} pairs of pads were given for {x.rank} axes")
    shape = tuple(size + a + b for size, (a, b) in zip(x.shape, pads, strict=True))
    return Type(x.dtype, shape), require_sizes(tuple(n for pair in pads for n in pair))


def _evaluate_pad(x: Array, *, pads: Sequence[tuple[int, int]], value: float) -> Array:
    padded = np.full([n + a + b for n, (a, b) in zip(x.shape, pads, strict=True)], value, x.dtype)
    padded[tuple(np.s_[a : a + n] for n, (a, _) in zip(x.shape, pads, strict=True))] = x
    return padded


PAD = Op("pad", "other", _infer_pad, _evaluate_pad)


def pad(x: Node, pads: Iterable[tuple[Dim, Dim]], value: float = 0) -> Node:
    """Surround `x` with a constant. The amounts must not be negative."""
    pads = tuple(pads)
    return x if pads == ((0, 0),) * x.rank else PAD(x, pads=pads, value=value)


def swap_last(x: Node) -> Node:
    return transpose(x, (*range(x.rank - 2), x.rank - 1, x.rank - 2))


def flip(x: Node, axis: int) -> Node:
    size = x.shape[axis]
    return x if size == 1 else narrow(x, axis, size - 1, size, -1)


def crop(x: Node, pads: Iterable[tuple[Dim, Dim]]) -> Node:
    """Take off what the negative pads ask for."""
    for axis, (before, after) in enumerate(pads):
        start, end = symbolic.maximum(-before, 0), symbolic.maximum(-after, 0)
        x = narrow(x, axis, start, x.shape[axis] - start - end)
    return x


def pad_or_crop(x: Node, pads: Sequence[tuple[Dim, Dim]], value: float = 0) -> Node:
    """Pad with a constant, where a negative amount takes elements off instead."""
    padded = pad(x, [(symbolic.maximum(a, 0), symbolic.maximum(b, 0)) for a, b in pads], value)
    for axis, (before, after) in enumerate(pads):
        if not (symbolic.prove_at_most(0, before) and symbolic.prove_at_most(0, after)):
            size = x.shape[axis] + before + after
            padded = narrow(padded, axis, symbolic.maximum(-before, 0), size)
    return padded


def _infer_concat(*pieces: Node, axis: int) -> Inferred:
    check_same_dtype(*pieces)
    check(len({piece.rank for piece in pieces}) == 1, "joined tensors must have one rank")
    rest = [with_size(piece.shape, axis, 0) for piece in pieces]
    reason = f"joined tensors must have the same sizes off axis {axis}"
    needs = [need for other in rest[1:] for need in require_same_shape(rest[0], other, reason)]
    length = symbolic.total(piece.shape[axis] for piece in pieces)
    return Type(pieces[0].dtype, with_size(rest[0], axis, length)), needs


CONCAT = Op("concat", "other", _infer_concat, lambda *pieces, axis: np.concatenate(pieces, axis))


def concat(pieces: Sequence[Node], axis: int) -> Node:
    check(len(pieces) > 0, "there is nothing to join")
    axis = normalize_axis(axis, pieces[0].rank)
    return pieces[0] if len(pieces) == 1 else CONCAT(*pieces, axis=axis)


COPY = Op("copy", "elementwise", lambda x: (x.type, ()), lambda x: x)
"""The same values in a buffer of their own. The layout pass adds these."""


def repeat(x: Node, axis: int, copies: Dim) -> Node:
    """Each element along `axis`, `copies` times in a row."""
    if copies == 1:
        return x
    column = unsqueeze(x, [axis + 1])
    repeated = broadcast_to(column, with_size(column.shape, axis + 1, copies))
    return reshape(repeated, with_size(x.shape, axis, x.shape[axis] * copies))


def tile(x: Node, counts: Sequence[Dim]) -> Node:
    """All of `x`, so many times along each axis."""
    pairs = list(zip(counts, x.shape, strict=True))
    spaced = unsqueeze(x, range(0, 2 * x.rank, 2))
    return reshape(broadcast_to(spaced, [n for pair in pairs for n in pair]), map(product, pairs))
