"""Which axes an operator carries from its operands to its result.

An axis is *carried* if position `i` of the result is made from position `i` of the operand alone,
and in the same way for every `i`. A matmul carries the rows of its left operand, and a reduction
the axes that it keeps. An operator that isn't known here carries nothing, which is always safe.
"""

import operator
from collections.abc import Callable, Iterable, Sequence

from tensorkiln import dtypes, ops
from tensorkiln.graph import Node
from tensorkiln.symbolic import Dim, Shape

AxisMap = dict[int, int]  # from an operand's axis to the result's


def carried_axes(
    node: Node, shape_of: Callable[[Node], Shape], counts_along: Callable[[Node], int | None]
) -> Sequence[AxisMap | None]:
    """A map for each operand, or None for one that adds nothing to what the others' maps say.

    `counts_along(x)` is the axis, if any, along which `x` holds 0, 1, 2 and so on.
    """
    op, attrs, axes = node.op, node.attrs, range(node.rank)
    if op is ops.ROWWISE:
        return [None, _same([0])]
    if op is ops.MAY_ALIAS:
        return [_same(axes), None]
    if op.kind == "elementwise" or op in (ops.REQUIRE, ops.DETACH):
        return [_same(axes)] * len(node.inputs)
    if op is ops.TRANSPOSE:
        return [{old: new for new, old in enumerate(attrs["order"])}]
    if op is ops.RESHAPE:
        return [_unmoved(shape_of(node.inputs[0]), shape_of(node))]
    if op in (ops.BROADCAST, ops.SLICE, ops.PAD):
        sizes = zip(axes, shape_of(node.inputs[0]), shape_of(node), strict=True)
        steps = attrs.get("steps", (1,) * node.rank)
        return [_same(axis for axis, old, new in sizes if old == new and steps[axis] == 1)]
    if op in (ops.CONCAT, ops.SCAN, ops.SOFTMAX, ops.ARGSORT, ops.REDUCE):
        along = attrs["axes"] if op is ops.REDUCE else (attrs["axis"],)
        return [_same(axis for axis in axes if axis not in along)] * len(node.inputs)
    if op in (ops.ROUND_BLOCKS, ops.FIND_LEAVES):
        return [_same(axes[:-1]), {}, {}][: len(node.inputs)]
    if op is ops.MATMUL:
        return [_same(axes[:-1]), _right_factor(node.inputs[1], node)]
    if op is ops.ATTENTION:
        (_, keys, values, *others), left = node.inputs, _same(axes[:-1])
        rest = (left if x.rank == node.rank else _same(axes[:-2]) for x in others)
        return [left, _same(range(keys.rank - 2)), _right_factor(values, node), *rest]
    if op in (ops.CONV, ops.POOL):
        return [_same([0]), {}] if op is ops.CONV else [_same([0, 1])]
    if op in (ops.GATHER, ops.SCATTER):
        return _indexing(node, shape_of, counts_along)
    return [{}] * len(node.inputs)


def _same(axes: Iterable[int]) -> AxisMap:
    return {axis: axis for axis in axes}


def _right_factor(factor: Node, product: Node) -> AxisMap:
    return _same(range(factor.rank - 2)) | {factor.rank - 1: product.rank - 1}


def _unmoved(old: Shape, new: Shape) -> AxisMap:
    """A reshape keeps an axis that has the same size, and as many elements before it."""
    places = {place: axis for axis, place in enumerate(zip(leading(new), new, strict=True))}
    found = enumerate(zip(leading(old), old, strict=True))
    return {axis: places[place] for axis, place in found if place in places and place[1] != 1}


def leading(shape: Shape) -> list[Dim]:
    """For each axis, the product of the sizes before it."""
    products: list[Dim] = [1]
    for size in shape[:-1]:
        products.append(products[-1] * size)
    return products[: len(shape)]


def formula(
    node: Node, index: Shape, shape_of: Callable[[Node], Shape], depth: int = 12
) -> Dim | None:
    """The element at an index, if the tensor is sums and products of positions and sizes."""
    if node.dtype != dtypes.int64 or depth == 0:
        return None
    if node.op is ops.IOTA:
        return index[0]
    if node.size == 1 and (value := ops.known(node)) is not None:
        number: Dim = value.item()
        return number
    if (inner := operand_index(node, index, shape_of)) is not None:
        return formula(node.inputs[0], inner, shape_of, depth - 1)
    if combine := {"add": operator.add, "sub": operator.sub, "mul": operator.mul}.get(node.op.name):
        a, b = (formula(x, index, shape_of, depth - 1) for x in node.inputs)
        if a is not None and b is not None:
            result: Dim = combine(a, b)
            return result
    return None


def operand_index(view: Node, index: Shape, shape_of: Callable[[Node], Shape]) -> Shape | None:
    """The element that a view shows, if it only adds and stretches axes of size 1."""
    if view.op not in (ops.BROADCAST, ops.RESHAPE):
        return None
    [axes], sizes = carried_axes(view, shape_of, lambda _: None), shape_of(view.inputs[0])
    if axes is None or not all(size == 1 or n in axes for n, size in enumerate(sizes)):
        return None
    return tuple(index[axes[n]] if n in axes else 0 for n in range(len(sizes)))


def _indexing(
    node: Node, shape_of: Callable[[Node], Shape], counts_along: Callable[[Node], int | None]
) -> list[AxisMap | None]:
    """In `x[arange(n), j]`, the first axis of `x` is indexed, and is carried all the same."""
    data, first = node.inputs[0], node.attrs["axis"]
    indices: Sequence[Node] = node.inputs[1 if node.op is ops.GATHER else 2 :]
    end, span = first + len(indices), indices[0].rank
    to_picked = _same(range(first))
    to_picked |= {axis: axis - end + first + span for axis in range(end, data.rank)}
    for axis, index in enumerate(indices, first):
        along = counts_along(index)
        is_whole = along is not None and shape_of(index)[along] == shape_of(data)[axis]
        if along is not None and is_whole and first + along not in to_picked.values():
            to_picked[axis] = first + along
    from_index = {axis: first + axis for axis in range(span)}
    maps: list[AxisMap | None] = [to_picked]
    if node.op is ops.SCATTER:
        to_data = {picked: axis for axis, picked in to_picked.items()}
        from_index = {axis: to_data[at] for axis, at in from_index.items() if at in to_data}
        maps = [_same(to_picked), to_data]
    return maps + [None if axis in to_picked else from_index for axis in range(first, end)]
