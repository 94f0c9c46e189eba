"""One step of each optimizer in `ai.onnx.preview.training`."""

from collections.abc import Callable, Sequence
from typing import Literal

from tensorkiln import ops
from tensorkiln.frontend.onnx.operators.common import as_scalar
from tensorkiln.frontend.onnx.operators.registry import converts
from tensorkiln.graph import Node
from tensorkiln.ops.type_rules import check


def _update_each(
    step: Callable[..., Sequence[Node]],
    rate: Node,
    count: Node,
    tensors: Sequence[Node],
    kinds: int,
) -> list[Node]:
    """Operands come as all the weights, all the gradients and so on, and results likewise."""
    weights, left_over = divmod(len(tensors), kinds)
    check(weights > 0 and not left_over, f"it needs {kinds} tensors for each that it updates")
    updates = []
    for k in range(weights):
        scalars = (ops.cast(as_scalar(each), tensors[k].dtype) for each in (rate, count))
        updates.append(step(*scalars, *tensors[k::weights]))
    return [result for kind in zip(*updates, strict=True) for result in kind]


@converts("ai.onnx.preview.training.Momentum")
def momentum(
    rate: Node,
    count: Node,
    *tensors: Node,
    alpha: float,
    beta: float,
    mode: Literal["standard", "nesterov"],
    norm_coefficient: float,
) -> Sequence[Node]:
    def step(rate: Node, count: Node, x: Node, gradient: Node, velocity: Node) -> Sequence[Node]:
        gradient = norm_coefficient * x + gradient
        velocity = alpha * velocity + ops.where(ops.less(0, count), beta * gradient, gradient)
        direction = gradient + alpha * velocity if mode == "nesterov" else velocity
        return x - rate * direction, velocity

    return _update_each(step, rate, count, tensors, 3)


@converts("ai.onnx.preview.training.Adagrad")
def adagrad(
    rate: Node,
    count: Node,
    *tensors: Node,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> Sequence[Node]:
    def step(rate: Node, count: Node, x: Node, gradient: Node, squares: Node) -> Sequence[Node]:
        gradient = norm_coefficient * x + gradient
        squares = squares + gradient * gradient
        rate = rate / (1 + count * decay_factor)
        return x - rate * gradient / (ops.sqrt(squares) + epsilon), squares

    return _update_each(step, rate, count, tensors, 3)


@converts("ai.onnx.preview.training.Adam")
def adam(
    rate: Node,
    count: Node,
    *tensors: Node,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> Sequence[Node]:
    def step(
        rate: Node, count: Node, x: Node, gradient: Node, mean: Node, squares: Node
    ) -> Sequence[Node]:
        gradient = norm_coefficient * x + gradient
        mean = alpha * mean + (1 - alpha) * gradient
        squares = beta * squares + (1 - beta) * gradient * gradient
        unbiased = rate * ops.sqrt(1 - ops.power(beta, count)) / (1 - ops.power(alpha, count))
        rate = ops.where(ops.less(0, count), unbiased, rate)
        x = x - rate * mean / (ops.sqrt(squares) + epsilon)
        return (1 - norm_coefficient_post) * x, mean, squares

    return _update_each(step, rate, count, tensors, 4)
