"""Views, which write through to their base, and the operations that rearrange into a copy."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, Self

from tensorkiln import dtypes, ops
from tensorkiln.errors import InputError
from tensorkiln.graph import Node
from tensorkiln.symbolic import format_shape, product
from tensorkiln.tensor import formulas, indexing, promotion, sizes, views
from tensorkiln.tensor.arithmetic import joint_values
from tensorkiln.tensor.core import Core
from tensorkiln.tensor.creation import as_shape
from tensorkiln.tensor.errors import BadIndexError, DTypeError
from tensorkiln.tensor.items import Items
from tensorkiln.tensor.values import apply
from tensorkiln.tensor.variables import as_size
from tensorkiln.tensor.views import Step


class Movement(Items):
    def _view(self, *steps: Step) -> Self:
        return self._at(self._place.view(*steps))

    def reshape(self, *shape: Any) -> Self:
        """A view wherever NumPy's would be one, and otherwise a copy. One size may be -1."""
        new, count = as_shape(shape), product(self._shape)
        rest = product(size for size in new if size != -1)
        if new.count(-1) == 1 and rest != 0:
            new = tuple(count // rest if size == -1 else size for size in new)
        if any((sizes.peek(n) or 0) < 0 for n in new) or not sizes.may_equal(count, product(new)):
            raise InputError(f"cannot reshape {self.shape} into {format_shape(as_shape(shape))}")
        return self._view(views.reshape(new))

    view = reshape

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Self:
        shape, start, end = self._shape, self._axis(start_dim), self._axis(end_dim) + 1
        return self.reshape(*shape[:start], product(shape[start:end]), *shape[end:])

    def unflatten(self, dim: int, sizes: Sequence[Any]) -> Self:
        axis = self._axis(dim)
        return self.reshape(*self._shape[:axis], *sizes, *self._shape[axis + 1 :])

    def squeeze(self, dim: int | Sequence[int] | None = None) -> Self:
        axes = self._axes(dim)
        return self.reshape(
            [x for n, x in enumerate(self._shape) if n not in axes or self.shape[n] != 1]
        )

    def unsqueeze(self, dim: int) -> Self:
        axis = self._axis(dim, extra=1)
        return self.reshape(*self._shape[:axis], 1, *self._shape[axis:])

    def permute(self, *order: Any) -> Self:
        return self._view(views.transpose(self._axes(map(sizes.whole, as_shape(order)))))

    def transpose(self, dim0: int = 1, dim1: int = 0) -> Self:
        a, b = self._axis(dim0), self._axis(dim1)
        return self.permute([{a: b, b: a}.get(axis, axis) for axis in range(self.ndim)])

    @property
    def T(self) -> Self:
        """With its axes reversed."""
        return self.permute(range(self.ndim)[::-1])

    def flip(self, *axes: Any, axis: Any = None, dims: Any = None) -> Self:
        """Reversed along these axes, or else along all."""
        given = axes or [x for x in (axis, dims) if x is not None]
        chosen = self._axes(map(sizes.whole, as_shape(given)) if given else None)
        return self[(*(slice(None, None, -1 if n in chosen else 1) for n in range(self.ndim)), ...)]

    def shrink(self, limits: Sequence[tuple[Any, Any] | None]) -> Self:
        """For each axis, None or a start and an end, which must lie within it."""
        shape = self._shape
        if len(limits) != len(shape):
            raise InputError(f"shrink needs limits for {len(shape)} axes, not {len(limits)}")
        ranges = []
        for axis, (pair, size) in enumerate(zip(limits, shape, strict=True)):
            start, end = (0, size) if pair is None else map(as_size, pair)
            if any((sizes.peek(gap) or 0) < 0 for gap in (start, end - start, size - end)):
                raise BadIndexError(f"{pair} is out of bounds for axis {axis} with size {size}")
            if isinstance(start, int) and isinstance(end, int) and isinstance(size, int):
                ranges.append(indexing.slice_range(slice(start, end), shape, axis))
            else:
                ranges.append(indexing.Range(start, end - start))
        return self._view(*indexing.slicing(shape, ranges))

    def narrow(self, dim: int, start: Any, length: Any) -> Self:
        axis = self._axis(dim)
        start = start + self.shape[axis] if isinstance(start, int) and start < 0 else start
        return self.shrink(
            [(start, start + length) if n == axis else None for n in range(self.ndim)]
        )

    def split(self, lengths: int | Sequence[int], dim: int = 0) -> tuple[Self, ...]:
        """Views of these lengths, or of that one length as far as it goes."""
        size = self.size(dim)
        if isinstance(lengths, int):
            lengths = [min(lengths, size - n) for n in range(0, size, lengths)] or [0]
        if sum(lengths) != size:
            raise InputError(f"the lengths {lengths} don't add up to {size}")
        return tuple(self.narrow(dim, sum(lengths[:n]), x) for n, x in enumerate(lengths))

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Self, ...]:
        return self.split(max(-(-self.size(dim) // chunks), 1), dim)

    def expand(self, *shape: Any) -> Self:
        """A broadcast view, which can't be written. A size of -1 stays as it is."""
        new = as_shape(shape)
        old = (1,) * (len(new) - self.ndim) + self._shape
        new = tuple(b if a == -1 else a for a, b in zip(new, old, strict=False))
        if len(new) < self.ndim:
            raise InputError(f"cannot broadcast {self.shape} to {format_shape(new)}")
        if new == old:
            return self.reshape(new)
        return self._view(views.reshape(old), Step(ops.BROADCAST, {"shape": new}))

    broadcast_to = expand

    def bitcast(self, dtype: Any) -> Self:
        """A view of the same bits. With a dtype of another width, the last axis changes."""
        dtype = promotion.as_dtype(dtype)
        return self._view(*([] if dtype == self.dtype else [Step(ops.BITCAST, {"dtype": dtype})]))

    def detach(self) -> Self:
        """A view that passes no gradient back."""
        return self._at(self._place.view(detach=True))

    def clone(self) -> Self:
        return self._apply(lambda x: x, self)

    def is_contiguous(self) -> bool:
        return views.is_dense(self._place.type, self._place.strides)

    def contiguous(self) -> Self:
        """Itself if its elements lie in row-major order without gaps, and otherwise a copy."""
        return self if self.is_contiguous() else self.clone()

    def cat(self: Any, *others: Any, dim: int = 0) -> Any:
        """`a.cat(b, c)`, or `Tensor.cat([a, b, c])`."""
        pieces, dim = _pieces(self, others, dim)
        axis, (dtype, values) = pieces[0]._axis(dim), joint_values(pieces)
        return pieces[0]._of(
            apply(lambda *xs: ops.concat([ops.cast(x, dtype) for x in xs], axis), *values)
        )

    def stack(self: Any, *others: Any, dim: int = 0) -> Any:
        pieces, dim = _pieces(self, others, dim)
        return Movement.cat([piece.unsqueeze(dim) for piece in pieces], dim=dim)

    def repeat(self, *repeats: Any) -> Self:
        """Tiled so many times along each axis."""
        counts = as_shape(repeats)
        shape = (1,) * (len(counts) - self.ndim) + self._shape
        pairs = list(zip((1,) * (len(shape) - len(counts)) + counts, shape, strict=True))

        def tile(x: Node) -> Node:
            spaced = ops.reshape(x, [n for size in shape for n in (1, size)])
            tiled = ops.broadcast_to(spaced, [n for pair in pairs for n in pair])
            return ops.reshape(tiled, map(product, pairs))

        return self._apply(tile, self)

    def pad(self, padding: Sequence[Any], value: float = 0) -> Self:
        """A pair or None for each axis, or PyTorch's flat list, which starts at the last axis.

        A negative amount takes elements off.
        """
        if not any(pair is None or isinstance(pair, Sequence) for pair in padding):
            pairs = list(zip(padding[::2], padding[1::2], strict=True))
            padding = [None] * (self.ndim - len(pairs)) + pairs[::-1]
        pads = [(as_size(pair[0]), as_size(pair[1])) if pair else (0, 0) for pair in padding]
        return self._apply(lambda x: ops.pad_or_crop(x, pads, value), self)

    def gather(self, dim: int, index: Core) -> Self:
        """PyTorch's: along `dim`, the element that `index` has at each position."""
        axis = self._axis_along(dim, index)
        result = self._apply(lambda x, indices: formulas.take_along(x, indices, axis), self, index)
        result._read().may_fail = True
        return result

    def scatter(self, dim: int, index: Core, src: Any) -> Self:
        """A copy, with a number or the elements of `src` where `gather` would read."""
        axis, result = self._axis_along(dim, index), self.clone()
        if isinstance(src, Movement) and src.ndim:
            src = src.shrink([(0, size) for size in index.shape])
        key = [
            index if n == axis else self._apply(partial(_positions, axis=n), index)
            for n in range(self.ndim)
        ]
        result[tuple(key)] = src
        return result

    def _axis_along(self, dim: int, index: Core) -> int:
        if index.ndim != self.ndim or not dtypes.is_integer(index.dtype):
            raise BadIndexError(
                f"{index!r} can't index {self!r}: it needs as many axes of integers"
            )
        return self._axis(dim)

    def one_hot(self, num_classes: Any) -> Self:
        """A new last axis of int64 zeros, with a 1 at the position that each element names."""
        if not dtypes.is_integer(self.dtype):
            raise DTypeError(f"classes must be integers, not {self.dtype}")
        shape = (*self._shape, as_size(num_classes))

        def mark(x: Node) -> Node:
            classes = ops.unsqueeze(ops.cast(x, dtypes.int64), [-1])
            return ops.cast(ops.equal(classes, ops.positions(shape, -1)), dtypes.int64)

        return self._apply(lambda x: ops.broadcast_to(mark(x), shape), self)

    def nonzero(self) -> Self:
        """A row of int64 coordinates for each element that isn't zero."""
        columns = [self._of(value) for value in indexing.nonzero(self._place)]
        stacked: Self = Movement.stack(columns, dim=1)
        return stacked

    def tril(self, diagonal: Any = 0) -> Self:
        return self._triangle(diagonal, 1)

    def triu(self, diagonal: Any = 0) -> Self:
        return self._triangle(diagonal, -1)

    def _triangle(self, diagonal: Any, side: int) -> Self:
        def keep(x: Node, limit: Node) -> Node:
            distance = ops.positions(x.shape, -1) - ops.positions(x.shape, -2) - limit
            return ops.where(ops.less_equal(side * distance, 0), x, 0)

        return self._apply(keep, self, Core(diagonal, dtypes.int64))


def _positions(x: Node, axis: int) -> Node:
    return ops.positions(x.shape, axis)


def _pieces(first: Any, others: Sequence[Any], dim: int) -> tuple[list[Any], int]:
    if isinstance(first, Core):
        return [first, *others], dim
    if not first:
        raise InputError("there is nothing to join")
    return list(first), others[0] if others else dim
