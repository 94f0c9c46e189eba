"""An identity that stops gradients, or sends them another way."""

from tensorkiln.graph import Node, Op
from tensorkiln.ops.type_rules import Inferred, check_same_dtype, require_same_shape


def _infer_detach(x: Node, stand_in: Node | None = None) -> Inferred:
    if stand_in is None:
        return x.type, ()
    check_same_dtype(x, stand_in)
    return x.type, require_same_shape(x.shape, stand_in.shape, "a stand-in must have its shape")


DETACH = Op("detach", "other", _infer_detach, lambda x, *_: x, lambda x, *_: x)
"""Is its first operand, which gets no gradient through it. A second operand gets that gradient."""


def detach(x: Node, stand_in: Node | None = None) -> Node:
    """`x`, with no gradient, or with that of `stand_in`, whose own values are never computed."""
    return DETACH(x) if stand_in is None else DETACH(x, stand_in)
