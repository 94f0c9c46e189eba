"""Follows the order of a tensor's axes in memory from one node to the next."""

from collections.abc import Sequence

from tensorkiln import ops
from tensorkiln.graph import Graph, Layout, Node, reshape_groups
from tensorkiln.symbolic import Shape

Order = tuple[int, ...]


def _reshaped(order: Order, old: Shape, new: Shape) -> Order | None:
    """The order under which the same memory has the new shape, if there is one."""
    waiting = [axis for axis in order if old[axis] != 1]
    groups = reshape_groups(old, new)
    if waiting == sorted(waiting):
        return tuple(range(len(new)))
    result = [axis for axis, size in enumerate(new) if size == 1]
    for mine, theirs in sorted(groups, key=lambda g: waiting.index(g[0][0]) if g[0] else -1):
        if waiting[: len(mine)] != mine:
            return None
        waiting = waiting[len(mine) :]
        result += theirs
    return tuple(result)


def _nearest(order: Order, old: Shape, new: Shape) -> Order:
    """Where a reshape must move elements, the innermost axis can still stay so."""
    runs = sorted(reshape_groups(old, new), key=lambda g: max(map(order.index, g[0]), default=-1))
    ones = (axis for axis, size in enumerate(new) if size == 1)
    return (*ones, *(axis for _, theirs in runs for axis in theirs))


def is_alias(node: Node) -> bool:
    """Whether the node may be its operand's memory under another name."""
    return node.op in (ops.RESHAPE, ops.TRANSPOSE)


def order_before(alias: Node, order: Order) -> Order | None:
    """The order that an alias's operand needs for the alias to have `order`."""
    if alias.op is ops.TRANSPOSE:
        return tuple(alias.attrs["order"][axis] for axis in order)
    return _reshaped(order, alias.shape, alias.inputs[0].shape)


def natural_layouts(graph: Graph, pinned: dict[Node, Layout]) -> dict[Node, Layout]:
    """For each node, the layout that it can be stored in without shuffling its operand."""
    layouts: dict[Node, Layout] = {}
    depths: dict[Node, int] = {}
    for node in graph.nodes:
        depths[node] = 1 + max(map(depths.__getitem__, node.inputs), default=0)
        # Of several operands the latest is followed, since fusion will compute it on the spot.
        whole = [x for x in node.inputs if x.op is not ops.BROADCAST]
        leader = max(whole or node.inputs, key=depths.__getitem__, default=None)
        order = leader and _order_after(node, layouts[leader].order)
        if node.op is ops.GATHER and [index.rank for index in node.inputs[1:]] == [1]:
            order = layouts[node.inputs[0]].order  # it only resamples one axis
        natural = Layout(tuple(order or range(node.rank)))
        pin = pinned.get(node, natural)
        # A reduction walks its operand in this order, so its axes of size 1 must keep their places.
        is_free = node.op is ops.REDUCE and pin.agrees_with(natural, node.shape)
        layouts[node] = natural if is_free else pin
    return layouts


def _order_after(node: Node, order: Order) -> Sequence[int] | None:
    if node.op.kind == "window":
        return Layout.channels_last(node.rank).order
    if node.op is ops.TRANSPOSE:
        return [node.attrs["order"].index(axis) for axis in order]
    if node.op is ops.RESHAPE:
        old, new = node.inputs[0].shape, node.shape
        return _reshaped(order, old, new) or _nearest(order, old, new)
    return None if node.op.kind == "product" or node.op is ops.GATHER else order
