"""Linear models."""

from tensorkiln import dtypes, ops
from tensorkiln.frontend.onnx.operators.ml import scores
from tensorkiln.frontend.onnx.operators.ml.scores import Transform
from tensorkiln.frontend.onnx.operators.registry import Floats, Ints, Strings, converts
from tensorkiln.graph import Node
from tensorkiln.ops.type_rules import check


def affine(x: Node, coefficients: Floats, intercepts: Floats, targets: int) -> Node:
    check(len(intercepts) in (0, targets), f"it needs {targets} intercepts, not {len(intercepts)}")
    weights = scores.as_matrix(coefficients, targets, "the coefficients")
    product = ops.matmul(scores.as_rows(x), ops.constant(weights.T))
    return product + ops.constant(intercepts, dtypes.float32) if intercepts else product


@converts("ai.onnx.ml.LinearRegressor")
def linear_regressor(
    x: Node,
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    post_transform: Transform = "NONE",
    targets: int = 1,
) -> Node:
    return scores.transform_targets(affine(x, coefficients, intercepts, targets), post_transform)


@converts("ai.onnx.ml.LinearClassifier")
def linear_classifier(
    x: Node,
    *,
    coefficients: Floats,
    classlabels_ints: Ints = (),
    classlabels_strings: Strings = (),
    intercepts: Floats = (),
    multi_class: int = 0,
    post_transform: Transform = "NONE",
) -> tuple[Node, Node]:
    """`multi_class` only says how the model was fitted."""
    labels = scores.class_labels(classlabels_ints, classlabels_strings)
    if len(labels) == 2 and len(intercepts) == 1:
        score = affine(x, coefficients, intercepts, 1)
        pair = scores.both_classes(score, post_transform, is_probability=True)
        return scores.binary_label(score, 0, labels), pair
    raw = affine(x, coefficients, intercepts, len(labels))
    return scores.best_label(raw, labels), scores.transform(raw, post_transform)
