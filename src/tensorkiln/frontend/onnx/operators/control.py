"""Operators that pass values on."""

from collections.abc import Sequence

from tensorkiln import dtypes, ops
from tensorkiln.errors import UnsupportedError
from tensorkiln.frontend.onnx.operators import static
from tensorkiln.frontend.onnx.operators.registry import converts
from tensorkiln.frontend.onnx.values import Value
from tensorkiln.graph import Node


@converts("Identity")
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
    x: Node, ratio: Node | None = None, training: Node | None = None, *, seed: int = 0
) -> Sequence[Node]:
    is_training = training is not None and static.scalar(training, "Dropout's training_mode")
    if is_training and (ratio is None or static.scalar(ratio, "Dropout's ratio")):
        raise UnsupportedError("Dropout in training mode")
    return x, ops.full(x.shape, True, dtypes.bool_)
