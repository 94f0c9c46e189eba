"""Activation functions, softmax among them."""

from collections.abc import Callable
from typing import Literal

from tensorkiln import ops
from tensorkiln.frontend.onnx.operators.common import as_float, check_float, like
from tensorkiln.frontend.onnx.operators.registry import converts
from tensorkiln.frontend.onnx.operators.shapes import flatten
from tensorkiln.graph import Node
from tensorkiln.ops import activations


@converts("Relu")
def relu(x: Node) -> Node:
    return ops.maximum(x, 0)


@converts("LeakyRelu")
def leaky_relu(x: Node, *, alpha: float = 0.01) -> Node:
    check_float(x)
    return activations.leaky_relu(x, alpha)


@converts("PRelu")
def parametric_relu(x: Node, slope: Node) -> Node:
    return ops.where(ops.less(x, 0), like(x, slope) * x, x)


@converts("ThresholdedRelu")
def thresholded_relu(x: Node, *, alpha: float = 1.0) -> Node:
    check_float(x)
    return ops.where(ops.less(alpha, x), x, 0)


@converts("Elu")
def elu(x: Node, *, alpha: float = 1.0) -> Node:
    return activations.elu(x, alpha)


@converts("Selu")
def selu(
    x: Node, *, alpha: float = activations.SELU_ALPHA, gamma: float = activations.SELU_GAMMA
) -> Node:
    return activations.selu(x, alpha, gamma)


@converts("Celu")
def celu(x: Node, *, alpha: float = 1.0) -> Node:
    return activations.celu(x, alpha)


@converts("Gelu")
def gelu(x: Node, *, approximate: Literal["none", "tanh"] = "none") -> Node:
    return ops.gelu(x, approximate=approximate == "tanh")


@converts("HardSigmoid")
def hard_sigmoid(x: Node, *, alpha: float = 0.2, beta: float = 0.5) -> Node:
    check_float(x)
    return activations.hard_sigmoid(x, alpha, beta)


@converts("Swish")
def swish(x: Node, *, alpha: float = 1.0) -> Node:
    return activations.swish(x, alpha)


@converts("HardSwish")
def hard_swish(x: Node) -> Node:
    check_float(x)
    return activations.hard_swish(x)


@converts("Softsign")
def softsign(x: Node) -> Node:
    check_float(x)
    return activations.softsign(x)


@converts("Shrink")
def shrink(x: Node, *, bias: float = 0.0, lambd: float = 0.5) -> Node:
    real = as_float(x)
    above = ops.where(ops.less(lambd, real), real - bias, 0)
    return ops.cast(ops.where(ops.less(real, -lambd), real + bias, above), x.dtype)


@converts("Softmax", since=13)
def softmax(x: Node, *, axis: int = -1) -> Node:
    return ops.softmax(x, axis)


@converts("LogSoftmax", since=13)
def log_softmax(x: Node, *, axis: int = -1) -> Node:
    return activations.log_softmax(x, axis)


@converts("Hardmax", since=13)
def hardmax(x: Node, *, axis: int = -1) -> Node:
    winner = ops.arg_extreme(x, "maximum", axis)
    return ops.cast(ops.equal(ops.positions(x.shape, axis), winner), x.dtype)


def _register_flattening(op_type: str, along_last: Callable[[Node], Node]) -> None:
    """Before opset 13, these worked on `axis` and all the axes after it, taken as one."""

    @converts(op_type)
    def flattening(x: Node, *, axis: int = 1) -> Node:
        if ops.normalize_axis(axis, x.rank) == x.rank - 1:
            return along_last(x)
        return ops.reshape(along_last(flatten(x, axis=axis)), x.shape)


_register_flattening("Softmax", softmax)
_register_flattening("LogSoftmax", log_softmax)
_register_flattening("Hardmax", hardmax)


# For operators that name their activation: each function, and the keywords of its parameters.
BY_NAME: dict[str, tuple[Callable[..., Node], tuple[str, ...]]] = {
    "Affine": (lambda x, alpha=1.0, beta=0.0: alpha * x + beta, ("alpha", "beta")),
    "Clip": (ops.clip, ("low", "high")),
    "Elu": (elu, ("alpha",)),
    "HardSigmoid": (hard_sigmoid, ("alpha", "beta")),
    "HardSwish": (hard_swish, ()),
    "LeakyRelu": (leaky_relu, ("alpha",)),
    "Relu": (relu, ()),
    "ScaledTanh": (lambda x, alpha=1.0, beta=1.0: alpha * ops.tanh(beta * x), ("alpha", "beta")),
    "Selu": (selu, ("alpha", "gamma")),
    "Sigmoid": (ops.sigmoid, ()),
    "Softplus": (activations.softplus, ()),
    "Softsign": (softsign, ()),
    "Tanh": (ops.tanh, ()),
    "ThresholdedRelu": (thresholded_relu, ("alpha",)),
}
