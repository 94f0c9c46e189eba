"""Indices, and views as maps between them. Views cost only arithmetic, most of which cancels."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from tensorkiln import dtypes, ops
from tensorkiln.graph import Node, flatten, reshape_groups, unflatten
from tensorkiln.loops import Builder, Value
from tensorkiln.symbolic import Dim, Shape, bounds, cancel_remainders, hint, may_stretch, minimum

Index = tuple[Dim, ...]

# A reshape repeats its position in every index, so where nothing cancels, a chain of them makes
# formulas grow exponentially. A position with more characters than this is computed and named.
MAX_POSITION_LENGTH = 2000


def as_index(rank: int, positions: dict[int, Dim]) -> Index:
    return tuple(positions.get(axis, 0) for axis in range(rank))


def split(b: Builder, position: Dim, shape: Sequence[Dim]) -> Shape:
    """The index at a row-major position, as symbols that know their limits."""
    axes = zip(unflatten(position, shape), shape, strict=True)
    return tuple(i if isinstance(i, int) else b.let("i", i, limit=size) for i, size in axes)


@contextmanager
def nest(b: Builder, shape: Sequence[Dim]) -> Iterator[Shape]:
    """Loop over every index of `shape`."""
    if not shape:
        yield ()
        return
    with b.range(shape[0]) as first, nest(b, shape[1:]) as rest:
        yield (first, *rest)


def is_inside(b: Builder, index: Sequence[Dim], shape: Shape, doubted: Sequence[bool]) -> Value:
    """Whether an index is in range along the axes that are in doubt."""
    inside = b.constant(True, dtypes.bool_)
    for i, size, is_doubted in zip(index, shape, doubted, strict=True):
        if is_doubted:
            position, limit = (b.bitcast(b.index(n), dtypes.uint64) for n in (i, size))
            inside &= position < limit  # a negative position is a huge one now
    return inside


def reshape_index(b: Builder, index: Sequence[Dim], old: Shape, new: Shape) -> Index:
    result: list[Dim] = [0] * len(new)
    for mine, theirs in reshape_groups(old, new):
        position = _tidied(b, flatten([index[a] for a in mine], [old[a] for a in mine]))
        for axis, i in zip(theirs, unflatten(position, [new[a] for a in theirs]), strict=True):
            result[axis] = i
    return tuple(result)


def _tidied(b: Builder, position: Dim) -> Dim:
    """Remainders may only cancel if no negative term is left over.

    `m*(p % n) + p // n` would become `m*p - (m*n - 1)*(p // n)`, whose terms are `m` times larger
    than the position itself. A few reshapes later they would overflow.
    """
    joined = cancel_remainders(position)
    position = joined if bounds(joined)[0] >= 0 else position
    if len(str(position)) > MAX_POSITION_LENGTH:
        return b.let("position", position, low=bounds(position)[0])
    return position


def source_index(b: Builder, view: Node, index: Index) -> Index:
    """Which element of its operand a view shows at `index`."""
    (source,) = view.inputs
    if view.op is ops.RESHAPE:
        return reshape_index(b, index, view.shape, source.shape)
    if view.op is ops.TRANSPOSE:
        return tuple(index[view.attrs["order"].index(axis)] for axis in range(view.rank))
    if view.op is ops.SLICE:
        axes = zip(view.attrs["starts"], view.attrs["steps"], index, strict=True)
        return tuple(start + step * i for start, step, i in axes)
    return tuple(map(_unstretched, index, source.shape, view.shape))


def _unstretched(i: Dim, size: Dim, target: Dim) -> Dim:
    """A size that is only known at run time may turn out to be 1, and then the step is 0."""
    if size == 1:
        return 0
    return i * minimum(size - 1, 1) if may_stretch(size, target) else i


def counted_axis(node: Node) -> int | None:
    """The axis, if each element is simply its own position along one."""
    spread = node.inputs[0] if node.op is ops.BROADCAST else node
    source = spread.inputs[0] if spread.op is ops.RESHAPE else spread
    long = [axis for axis, size in enumerate(spread.shape) if size != 1]
    if source.op is ops.CONSTANT and len(long) == 1 and dtypes.is_integer(node.dtype):
        counts = np.array_equal(source.attrs["value"].ravel(), np.arange(hint(source.size)))
    else:
        counts = source.op is ops.IOTA and len(long) == 1
    return long[0] if counts and spread.shape[long[0]] == node.shape[long[0]] else None


def view_index(b: Builder, view: Node, index: Index) -> Index:
    """Where a reshape or a transpose shows the element that its operand has at `index`."""
    if view.op is ops.RESHAPE:
        return reshape_index(b, index, view.inputs[0].shape, view.shape)
    return tuple(index[axis] for axis in view.attrs["order"])
