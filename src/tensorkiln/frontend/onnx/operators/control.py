"""Operators that pass values on."""

from collections.abc import Sequence

from tensorkiln import dtypes, ops
from tensorkiln.frontend.onnx.operators import dynamic
from tensorkiln.frontend.onnx.operators.common import as_scalar
from tensorkiln.frontend.onnx.operators.randomness import drop_at_random
from tensorkiln.frontend.onnx.operators.registry import converts
from tensorkiln.frontend.onnx.values import Value
from tensorkiln.graph import Node


@converts("Identity")
@converts("MemcpyFromHost")  # ONNX Runtime leaves these two in a model that it optimizes for a GPU
@converts("MemcpyToHost")
def identity(x: Value) -> Value:
    return x


@converts("Dropout")
def dropout_by_attribute(x: Node, *, ratio: float = 0.5) -> Sequence[Node]:
    return x, ops.full(x.shape, 1, x.dtype)


@converts("Dropout", since=10)
def dropout_with_bool_mask(x: Node, *, ratio: float = 0.5) -> Sequence[Node]:
    return dropout(x)


@converts("Dropout", since=12)
def dropout(
    x: Node, ratio: Node | None = None, training: Node | None = None, *, seed: int | None = None
) -> Sequence[Node]:
    if training is None or ops.uniform_value(training) == 0:
        return x, ops.full(x.shape, True, dtypes.bool_)
    ratio = ops.constant(0.5, x.dtype) if ratio is None else as_scalar(ratio)
    ratio = ops.where(as_scalar(training), ratio, 0)  # which keeps every element as it is
    is_valid = ops.bit_and(ops.less_equal(0, ratio), ops.less(ratio, 1))
    ratio = dynamic.checked(ratio, is_valid, "the ratio must be at least 0, and below 1")
    return drop_at_random(x, ratio, seed)
