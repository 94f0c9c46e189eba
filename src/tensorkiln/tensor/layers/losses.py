"""Losses. Each is a method of the prediction, and takes the target."""

from collections.abc import Callable
from typing import Literal, Self

from tensorkiln import dtypes, ops
from tensorkiln.graph import Node
from tensorkiln.ops import activations
from tensorkiln.ops.type_rules import check, require_same_shape
from tensorkiln.tensor.layers.activations import log_softmax
from tensorkiln.tensor.layers.base import Base, per_channel

Reduction = Literal["mean", "sum", "none"]

LOWEST_LOG = -100  # keeps the loss of a prediction that is certain and wrong finite, as in PyTorch


def _reduced(losses: Node, reduction: Reduction, shares: Node | None = None) -> Node:
    """A mean divides by the sum of the `shares`, if there are any."""
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    if reduction == "none":
        return losses
    total = ops.reduce(losses, "add", range(losses.rank), keepdims=False)
    if reduction == "sum":
        return total
    return total / (
        ops.dims(losses.size, total.dtype) if shares is None else _reduced(shares, "sum")
    )


def _shaped(target: Node, like: Node) -> Node:
    """Broadcasting a column of predictions against a row of targets would be a silent mistake."""
    reason = f"the target, {target.type}, must have the shape of {like.type}"
    needs = require_same_shape(target.shape, like.shape, reason)
    return ops.reshape(ops.requiring(target, needs), like.shape)


def _likelihood_loss(
    logs: Node,
    weight: Node | None,
    target: Node,
    *,
    axis: int,
    ignored: int,
    smoothing: float,
    reduction: Reduction,
) -> Node:
    """`logs` are log-probabilities along `axis`. The target holds classes, or probabilities."""
    check(0 <= smoothing <= 1, f"label_smoothing must be from 0 to 1, not {smoothing}")
    axis = ops.normalize_axis(axis, logs.rank)
    weighted = logs if weight is None else logs * per_channel(weight, logs, axis)
    any_class = -ops.mean(weighted, [axis], keepdims=False)

    def smoothed(losses: Node) -> Node:
        return (1 - smoothing) * losses + smoothing * any_class if smoothing else losses

    if dtypes.is_float(target.dtype):
        chances = _shaped(ops.cast(target, logs.dtype), logs)
        losses = -ops.reduce(weighted * chances, "add", [axis], keepdims=False)
        return _reduced(smoothed(losses), reduction)

    target = _shaped(ops.cast(target, dtypes.int64), any_class)
    is_ignored = ops.equal(target, ignored)
    # A negative class is a mistake, and must not count from the end.
    classes = ops.where(ops.less(target, 0), target - ops.dims(logs.shape[axis]), target)
    classes = ops.where(is_ignored, 0, classes)
    index = [ops.positions(classes.shape, each) for each in range(classes.rank)]
    picked = ops.gather(weighted, [*index[:axis], classes, *index[axis:]])
    shares = ops.constant(1, logs.dtype) if weight is None else ops.gather(weight, [classes])
    losses = ops.where(is_ignored, 0, smoothed(-picked))
    return _reduced(losses, reduction, ops.where(is_ignored, 0, shares))


def _floored_log(x: Node) -> Node:
    is_zero = ops.equal(x, 0)
    return ops.where(
        is_zero, LOWEST_LOG, ops.maximum(ops.log(ops.where(is_zero, 1, x)), LOWEST_LOG)
    )


def _huber(error: Node, delta: float) -> Node:
    size = ops.absolute(error)
    return ops.where(ops.less(size, delta), 0.5 * error * error, delta * (size - 0.5 * delta))


class Losses(Base):
    def cross_entropy(
        self,
        target: Self,
        weight: Self | None = None,
        *,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
        label_smoothing: float = 0.0,
    ) -> Self:
        """Of logits (batch, classes, ...), against class numbers or probabilities."""
        axis = min(len(self.shape) - 1, 1)
        logs = self._layer(lambda x: log_softmax(x, axis))
        return logs._likelihood(target, weight, axis, ignore_index, label_smoothing, reduction)

    def sparse_categorical_crossentropy(
        self,
        target: Self,
        ignore_index: int = -1,
        label_smoothing: float = 0.0,
        reduction: Reduction = "mean",
    ) -> Self:
        """Cross entropy with the classes on the last axis."""
        logs = self._layer(lambda x: log_softmax(x, -1))
        return logs._likelihood(target, None, -1, ignore_index, label_smoothing, reduction)

    def nll_loss(
        self,
        target: Self,
        weight: Self | None = None,
        *,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
    ) -> Self:
        """Of log-probabilities (batch, classes, ...), against class numbers."""
        axis = min(len(self.shape) - 1, 1)
        return self._likelihood(target, weight, axis, ignore_index, 0, reduction)

    def mse_loss(self, target: Self, reduction: Reduction = "mean") -> Self:
        return self._pairwise(lambda x, y: (x - y) * (x - y), target, reduction)

    def l1_loss(self, target: Self, reduction: Reduction = "mean") -> Self:
        return self._pairwise(lambda x, y: ops.absolute(x - y), target, reduction)

    def huber_loss(self, target: Self, reduction: Reduction = "mean", delta: float = 1.0) -> Self:
        return self._pairwise(lambda x, y: _huber(x - y, delta), target, reduction)

    def smooth_l1_loss(self, target: Self, reduction: Reduction = "mean", beta: float = 1) -> Self:
        if beta == 0:
            return self.l1_loss(target, reduction)
        return self._pairwise(lambda x, y: _huber(x - y, beta) / beta, target, reduction)

    def binary_cross_entropy(self, target: Self, reduction: Reduction = "mean") -> Self:
        """Of probabilities."""
        return self._pairwise(
            lambda x, y: -(y * _floored_log(x) + (1 - y) * _floored_log(1 - x)), target, reduction
        )

    def binary_cross_entropy_with_logits(
        self, target: Self, reduction: Reduction = "mean", pos_weight: Self | None = None
    ) -> Self:
        def build(x: Node, y: Node, weight: Node | None) -> Node:
            y = _shaped(y, x)
            positive = y if weight is None else y * ops.broadcast_to(weight, x.shape)
            losses = positive * activations.softplus(-x) + (1 - y) * activations.softplus(x)
            return _reduced(losses, reduction)

        return self._layer(build, target, pos_weight)

    binary_crossentropy = binary_cross_entropy
    binary_crossentropy_logits = binary_cross_entropy_with_logits

    def _pairwise(
        self, loss: Callable[[Node, Node], Node], target: Self, reduction: Reduction
    ) -> Self:
        return self._layer(lambda x, y: _reduced(loss(x, _shaped(y, x)), reduction), target)

    def _likelihood(
        self,
        target: Self,
        weight: Self | None,
        axis: int,
        ignored: int,
        smoothing: float,
        reduction: Reduction,
    ) -> Self:
        def build(*nodes: Node) -> Node:
            return _likelihood_loss(
                *nodes, axis=axis, ignored=ignored, smoothing=smoothing, reduction=reduction
            )

        return self._layer(build, weight, raw=[target])
