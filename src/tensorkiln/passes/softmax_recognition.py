"""Finds composites that a model has spelled out, and spells out those that are left."""

from collections.abc import Container

from tensorkiln import dtypes, ops
from tensorkiln.graph import Graph, Node, Op
from tensorkiln.ops import SCALAR_OPS
from tensorkiln.passes.rewriting import Declined, Rules, rewrite
from tensorkiln.passes.simplification import merge_repeated_views

recognizes = Rules()


def recognize_softmax(graph: Graph) -> Graph:
    return rewrite(graph, recognizes)


def decompose(graph: Graph, kept: Container[Op] = ()) -> Graph:
    """Spells out the composites, except for those that are `kept` for kernels of their own."""

    def spell_out(node: Node) -> Node | Declined:
        if node.op.decompose is None or node.op in kept:
            return Declined("it has a kernel")
        return node.op.decompose(*node.inputs, **node.attrs)

    return rewrite(graph, Rules().led_by(spell_out))


def _reduction_of(spread: Node, x: Node, combine: str) -> tuple[int, ...] | None:
    """The axes, if `spread` is that reduction of `x`, broadcast back over `x`."""
    total = spread.inputs[0] if spread.op is ops.BROADCAST else spread
    if total.op is ops.REDUCE and total.inputs[0] is x and total.attrs["combine"] == combine:
        return tuple(total.attrs["axes"])
    return None


def _as_quotient(node: Node) -> tuple[Node, Node] | None:
    """The dividend and the divisor of `a / b`, or of `a * (1 / b)` either way round."""
    if node.op.name == "div":
        return node.inputs[0], node.inputs[1]
    for dividend, factor in (node.inputs, node.inputs[::-1]):
        reciprocal = factor.inputs[0] if factor.op is ops.BROADCAST else factor
        if reciprocal.op.name == "div" and ops.uniform_value(reciprocal.inputs[0]) == 1:
            return dividend, reciprocal.inputs[1]
    return None


@recognizes(SCALAR_OPS["div"], SCALAR_OPS["mul"])
def spelled_out_softmax(node: Node) -> Node | Declined:
    """`exp(x - max(x)) / sum(...)`. Without the maximum it overflows, which softmax doesn't."""
    if (quotient := _as_quotient(node)) is None:
        return Declined("it is no quotient")
    powers, total = quotient
    axes = _reduction_of(total, powers, "add")
    if not (axes and len(axes) == 1 and dtypes.is_float(node.dtype) and powers.op.name == "exp"):
        return Declined("it doesn't divide powers by their sum along one axis")
    (shifted,) = powers.inputs
    if shifted.op.name != "sub":
        return Declined("nothing is subtracted first")
    x, peak = shifted.inputs
    if _reduction_of(peak, x, "maximum") != axes:
        return Declined("what is subtracted is not the maximum along that axis")
    return ops.softmax(x, axes[0])


@recognizes(SCALAR_OPS["exp"])
def exponential_of_log_softmax(node: Node) -> Node | Declined:
    """`exp(shifted - log(sum(exp(shifted))))` divides the powers by their sum too."""
    (logarithms,) = node.inputs
    if logarithms.op.name == "sub":
        shifted, spread = logarithms.inputs
        log = spread.inputs[0] if spread.op is ops.BROADCAST else spread
        total = log.inputs[0] if log.op.name == "log" else log
        if total is not log and total.op is ops.REDUCE and total.inputs[0].inputs == (shifted,):
            return spelled_out_softmax(total.inputs[0] / total)
    return Declined("it is not of a log-softmax")


@recognizes(ops.SOFTMAX)
def softmax_of_flattened_rows(node: Node) -> Node | Declined:
    """Old opsets flatten all the other axes first, which would hide attention. Rows stay rows."""
    (flat,) = node.inputs
    if flat.op is not ops.RESHAPE or node.rank != 2 or node.attrs["axis"] != 1:
        return Declined("it is not along the rows of a flattened matrix")
    (x,) = flat.inputs
    if x.rank <= 2 or x.shape[-1] != node.shape[-1]:
        return Declined("the reshape changes the rows")
    return ops.reshape(ops.softmax(x, -1), node.shape)


recognizes(ops.RESHAPE)(merge_repeated_views)
