"""The gradients of reductions, scans and softmax."""

from collections.abc import Callable

from tensorkiln import ops
from tensorkiln.graph import Node
from tensorkiln.ops.gradients.reverse import differentiates
from tensorkiln.ops.reductions import Combiner

Spread = Callable[[Node], Node]  # gives each element the sum over the results that it is a part of


def is_zero(x: Node) -> Node:
    """As a number, so that a sum counts them."""
    return ops.cast(ops.equal(x, 0), x.dtype)


def without_zeros(x: Node) -> Node:
    return ops.where(ops.equal(x, 0), 1, x)


def through_products(x: Node, g: Node, products: Node, zeros: Node, spread: Spread) -> Node:
    """Each factor gets the product of the others, even if it is 0 and can't be divided out.

    For each result, `products` has its factors other than zeros, and `zeros` counts those.
    """
    alone, none = (spread(ops.where(ops.equal(zeros, n), g * products, 0)) for n in (1, 0))
    return ops.where(ops.equal(x, 0), alone, none / without_zeros(x))


def through_own_products(
    x: Node, g: Node, combine: Callable[[Node, Combiner], Node], spread: Spread
) -> Node:
    products, zeros = combine(without_zeros(x), "mul"), combine(is_zero(x), "add")
    return through_products(x, g, products, zeros, spread)


@differentiates(ops.REDUCE)
def reduce(node: Node, g: Node, position: int) -> Node:
    """Elements that tie for an extreme share its gradient equally."""
    (x,), axes = node.inputs, node.attrs["axes"]

    def spread(total: Node) -> Node:
        return ops.broadcast_to(total, x.shape)

    if node.attrs["combine"] == "add":
        return spread(g)
    if node.attrs["combine"] == "mul":
        return through_own_products(x, g, lambda y, combine: ops.reduce(y, combine, axes), spread)
    is_extreme = ops.cast(ops.equal(x, node), x.dtype)
    return is_extreme * (g / ops.reduce(is_extreme, "add", axes))


def latest_extremes(x: Node, running: Node, axis: int) -> Node:
    """For each running extreme, the position of the latest element that reached it."""
    reached = ops.bit_or(ops.equal(x, running), ops.is_nan(x))
    return ops.scan(ops.where(reached, ops.positions(x.shape, axis), 0), "maximum", axis)


@differentiates(ops.SCAN)
def scan(node: Node, g: Node, position: int) -> Node:
    """A running extreme belongs to the latest element that reached it."""
    (x,), axis = node.inputs, node.attrs["axis"]

    def spread(totals: Node) -> Node:
        return ops.flip(ops.scan(ops.flip(totals, axis), "add", axis), axis)

    if node.attrs["combine"] == "add":
        return spread(g)
    if node.attrs["combine"] == "mul":
        return through_own_products(x, g, lambda y, combine: ops.scan(y, combine, axis), spread)
    index = [ops.positions(x.shape, each) for each in range(x.rank)]
    index[axis] = latest_extremes(x, node, axis)
    return ops.scatter(ops.full(x.shape, 0, x.dtype), index, g, combine="add")


@differentiates(ops.SOFTMAX)
def softmax(node: Node, g: Node, position: int) -> Node:
    return node * (g - ops.reduce(g * node, "add", [node.attrs["axis"]]))
