"""Matrix products, and the dtype in which they and convolutions sum."""

import numpy as np

from tensorkiln.dtypes import Array, DType
from tensorkiln.graph import Node, Op, Type
from tensorkiln.ops.movement import broadcast_shapes, broadcast_to, squeeze, unsqueeze
from tensorkiln.ops.reductions import check_combiner, widened
from tensorkiln.ops.type_rules import Inferred, check, check_same_dtype, require_same_shape
from tensorkiln.symbolic import Condition, Shape, format_shape, require_equal


def product_shape(a: Shape, b: Shape) -> tuple[Shape, list[Condition]]:
    shapes = f"{format_shape(a)} and {format_shape(b)}"
    check(len(a) >= 2 and len(b) in (2, len(a)), f"can't multiply {shapes}")
    needs = require_equal(a[-1], b[-2], f"the inner sizes of {shapes} must match")
    if len(b) > 2:
        needs += require_same_shape(a[:-2], b[:-2], f"the batch sizes of {shapes} must match")
    return (*a[:-1], b[-1]), needs


def accumulated(x: Node, weights: Node, accumulator: DType | None) -> DType:
    """The dtype of a contraction's sums. With an `accumulator`, `x` may be of a narrower one."""
    if accumulator is None:
        check_same_dtype(x, weights)
    else:
        is_exact = np.can_cast(x.dtype, accumulator) and weights.dtype == accumulator
        check(is_exact, f"{x.dtype} times {weights.dtype} can't be summed in {accumulator}")
    check_combiner("add", weights.dtype)
    return weights.dtype


def _infer_matmul(a: Node, b: Node, *, accumulator: DType | None = None) -> Inferred:
    dtype = accumulated(a, b, accumulator)
    shape, needs = product_shape(a.shape, b.shape)
    return Type(dtype, shape), needs


def _evaluate_matmul(a: Array, b: Array, *, accumulator: DType | None = None) -> Array:
    return np.asarray(widened(a.astype(b.dtype, copy=False)) @ widened(b), b.dtype)


MATMUL = Op("matmul", "product", _infer_matmul, _evaluate_matmul)
"""The right operand is one matrix, or has a matrix for each of the left one's."""


def matmul(a: Node, b: Node) -> Node:
    """NumPy's `a @ b`."""
    check(a.rank > 0 and b.rank > 0, "can't multiply a scalar as a matrix")
    if b.rank == 1:
        return squeeze(matmul(a, unsqueeze(b, [1])), [-1])
    if a.rank == 1:
        return squeeze(matmul(unsqueeze(a, [0]), b), [-2])
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if all(size == 1 for size in b.shape[:-2]):
        b = squeeze(b, range(b.rank - 2))
    else:
        b = broadcast_to(b, batch + b.shape[-2:])
    return MATMUL(broadcast_to(a, batch + a.shape[-2:]), b)
