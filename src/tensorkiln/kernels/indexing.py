"""Views as maps between indices. They cost nothing but arithmetic, most of which cancels."""

from collections.abc import Sequence

from tensorkiln import ops
from tensorkiln.graph import Node, flatten, reshape_groups, unflatten
from tensorkiln.loops import Builder
from tensorkiln.symbolic import Dim, Shape, bounds, cancel_remainders, may_stretch, minimum

Index = tuple[Dim, ...]

# A reshape repeats its position in every index, so where nothing cancels, a chain of them makes
# formulas grow exponentially. A position with more characters than this is computed and named.
LONGEST_POSITION = 2000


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
    if len(str(position)) > LONGEST_POSITION:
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


def view_index(b: Builder, view: Node, index: Index) -> Index:
    """Where a reshape or a transpose shows the element that its operand has at `index`."""
    if view.op is ops.RESHAPE:
        return reshape_index(b, index, view.inputs[0].shape, view.shape)
    return tuple(index[axis] for axis in view.attrs["order"])
