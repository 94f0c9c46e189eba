"""Matrix products and determinants."""

from tensorkiln import ops
from tensorkiln.frontend.onnx.operators.common import (
    as_float,
    check_float,
    check_rank,
    like,
    shaped,
)
from tensorkiln.frontend.onnx.operators.registry import converts
from tensorkiln.graph import Node
from tensorkiln.ops.type_rules import check


@converts("MatMul")
def matmul(a: Node, b: Node) -> Node:
    return ops.matmul(a, b)


@converts("Gemm")
def gemm(
    a: Node,
    b: Node,
    c: Node | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Node:
    check(b.rank == 2, "its second input must be a matrix")
    a = ops.swap_last(a) if transA and a.rank > 1 else a
    y = _scaled(ops.matmul(a, ops.swap_last(b) if transB else b), alpha)
    return y if c is None or beta == 0 else y + like(y, _scaled(c, beta))


def _scaled(x: Node, factor: float) -> Node:
    return x if factor == 1 else ops.cast(as_float(x) * factor, x.dtype)


@converts("Det")
def determinant(x: Node) -> Node:
    check_float(x)
    check_rank(x, at_least=2)
    return ops.determinant(shaped(x, (*x.shape[:-1], x.shape[-2]), "a stack of square matrices"))
