"""How a tensor lies in memory. A layout belongs to a buffer: the logical axes never change."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tensorkiln.dtypes import Array, DType
from tensorkiln.symbolic import Dim, Shape, ceil_div, maximum, product


class Panels(NamedTuple):
    """Cuts an axis into pieces of `width`. The position within a piece varies fastest of all.

    With an `interleave`, that many neighbours along the axis `summed` lie together even there, so
    that they share a vector's lane. They must divide that axis.
    """

    axis: int
    width: int
    summed: int = 0
    interleave: int = 1


class Capacity(NamedTuple):
    """An axis may have space for `length` elements, of which `filled` are there already."""

    axis: int
    length: Dim
    filled: Dim


@dataclass(frozen=True)
class Layout:
    """`order` lists the axes from the outermost in.

    A (K, N) matrix with order (1, 0) and panels of 16 on axis 1 is stored as [N/16][K][16].
    Weights may be stored in another `dtype` that holds them exactly.
    """

    order: tuple[int, ...]
    panels: Panels | None = None
    dtype: DType | None = None
    capacity: Capacity | None = None

    @staticmethod
    def row_major(rank: int) -> "Layout":
        return Layout(tuple(range(rank)))

    @staticmethod
    def channels_last(rank: int) -> "Layout":
        return Layout((0, *range(2, rank), 1))

    def transposed(self) -> "Layout":
        """The same memory, for the tensor with its axes reversed."""
        last, panels = len(self.order) - 1, self.panels
        panels = panels and panels._replace(axis=last - panels.axis, summed=last - panels.summed)
        return replace(self, order=tuple(last - axis for axis in self.order), panels=panels)

    def stored_shape(self, shape: Shape) -> Shape:
        if self.capacity:
            axis, length, _ = self.capacity
            shape = (*shape[:axis], maximum(shape[axis], length), *shape[axis + 1 :])
        if self.panels is None:
            return tuple(shape[axis] for axis in self.order)
        cut, width, summed, interleave = self.panels
        sizes = list(shape)
        sizes[cut] = ceil_div(sizes[cut], width)
        sizes[summed] //= interleave
        return (*(sizes[axis] for axis in self.order), width, interleave)

    def offset(self, shape: Shape, index: Sequence[Dim]) -> Dim:
        """Where an element is, counted in elements."""
        outer, inner = list(index), []
        if self.panels is not None:
            cut, width, summed, interleave = self.panels
            inner = [index[cut] % width, index[summed] % interleave]
            outer[cut] //= width
            outer[summed] //= interleave
        stored = [*(outer[axis] for axis in self.order), *inner]
        return flatten(stored, self.stored_shape(shape))

    def agrees_with(self, other: "Layout", shape: Shape) -> bool:
        """Whether both put every element in the same place. Axes of size 1 make no difference."""
        mine, theirs = ([a for a in layout.order if shape[a] != 1] for layout in (self, other))
        return mine == theirs and self.panels == other.panels

    def __str__(self) -> str:
        cut = f" in panels of {self.panels.width} on axis {self.panels.axis}" if self.panels else ""
        return f"axes {self.order}{cut}" + (f", as {self.dtype}" if self.dtype else "")


def flatten(index: Sequence[Dim], shape: Sequence[Dim]) -> Dim:
    """An element's position in row-major order."""
    position: Dim = 0
    for i, size in zip(index, shape, strict=True):
        position = position * size + (0 if size == 1 else i)
    return position


def unflatten(position: Dim, shape: Sequence[Dim]) -> Shape:
    """The index of the element at a row-major position. Any will do if there are no elements."""
    index: list[Dim] = [0] * len(shape)
    axes = [axis for axis, size in enumerate(shape) if size not in (0, 1)]
    for axis in reversed(axes):
        index[axis] = position if axis == axes[0] else position % shape[axis]
        position //= shape[axis]
    return tuple(index)


def reshape_groups(a: Shape, b: Shape) -> list[tuple[list[int], list[int]]]:
    """The runs of axes that a reshape turns into each other, without those of size 1.

    From (n, 12, 64) to (n, 1, 768), they are [0] with [0], and [1, 2] with [2].
    """
    left, right = ([axis for axis, size in enumerate(shape) if size != 1] for shape in (a, b))
    groups = []
    while left or right:
        ends = {product(b[axis] for axis in right[:j]): j for j in range(len(right), 0, -1)}
        sizes = ((i, product(a[axis] for axis in left[:i])) for i in range(1, len(left) + 1))
        i, j = next(((i, ends[n]) for i, n in sizes if n in ends), (len(left), len(right)))
        groups.append((left[:i], right[:j]))
        left, right = left[i:], right[j:]
    return groups


def memory_key(value: Array) -> Hashable:
    """Equal for views of the same bytes in the same arrangement."""
    return value.ctypes.data, value.shape, value.strides, value.itemsize
