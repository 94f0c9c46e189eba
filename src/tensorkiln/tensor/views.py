"""A view is a list of steps from a storage. Strides are only kept to know what NumPy would copy."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from tensorkiln import dtypes, ops
from tensorkiln.dtypes import Array, DType
from tensorkiln.graph import Node, Op, Type, map_dims, reshape_groups
from tensorkiln.symbolic import Dim, Shape, product
from tensorkiln.tensor import modes, sizes
from tensorkiln.tensor.errors import ArgumentError
from tensorkiln.tensor.recipes import Pattern


class ViewOp(NamedTuple):
    """A reshape, transpose, slice, broadcast or bitcast."""

    op: Op
    attrs: dict[str, Any]

    def __call__(self, x: Node) -> Node:
        return reinterpret(x, **self.attrs) if self.op is ops.BITCAST else self.op(x, **self.attrs)


def reshape(shape: Iterable[Dim]) -> ViewOp:
    return ViewOp(ops.RESHAPE, {"shape": tuple(shape)})


def transpose(order: Iterable[int]) -> ViewOp:
    return ViewOp(ops.TRANSPOSE, {"order": tuple(order)})


def pattern_of(steps: Iterable[ViewOp]) -> Pattern:
    key: list[Hashable] = []
    offsets = []
    for op, attrs in steps:
        if op is ops.SLICE:
            offsets += [x for x in attrs["starts"] if isinstance(x, sizes.Offset)]
            starts = [x.bounds if isinstance(x, sizes.Offset) else x for x in attrs["starts"]]
            key.append((op, *starts, attrs["steps"], attrs["shape"]))
        else:
            key.append((op, *attrs.values()))
    return Pattern(tuple(key), offsets)


def follow(x: Node, steps: Iterable[ViewOp]) -> Node:
    for step in steps:
        x = step(x)
    return x


def follow_array(array: Array, steps: Iterable[ViewOp]) -> Array:
    for op, attrs in steps:
        attrs = map_dims(attrs, sizes.actual)
        if op is ops.BITCAST:
            is_resized = attrs["dtype"].itemsize != array.itemsize
            array = (np.ascontiguousarray(array) if is_resized else array).view(attrs["dtype"])
        else:
            array = np.asarray(op.evaluate(array, **attrs))
    return array


def reinterpret(x: Node, dtype: DType) -> Node:
    """NumPy's `x.view(dtype)`, on a little-endian machine. Another width changes the last axis."""
    old, new = x.dtype.itemsize, dtype.itemsize
    bits, wanted = np.dtype(f"uint{8 * old}"), np.dtype(f"uint{8 * new}")
    x = ops.cast(x, bits) if x.dtype == dtypes.bool_ else ops.bitcast(x, bits)
    if old != new:
        if not x.rank or sizes.peek(x.shape[-1] * old % new):
            raise ArgumentError(f"the last axis of {x.type} doesn't hold a whole number of {dtype}")
        *rest, last = x.shape
        shifts = ops.constant(np.arange(0, 8 * max(old, new), 8 * min(old, new)))
        if old > new:
            parts = ops.shift_right(ops.unsqueeze(x, [-1]), ops.cast(shifts, bits))
            x = ops.reshape(ops.cast(parts, wanted), (*rest, last * (old // new)))
        else:
            parts = ops.cast(ops.reshape(x, (*rest, last * old // new, new // old)), wanted)
            shifted = ops.shift_left(parts, ops.cast(shifts, wanted))
            x = ops.reduce(shifted, "add", [-1], keepdims=False)
    return ops.cast(x, dtype) if dtype == dtypes.bool_ else ops.bitcast(x, dtype)


def dense_strides(shape: Sequence[Dim], itemsize: Dim) -> Shape:
    return tuple(itemsize * product(shape[axis + 1 :]) for axis in range(len(shape)))


def is_dense(type: Type, strides: Shape) -> bool:
    wanted = dense_strides(type.shape, type.dtype.itemsize)
    axes = zip(type.shape, strides, wanted, strict=True)
    return 0 in type.shape or all(_now(size) == 1 or _now(a) == _now(b) for size, a, b in axes)


def _now(size: Dim) -> Dim:
    """A trace is replayed with other values, so there only what always holds counts."""
    return size if isinstance(size, int) or modes.tracing.get() else sizes.actual(size)


def strides_after(step: ViewOp, old: Type, strides: Shape, new: Type) -> Shape | None:
    """The result's strides in bytes, or None if none describe it, so that it has to be a copy."""
    if step.op is ops.TRANSPOSE:
        return tuple(strides[axis] for axis in step.attrs["order"])
    if step.op is ops.SLICE:
        return tuple(a * b for a, b in zip(strides, step.attrs["steps"], strict=True))
    if step.op is ops.BROADCAST:
        return tuple(
            s if a == b else 0 for s, a, b in zip(strides, old.shape, new.shape, strict=True)
        )
    if step.op is ops.BITCAST:
        if old.dtype.itemsize == new.dtype.itemsize:
            return strides
        is_packed = old.shape[-1] == 1 or strides[-1] == old.dtype.itemsize
        return (*strides[:-1], new.dtype.itemsize) if is_packed else None
    if is_dense(old, strides):
        return dense_strides(new.shape, new.dtype.itemsize)
    return _reshaped_strides(*(tuple(map(_now, x)) for x in (old.shape, strides, new.shape)))


def _reshaped_strides(old: Shape, strides: Shape, new: Shape) -> Shape | None:
    """Axes can only be merged if each one's stride spans all of the next."""
    result: list[Dim] = [0] * len(new)
    for mine, theirs in reshape_groups(old, new):
        if any(strides[a] != strides[b] * old[b] for a, b in pairwise(mine)):
            return None
        dense = dense_strides([new[axis] for axis in theirs], strides[mine[-1]] if mine else 0)
        for axis, stride in zip(theirs, dense, strict=True):
            result[axis] = stride
    return tuple(result)
