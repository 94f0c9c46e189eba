"""Activation functions, softmax and dropout."""

from typing import Any, Literal, Self, cast

from tensorkiln import dtypes, ops
from tensorkiln.graph import Node
from tensorkiln.ops import activations
from tensorkiln.tensor.layers.base import Base


def _clamped(x: Node, low: float, high: float | None = None) -> Node:
    """At a limit there is no gradient. The result alone tells where, so `x` needn't be kept."""
    y = ops.maximum(x, low) if high is None else ops.clip(x, low, high)
    inside = ops.less(low, y) if high is None else ops.bit_and(ops.less(low, y), ops.less(y, high))
    return ops.detach(y, ops.where(inside, x, 0))


class Activations(Base):
    def relu(self) -> Self:
        if dtypes.is_float(self.dtype):
            return self._layer(lambda x: _clamped(x, 0))
        return self._apply(lambda x: ops.maximum(x, 0), self)

    def relu6(self) -> Self:
        return self.hardtanh(0, 6)

    def hardtanh(self, min_val: float = -1, max_val: float = 1) -> Self:
        return self._layer(lambda x: _clamped(x, min_val, max_val))

    def leaky_relu(self, negative_slope: float = 0.01) -> Self:
        return self._layer(lambda x: activations.leaky_relu(x, negative_slope))

    def elu(self, alpha: float = 1.0) -> Self:
        return self._layer(lambda x: activations.elu(x, alpha))

    def celu(self, alpha: float = 1.0) -> Self:
        return self._layer(lambda x: activations.celu(x, alpha))

    def selu(self) -> Self:
        alpha, gamma = activations.SELU_ALPHA, activations.SELU_GAMMA
        return self._layer(lambda x: gamma * activations.elu(x, alpha))

    def gelu(self, approximate: Literal["none", "tanh"] = "none") -> Self:
        if approximate not in ("none", "tanh"):
            raise ValueError(f"approximate must be 'none' or 'tanh', not {approximate!r}")
        return self._layer(lambda x: ops.gelu(x, approximate=approximate == "tanh"))

    def quick_gelu(self) -> Self:
        return self._layer(lambda x: activations.swish(x, 1.702))

    def sigmoid(self) -> Self:
        return self._layer(ops.sigmoid)

    def logsigmoid(self) -> Self:
        return self._layer(lambda x: -activations.softplus(-x))

    def hardsigmoid(self, alpha: float = 1 / 6, beta: float = 0.5) -> Self:
        return self._layer(lambda x: activations.hard_sigmoid(x, alpha, beta))

    def silu(self) -> Self:
        return self._layer(activations.swish)

    swish = silu

    def hardswish(self) -> Self:
        return self._layer(lambda x: x * activations.hard_sigmoid(x, 1 / 6, 0.5))

    def softplus(self, beta: float = 1.0) -> Self:
        return self._layer(lambda x: activations.softplus(beta * x) / beta)

    def softsign(self) -> Self:
        return self._layer(lambda x: x / (1 + ops.absolute(x)))

    def mish(self) -> Self:
        return self._layer(lambda x: x * ops.tanh(activations.softplus(x)))

    def softmax(self, axis: int = -1, *, dim: int | None = None) -> Self:
        return self._layer(lambda x: ops.softmax(x, axis if dim is None else dim))

    def log_softmax(self, axis: int = -1, *, dim: int | None = None) -> Self:
        return self._layer(lambda x: log_softmax(x, axis if dim is None else dim))

    def dropout(self, p: float = 0.5, training: bool = True) -> Self:
        """Clears each element with probability `p`, and scales the others to keep the mean."""
        if not training or p == 0:
            return self
        return self._layer(lambda x, draws: dropped(x, draws, p), raw=[draws_for(self, self.shape)])


def log_softmax(x: Node, axis: int) -> Node:
    """Its gradient comes from the result, and doesn't go through the search for the peak."""
    y = activations.log_softmax(x, axis)
    return ops.detach(y, x - ops.reduce(ops.detach(ops.exp(y)) * x, "add", [axis]))


def draws_for(tensor: Base, shape: tuple[Any, ...]) -> Base:
    return cast(Base, cast(Any, tensor).rand(*shape))


def dropped(x: Node, draws: Node, p: float) -> Node:
    if not 0 <= p <= 1:
        raise ValueError(f"a dropout probability must be from 0 to 1, not {p}")
    return ops.where(ops.less(draws, p), 0, x * (1 / (1 - p) if p < 1 else 0))
