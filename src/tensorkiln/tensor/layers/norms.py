"""Normalizations."""

import functools
from collections.abc import Callable
from typing import Any, Self, cast

from tensorkiln import ops
from tensorkiln.graph import Node
from tensorkiln.ops.type_rules import check, require_same_shape
from tensorkiln.symbolic import maximum, product
from tensorkiln.tensor.layers.base import Base, Sizes, as_tuple, per_channel


def _affine(x: Node, weight: Node | None, bias: Node | None) -> Node:
    x = x if weight is None else x * ops.broadcast_to(weight, x.shape)
    return x if bias is None else x + ops.broadcast_to(bias, x.shape)


def _affine_by_channel(x: Node, weight: Node | None, bias: Node | None, axis: int = 1) -> Node:
    return _affine(x, weight and per_channel(weight, x, axis), bias and per_channel(bias, x, axis))


def _ending_in(x: Node, shape: Sizes) -> tuple[Node, range]:
    """`x`, and its last axes, which must have this shape."""
    sizes = as_tuple(shape)
    axes = range(max(x.rank - len(sizes), 0), x.rank)
    reason = f"the input's shape must end in {sizes}"
    return ops.requiring(x, require_same_shape(x.shape[axes.start :], sizes, reason)), axes


def _off_channels(x: Node) -> tuple[int, ...]:
    check(x.rank >= 2, f"expected (batch, channels, ...), not {x.type}")
    return (0, *range(2, x.rank))


def _over_batch(x: Node, weight: Node | None, bias: Node | None, eps: float) -> Node:
    """`x` gets the gradient `gain * (g - mean(g) - normal * mean(g * normal))`.

    The stand-in says so with the very sums that the bias and the weight need, so they are shared.
    """
    axes = _off_channels(x)
    normal, _, gain = ops.standardize(ops.detach(x), axes, eps)
    y = _affine_by_channel(normal, weight, bias)
    scaled = x * (gain if weight is None else gain * per_channel(ops.detach(weight), x))
    share = -1 / ops.dims(product(x.shape[axis] for axis in axes), x.dtype)
    along_ones, along_normal = (
        ops.reduce(z, "add", axes) * share for z in (scaled, scaled * normal)
    )
    return ops.detach(y, y + scaled + along_ones + normal * along_normal)


def _batch_mean(x: Node) -> Node:
    return ops.mean(x, _off_channels(x))


def _batch_variance(x: Node) -> Node:
    """The estimate that is kept for later is the unbiased one."""
    offset, count = x - _batch_mean(x), product(x.shape[axis] for axis in _off_channels(x))
    check(count != 1, "training needs more than one value for each channel")
    squares = ops.reduce(offset * offset, "add", _off_channels(x))
    return squares / ops.dims(maximum(count - 1, 1), x.dtype)


class Norms(Base):
    def layernorm(self, axis: Sizes = -1, eps: float = 1e-5) -> Self:
        """Mean 0 and variance 1 along the axes."""
        return self._layer(lambda x: ops.standardize(x, as_tuple(axis), eps)[0])

    def layer_norm(
        self,
        normalized_shape: Sizes,
        weight: Self | None = None,
        bias: Self | None = None,
        eps: float = 1e-5,
    ) -> Self:
        def build(x: Node, weight: Node | None, bias: Node | None) -> Node:
            return _affine(ops.standardize(*_ending_in(x, normalized_shape), eps)[0], weight, bias)

        return self._layer(build, weight, bias)

    def rms_norm(
        self, normalized_shape: Sizes, weight: Self | None = None, eps: float = 1e-6
    ) -> Self:
        def build(x: Node, weight: Node | None) -> Node:
            return _affine(ops.divide_by_rms(*_ending_in(x, normalized_shape), eps), weight, None)

        return self._layer(build, weight)

    def group_norm(
        self,
        num_groups: int,
        weight: Self | None = None,
        bias: Self | None = None,
        eps: float = 1e-5,
    ) -> Self:
        def build(x: Node, weight: Node | None, bias: Node | None) -> Node:
            check(x.rank >= 2 and num_groups > 0, f"{x.type} can't have {num_groups} groups")
            size = x.shape[1] // num_groups * product(x.shape[2:])
            normal = ops.standardize(ops.reshape(x, (x.shape[0], num_groups, size)), [2], eps)[0]
            return _affine_by_channel(ops.reshape(normal, x.shape), weight, bias)

        return self._layer(build, weight, bias)

    def batchnorm(
        self, weight: Self | None, bias: Self | None, mean: Self, invstd: Self, axis: int = 1
    ) -> Self:
        """`(self - mean) * invstd * weight + bias`, with one of each for each place on `axis`."""

        def build(x: Node, weight: Node | None, bias: Node | None, *statistics: Node) -> Node:
            along = ops.normalize_axis(axis, x.rank)
            center, scale = (per_channel(each, x, along) for each in statistics)
            return _affine_by_channel((x - center) * scale, weight, bias, along)

        return self._layer(build, weight, bias, mean, invstd)

    def batch_norm(
        self,
        running_mean: Self | None,
        running_var: Self | None,
        weight: Self | None = None,
        bias: Self | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Self:
        """In training it uses the batch's own statistics, and updates the running ones in place."""
        if not training:
            if running_mean is None or running_var is None:
                raise ValueError("running_mean and running_var are needed, unless training")
            invstd = running_var._layer(lambda variance: 1 / ops.sqrt(variance + eps))
            return self.batchnorm(weight, bias, running_mean, invstd)

        def moved(statistic: Callable[[Node], Node], running: Node, x: Node) -> Node:
            current = ops.reshape(statistic(ops.cast(x, running.dtype)), running.shape)
            return (1 - momentum) * running + momentum * current

        result = self._layer(functools.partial(_over_batch, eps=eps), weight, bias)
        batch = cast(Any, self).detach()
        for running, statistic in ((running_mean, _batch_mean), (running_var, _batch_variance)):
            if running is not None:
                update = running._layer(functools.partial(moved, statistic), raw=[batch])
                cast(Any, running).assign(cast(Any, update).detach())
        return result
