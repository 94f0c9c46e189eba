"""Det."""

from tensorkiln import ops
from tensorkiln.frontend.onnx.operators.common import check_float, check_rank
from tensorkiln.frontend.onnx.operators.expectations import shaped
from tensorkiln.frontend.onnx.operators.registry import converts
from tensorkiln.graph import Node


@converts("Det")
def determinant(x: Node) -> Node:
    check_float(x)
    check_rank(x, at_least=2)
    return ops.determinant(shaped(x, (*x.shape[:-1], x.shape[-2]), "a stack of square matrices"))
