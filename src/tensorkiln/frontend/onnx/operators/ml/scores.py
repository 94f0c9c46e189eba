"""What classifiers and regressors share: their rows of features, and what becomes of scores."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from tensorkiln import dtypes, ops
from tensorkiln.dtypes import Array, DType
from tensorkiln.frontend.onnx.operators.lookup import texts
from tensorkiln.frontend.onnx.operators.registry import Strings
from tensorkiln.graph import Node
from tensorkiln.ops.type_rules import check

Transform = Literal["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]

NEARLY_ZERO = 1e-7
WINITZKI = 0.147  # the constant of his formula for the inverse of erf


def as_rows(x: Node, dtype: DType = dtypes.float32) -> Node:
    """A vector is one row."""
    check(x.rank in (1, 2), f"it takes one or two dimensions, not {x.rank}")
    return ops.reshape(ops.cast(x, dtype), (1,) * (2 - x.rank) + x.shape)


def as_matrix(values: Sequence[float], rows: int, name: str) -> Array:
    check(0 < rows <= len(values) and len(values) % rows == 0, f"{name} can't make {rows} rows")
    return np.array(values, np.float32).reshape(rows, -1)


def class_labels(integers: Sequence[int], strings: Strings) -> Array:
    check(bool(integers) != bool(strings), "it needs labels, either integers or strings")
    return texts(strings) if strings else np.array(integers, np.int64)


def best_label(scores: Node, labels: Array) -> Node:
    """The label with the highest score. A tie goes to the first."""
    best = ops.squeeze(ops.arg_extreme(scores, "maximum", 1), [1])
    return ops.gather(ops.constant(labels), [best])


def binary_label(score: Node, threshold: float, labels: Array) -> Node:
    is_positive = ops.cast(ops.less(threshold, ops.squeeze(score, [1])), dtypes.int64)
    return ops.gather(ops.constant(labels), [is_positive])


def transform(scores: Node, kind: Transform) -> Node:
    match kind:
        case "LOGISTIC":
            return ops.sigmoid(scores)
        case "SOFTMAX":
            return ops.softmax(scores, 1)
        case "SOFTMAX_ZERO":
            powers = ops.exp(scores - ops.reduce(scores, "maximum", [1]))
            powers = ops.where(ops.less_equal(ops.absolute(scores), NEARLY_ZERO), 0, powers)
            return powers / ops.reduce(powers, "add", [1])
        case "PROBIT":
            return _probit(scores)
    return scores


def transform_targets(values: Node, kind: Transform) -> Node:
    """ONNX Runtime leaves a single target as it is, unless it is to be a probit."""
    return values if values.shape[1] == 1 and kind != "PROBIT" else transform(values, kind)


def both_classes(score: Node, kind: Transform, *, is_probability: bool) -> Node:
    """Scores for the negative class and the positive one, from the latter's alone."""
    is_signed = kind == "LOGISTIC" or not is_probability
    pair = ops.concat([-score if is_signed else 1 - score, score], 1)
    return transform(pair, kind) if kind in ("LOGISTIC", "PROBIT") else pair


def _probit(p: Node) -> Node:
    """This formula is only right to 0.2%, but ONNX's reference and ONNX Runtime both use it."""
    x = 2 * ops.cast(p, dtypes.float64) - 1
    log = ops.log1p(-x * x)
    middle = 2 / (math.pi * WINITZKI) + log / 2
    magnitude = ops.sqrt(2 * (ops.sqrt(middle * middle - log / WINITZKI) - middle))
    return ops.cast(ops.where(ops.less(x, 0), -magnitude, magnitude), p.dtype)
