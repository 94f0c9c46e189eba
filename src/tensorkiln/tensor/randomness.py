"""Random tensors. Each draw has a key, so when it is computed makes no difference."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from tensorkiln import dtypes, ops
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import InputError
from tensorkiln.graph import Node
from tensorkiln.symbolic import Shape
from tensorkiln.tensor import modes, promotion, sizes
from tensorkiln.tensor.creation import Creation, new_shape
from tensorkiln.tensor.errors import DTypeError
from tensorkiln.tensor.values import Value, apply


class Keys:
    """The keys of the draws that follow from a seed."""

    def __init__(self, seed: int) -> None:
        self.restart(seed)

    def restart(self, seed: int) -> None:
        self._generator = np.random.PCG64(sizes.whole(seed) % (1 << 64))

    def take(self) -> Array:
        return np.array(self._generator.random_raw(), dtypes.uint64)


KEYS = Keys(secrets.randbits(64))


def _next_key() -> Value:
    trace = modes.tracing.get()
    return trace.draw_key() if trace else Value.of(KEYS.take())


class Randomness(Creation):
    @staticmethod
    def manual_seed(seed: int = 0) -> None:
        """The draws that follow are the same for the same seed, with or without `jit`."""
        if trace := modes.tracing.get():
            trace.seeded = Keys(seed).take
        else:
            KEYS.restart(seed)

    @classmethod
    def _drawn(
        cls,
        draw: Callable[[Node, Shape], Node],
        shape: Sequence[Any],
        *,
        seed: int | None = None,
        **options: Any,
    ) -> Self:
        dims = new_shape(shape)
        key = _next_key() if seed is None else Value.of(Keys(seed).take())
        return cls._made(apply(lambda x: draw(x, dims), key), **options)

    @classmethod
    def rand(cls, *shape: Any, dtype: Any = None, **options: Any) -> Self:
        """From 0 up to 1. With a `seed`, the draw stands apart from `manual_seed`'s."""
        return cls.uniform(*shape, dtype=dtype, **options)

    @classmethod
    def uniform(
        cls, *shape: Any, low: float = 0, high: float = 1, dtype: Any = None, **options: Any
    ) -> Self:
        kind = _float_dtype(dtype)

        def draw(key: Node, dims: Shape) -> Node:
            shares = ops.random_uniform(key, dims, dtypes.widened(kind))
            if kind not in dtypes.NATIVE:  # rounding to the nearest could give 1
                grid = 2.0 / float(dtypes.float_info(kind).eps)
                shares = ops.floor(shares * grid) / grid
            return ops.cast(low + (high - low) * shares, kind)

        return cls._drawn(draw, shape, **options)

    @classmethod
    def randn(cls, *shape: Any, dtype: Any = None, **options: Any) -> Self:
        return cls.normal(*shape, dtype=dtype, **options)

    @classmethod
    def normal(
        cls, *shape: Any, mean: float = 0, std: float = 1, dtype: Any = None, **options: Any
    ) -> Self:
        kind = _float_dtype(dtype)

        def draw(key: Node, dims: Shape) -> Node:
            return ops.cast(mean + std * ops.random_normal(key, dims, dtypes.widened(kind)), kind)

        return cls._drawn(draw, shape, **options)

    @classmethod
    def randint(
        cls, *shape: Any, low: int = 0, high: int = 10, dtype: Any = int, **options: Any
    ) -> Self:
        """From `low` up to, but not including, `high`."""
        if low >= high:
            raise InputError(f"there is no integer from {low} up to {high}")
        if dtype is int:
            dtype = promotion.result_type(map(promotion.default_for, (int(low), int(high) - 1)))

        def draw(key: Node, dims: Shape) -> Node:
            offsets = ops.random_uniform(key, dims, dtypes.float64) * (high - low)
            return ops.cast(low + ops.cast(offsets, dtypes.int64), promotion.as_dtype(dtype))

        return cls._drawn(draw, shape, **options)

    def multinomial(self, num_samples: int = 1, replacement: bool = False) -> Self:
        """Positions along the last axis, drawn in proportion to the weights there."""

        def draw(weights: Node, key: Node) -> Node:
            """In a race with exponential times, each wins in proportion to its rate."""
            *rows, length = weights.shape
            rates = ops.cast(weights, dtypes.float64)
            if replacement:
                rates = ops.broadcast_to(ops.unsqueeze(rates, [-2]), (*rows, num_samples, length))
            times = -ops.log(ops.random_uniform(key, rates.shape, dtypes.float64)) / rates
            winners = ops.argsort(times, -1, count=1 if replacement else num_samples)
            return ops.reshape(winners, (*rows, num_samples))

        return self._of(apply(draw, self._read(), _next_key()))

    def rand_like(self, **options: Any) -> Self:
        return self.rand(self._shape, **{"dtype": self.dtype, **options})

    def randn_like(self, **options: Any) -> Self:
        return self.randn(self._shape, **{"dtype": self.dtype, **options})


def _float_dtype(given: Any) -> DType:
    dtype = promotion.as_dtype(float if given is None else given)
    if not dtypes.is_float(dtype):
        raise DTypeError(f"random fractions can't be {dtype}")
    return dtype
