"""The gradients of scalar functions. Where a function has a corner, they are PyTorch's."""

import math
from collections.abc import Callable

from tensorkiln import ops
from tensorkiln.graph import Node
from tensorkiln.ops import SCALAR_OPS
from tensorkiln.ops.gradients.reverse import differentiates

Derivative = Callable[..., Node]  # takes the result's gradient, the result, and the operands


def _same(g: Node, *_: Node) -> Node:
    return g


def _flat(g: Node, *_: Node) -> Node:
    return ops.full(g.shape, 0, g.dtype)


def _truncate(x: Node) -> Node:
    return ops.where(ops.less(x, 0), ops.ceil(x), ops.floor(x))


def _if_larger(g: Node, a: Node, b: Node) -> Node:
    """Equal operands get half each."""
    return ops.where(ops.less(a, b), 0, ops.where(ops.equal(a, b), 0.5 * g, g))


def _power_by_base(g: Node, _: Node, base: Node, exponent: Node) -> Node:
    if (fixed := ops.uniform_value(exponent)) is not None:
        return g * (fixed * ops.power(base, fixed - 1)) if fixed else _flat(g)
    return ops.where(ops.equal(exponent, 0), 0, g * (exponent * ops.power(base, exponent - 1)))


def _power_by_exponent(g: Node, y: Node, base: Node, exponent: Node) -> Node:
    is_flat = ops.bit_and(ops.equal(base, 0), ops.less_equal(0, exponent))
    return ops.where(is_flat, 0, g * (y * ops.log(base)))


def _exp(g: Node, y: Node, _: Node) -> Node:
    """A sigmoid of -100 overflows here and is 0 all the same. So is its gradient, and not NaN."""
    return ops.where(ops.equal(g, 0), g, g * y)


# For each function, a derivative for each operand.
DERIVATIVES: dict[str, tuple[Derivative, ...]] = {
    "add": (_same, _same),
    "sub": (_same, lambda g, y, a, b: -g),
    "mul": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "div": (lambda g, y, a, b: g / b, lambda g, y, a, b: -(g * y) / b),
    "mod": (_same, lambda g, y, a, b: -g * ops.floor(a / b)),
    "rem": (_same, lambda g, y, a, b: -g * _truncate(a / b)),
    "power": (_power_by_base, _power_by_exponent),
    "neg": (lambda g, y, x: -g,),
    "absolute": (lambda g, y, x: ops.where(ops.equal(x, 0), 0, ops.where(ops.less(x, 0), -g, g)),),
    "maximum": (lambda g, y, a, b: _if_larger(g, a, b), lambda g, y, a, b: _if_larger(g, b, a)),
    "minimum": (lambda g, y, a, b: _if_larger(g, b, a), lambda g, y, a, b: _if_larger(g, a, b)),
    "floor": (_flat,),
    "ceil": (_flat,),
    "rint": (_flat,),
    "sqrt": (lambda g, y, x: g / (2 * y),),
    "exp": (_exp,),
    "expm1": (lambda g, y, x: _exp(g, y + 1, x),),
    "log": (lambda g, y, x: g / x,),
    "log1p": (lambda g, y, x: g / (1 + x),),
    "sin": (lambda g, y, x: g * ops.cos(x),),
    "cos": (lambda g, y, x: -g * ops.sin(x),),
    "atan": (lambda g, y, x: g / (1 + x * x),),
    "tanh": (lambda g, y, x: g * (1 - y * y),),
    "erf": (lambda g, y, x: g * (2 / math.sqrt(math.pi) * ops.exp(-(x * x))),),
    "cast": (_same,),
    "where": (
        _flat,
        lambda g, y, condition, a, b: ops.where(condition, g, 0),
        lambda g, y, condition, a, b: ops.where(condition, 0, g),
    ),
}


@differentiates(*(SCALAR_OPS[name] for name in DERIVATIVES))
def scalar_function(node: Node, g: Node, position: int) -> Node:
    return DERIVATIVES[node.op.name][position](g, node, *node.inputs)
