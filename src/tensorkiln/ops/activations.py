"""The activation functions that ONNX models and Tensors share."""

from tensorkiln.graph import Node
from tensorkiln.ops import elementwise as ew
from tensorkiln.ops.composites import clip, sigmoid
from tensorkiln.ops.reductions import reduce

SELU_ALPHA, SELU_GAMMA = 1.6732631921768188, 1.0507010221481323


def leaky_relu(x: Node, alpha: float) -> Node:
    return ew.where(ew.less_equal(x, 0), alpha * x, x)


def elu(x: Node, alpha: float) -> Node:
    return ew.where(ew.less_equal(x, 0), alpha * ew.expm1(x), x)


def selu(x: Node, alpha: float = SELU_ALPHA, gamma: float = SELU_GAMMA) -> Node:
    return gamma * elu(x, alpha)


def celu(x: Node, alpha: float) -> Node:
    return ew.where(ew.less(x, 0), alpha * ew.expm1(x / alpha), x)


def hard_sigmoid(x: Node, alpha: float, beta: float) -> Node:
    return clip(alpha * x + beta, 0, 1)


def swish(x: Node, alpha: float = 1) -> Node:
    return x * sigmoid(x if alpha == 1 else alpha * x)


def hard_swish(x: Node) -> Node:
    return x * hard_sigmoid(x, 1 / 6, 0.5)


def softsign(x: Node) -> Node:
    return x / (1 + ew.absolute(x))


def softplus(x: Node) -> Node:
    """`log(1 + exp(x))`, in a form that doesn't overflow."""
    return ew.maximum(x, 0) + ew.log1p(ew.exp(-ew.absolute(x)))


def mish(x: Node) -> Node:
    return x * ew.tanh(softplus(x))


def log_softmax(x: Node, axis: int) -> Node:
    """The peak's own term, exactly 1, is kept out of the sum: it would swamp the tiny ones."""
    shifted = x - reduce(x, "maximum", [axis])
    is_peak = ew.equal(shifted, 0)
    ties = reduce(ew.cast(is_peak, x.dtype), "add", [axis]) - 1
    others = reduce(ew.where(is_peak, 0, ew.exp(shifted)), "add", [axis])
    return shifted - ew.log1p(ties + others)
