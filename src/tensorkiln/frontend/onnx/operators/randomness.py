"""Random tensors and Dropout. With a `seed`, every run draws the same, and otherwise afresh."""

from collections.abc import Callable, Sequence
from typing import Any

from tensorkiln import dtypes, ops
from tensorkiln.dtypes import DType
from tensorkiln.frontend.onnx.element_types import dtype_of
from tensorkiln.frontend.onnx.operators import dynamic
from tensorkiln.frontend.onnx.operators.common import as_scalar, check_float
from tensorkiln.frontend.onnx.operators.registry import Ints, converts, forwards_attributes
from tensorkiln.graph import Node
from tensorkiln.ops.type_rules import check
from tensorkiln.symbolic import Shape


def _drawn_as(dtype: DType) -> DType:
    check(dtypes.is_float(dtype), f"it can't draw {dtype}")
    return dtype if dtype == dtypes.float64 else dtypes.float32


def _uniform(
    shape: Shape, dtype: DType, *, high: float = 1.0, low: float = 0.0, seed: float | None = None
) -> Node:
    shares = ops.random_uniform(ops.random_key(seed), shape, _drawn_as(dtype))
    return ops.cast(low + (high - low) * shares, dtype)


def _normal(
    shape: Shape, dtype: DType, *, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Node:
    deviations = ops.random_normal(ops.random_key(seed), shape, _drawn_as(dtype))
    return ops.cast(mean + scale * deviations, dtype)


def _dtype_like(x: Node, dtype: int | None) -> DType:
    return x.dtype if dtype is None else dtype_of(dtype)


def _register_distribution(op_type: str, draw: Callable[..., Node]) -> None:
    @converts(op_type)
    @forwards_attributes(draw)
    def of_shape(*, shape: Ints, dtype: int = 1, **attributes: Any) -> Node:
        return draw(shape, dtype_of(dtype), **attributes)

    @converts(f"{op_type}Like")
    @forwards_attributes(draw)
    def like(x: Node, *, dtype: int | None = None, **attributes: Any) -> Node:
        return draw(x.shape, _dtype_like(x, dtype), **attributes)


_register_distribution("RandomUniform", _uniform)
_register_distribution("RandomNormal", _normal)


@converts("Bernoulli")
def bernoulli(chances: Node, *, dtype: int | None = None, seed: float | None = None) -> Node:
    draws = _uniform(chances.shape, chances.dtype, seed=seed)
    return ops.cast(ops.less(draws, chances), _dtype_like(chances, dtype))


@converts("Multinomial")
def multinomial(
    logits: Node, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> Node:
    check_float(logits)
    check(logits.rank == 2, "its input must be (batch, classes)")
    check(dtype_of(dtype) in (dtypes.int32, dtypes.int64), "its dtype must be int32 or int64")
    return ops.cast(ops.random_classes(ops.random_key(seed), logits, sample_size), dtype_of(dtype))


def drop_at_random(x: Node, ratio: Node, seed: float | None) -> tuple[Node, Node]:
    """Dropout in training: the result, and the mask of the elements that were kept."""
    ratio = ops.cast(as_scalar(ratio), x.dtype)
    is_kept = ops.less_equal(ratio, _uniform(x.shape, x.dtype, seed=seed))
    return ops.where(is_kept, x / (1 - ratio), 0), is_kept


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
    ratio = ops.where(as_scalar(training), ratio, 0)  # a ratio of 0 keeps every element
    is_valid = ops.bit_and(ops.less_equal(0, ratio), ops.less(ratio, 1))
    ratio = dynamic.checked(ratio, is_valid, "the ratio must be at least 0, and below 1")
    return drop_at_random(x, ratio, seed)
