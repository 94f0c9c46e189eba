"""Pad, in all its modes."""

from collections.abc import Sequence

from tensorkiln import dtypes, ops
from tensorkiln.frontend.onnx.operators import dynamic, static
from tensorkiln.frontend.onnx.operators.common import as_scalar, distinct_axes
from tensorkiln.frontend.onnx.operators.registry import Ints, converts
from tensorkiln.graph import Node
from tensorkiln.ops.nn.padding import Mode, Pairs, repeat_border
from tensorkiln.ops.type_rules import check, check_same_dtype
from tensorkiln.symbolic import Shape


@converts("Pad")
def pad_by_attributes(x: Node, *, mode: Mode = "constant", pads: Ints, value: float = 0.0) -> Node:
    pairs = _pairs(x, pads, range(x.rank))
    return ops.pad_or_crop(x, pairs, value) if mode == "constant" else repeat_border(x, pairs, mode)


@converts("Pad", since=11)
def pad(
    x: Node,
    pads: Node,
    value: Node | None = None,
    axes: Node | None = None,
    *,
    mode: Mode = "constant",
) -> Node:
    listed = range(x.rank) if axes is None else static.integers_if_fixed(axes, "Pad's axes")
    if listed is None:
        assert axes is not None
        pads, listed = _for_every_axis(pads, axes, x.rank), range(x.rank)
    pads = pads if isinstance(pads.size, int) else ops.reshape(pads, [2 * len(listed)])
    pairs = _pairs(x, static.sizes(pads, "Pad's pads"), listed)
    if mode != "constant":
        return repeat_border(x, pairs, mode)
    if value is None or value.size == 0:
        return ops.pad_or_crop(x, pairs)
    check_same_dtype(x, value)
    if (number := ops.uniform_value(value)) is not None:
        return ops.pad_or_crop(x, pairs, number)
    is_inside = ops.pad_or_crop(ops.full(x.shape, True, dtypes.bool_), pairs)
    return ops.where(is_inside, ops.pad_or_crop(x, pairs), as_scalar(value))


def _for_every_axis(pads: Node, axes: Node, rank: int) -> Node:
    table = dynamic.axis_table(axes, rank, "the axes")
    sides = ops.reshape(dynamic.as_integers(pads, "Pad's pads"), (2, axes.size))
    return ops.concat([dynamic.spread(ops.narrow(sides, 0, k, 1), table, 0) for k in range(2)], 0)


def _pairs(x: Node, pads: Shape, axes: Sequence[int]) -> Pairs:
    """ONNX lists every axis's start and then every axis's end."""
    count = len(axes)
    check(len(pads) == 2 * count, f"{len(pads)} pads were given for {count} axes")
    listed = {
        axis: (pads[k], pads[count + k]) for k, axis in enumerate(distinct_axes(axes, x.rank))
    }
    return [listed.get(axis, (0, 0)) for axis in range(x.rank)]
