"""Support vector machines, as libsvm defines them."""

from itertools import combinations
from typing import Literal

import numpy as np

from tensorkiln import dtypes, ops
from tensorkiln.dtypes import Array
from tensorkiln.frontend.onnx.operators.ml import scores
from tensorkiln.frontend.onnx.operators.ml.linear import affine
from tensorkiln.frontend.onnx.operators.ml.scores import Transform
from tensorkiln.frontend.onnx.operators.registry import Floats, Ints, Strings, converts
from tensorkiln.graph import Node
from tensorkiln.ops.type_rules import check
from tensorkiln.symbolic import Symbol

Kernel = Literal["LINEAR", "POLY", "RBF", "SIGMOID"]

# libsvm stops coupling well short of convergence, so agreeing with it means stopping where it does.
MAX_SWEEPS = 100
TOLERANCE = 0.005
MIN_PROBABILITY = 1e-7


def _similarities(x: Node, vectors: Array, kernel: Kernel, parameters: Floats) -> Node:
    """The kernel function of each row and each support vector."""
    check(len(parameters) in (0, 3), "kernel_params must be gamma, coef0 and degree")
    gamma, offset, degree = parameters or (0, 0, 0)
    rows, columns = scores.as_rows(x), ops.constant(np.ascontiguousarray(vectors.T))
    if kernel == "RBF":
        # Expanding the square would make it a matmul, but unscaled features would lose every digit.
        gaps = ops.reshape(rows, (rows.shape[0], columns.shape[0], 1)) - columns
        return ops.exp(-gamma * ops.reduce(gaps * gaps, "add", [1], keepdims=False))
    products = ops.matmul(rows, columns)
    if kernel == "POLY":
        return ops.power(gamma * products + offset, degree)
    return ops.tanh(gamma * products + offset) if kernel == "SIGMOID" else products


@converts("ai.onnx.ml.SVMRegressor")
def svm_regressor(
    x: Node,
    *,
    coefficients: Floats,
    rho: Floats,
    kernel_params: Floats = (),
    kernel_type: Kernel = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: Transform = "NONE",
    support_vectors: Floats = (),
) -> Node:
    if n_supports:
        vectors = scores.as_matrix(support_vectors, n_supports, "the support vectors")
        x = _similarities(x, vectors, kernel_type, kernel_params)
    value = affine(x, coefficients, rho[:1], 1)
    return ops.where(ops.less(0, value), ops.constant(1, value.dtype), -1) if one_class else value


@converts("ai.onnx.ml.SVMClassifier")
def svm_classifier(
    x: Node,
    *,
    coefficients: Floats,
    rho: Floats,
    classlabels_ints: Ints = (),
    classlabels_strings: Strings = (),
    kernel_params: Floats = (),
    kernel_type: Kernel = "LINEAR",
    post_transform: Transform = "NONE",
    prob_a: Floats = (),
    prob_b: Floats = (),
    support_vectors: Floats = (),
    vectors_per_class: Ints = (),
) -> tuple[Node, Node]:
    """Each pair of classes holds a contest, and the class that wins most of its own is chosen."""
    labels = scores.class_labels(classlabels_ints, classlabels_strings)
    classes = len(labels)
    if not any(vectors_per_class):
        raw = affine(x, coefficients, rho[:1] * classes, classes)
        return scores.best_label(raw, labels), scores.transform(raw, post_transform)

    fits = len(vectors_per_class) == classes and min(vectors_per_class) >= 0
    check(fits, "it needs a count of vectors for each class")
    check(len(rho) == classes * (classes - 1) // 2, "it needs a rho for each pair of classes")
    vectors = scores.as_matrix(support_vectors, sum(vectors_per_class), "the support vectors")
    weights = ops.constant(_contest_weights(coefficients, vectors_per_class))
    margins = ops.matmul(_similarities(x, vectors, kernel_type, kernel_params), weights)
    margins += ops.constant(rho, dtypes.float32)

    first_wins = ops.cast(ops.less(0, margins), dtypes.float32)
    votes = ops.swap_last(ops.reduce(_standings(first_wins, classes), "add", [1], keepdims=False))
    label = scores.best_label(votes, labels)
    if prob_a or prob_b:
        check(len(prob_a) == len(prob_b) == len(rho), "prob_a and prob_b must be as long as rho")
        slope, offset = (ops.constant(each, dtypes.float32) for each in (prob_a, prob_b))
        odds = ops.sigmoid(-(margins * slope + offset))
        odds = ops.clip(odds, MIN_PROBABILITY, 1 - MIN_PROBABILITY)
        # A row that has settled stays as it is, however long the others take.
        margins = ops.rowwise(ops.swap_last(_couple(_standings(odds, classes), classes)), odds)
    elif classes == 2:
        is_probability = post_transform != "NONE"
        return label, scores.both_classes(margins, post_transform, is_probability=is_probability)
    return label, scores.transform(margins, post_transform)


def _contest_weights(coefficients: Floats, counts: Ints) -> Array:
    """A column for each contest. A vector has a coefficient for each class other than its own."""
    given = scores.as_matrix(coefficients, len(counts) - 1, "the coefficients")
    check(given.shape[1] == sum(counts), "the coefficients don't fit the support vectors")
    owner = np.repeat(np.arange(len(counts)), counts)
    columns = [
        np.where(owner == i, given[j - 1], np.where(owner == j, given[i], 0))
        for i, j in combinations(range(len(counts)), 2)
    ]
    return np.stack(columns, axis=1)


def _standings(first_wins: Node, classes: int) -> Node:
    """How class i fared against class j, at [i, j, row]. The diagonal is 0."""
    above = np.triu_indices(classes, 1)
    contest = np.zeros((classes, classes), np.int64)
    contest[above] = contest.T[above] = np.arange(len(above[0]))
    result = ops.gather(ops.swap_last(first_wins), [ops.constant(contest)])
    i, j = (ops.positions(result.shape, axis) for axis in (0, 1))
    return ops.where(ops.less(i, j), result, ops.where(ops.less(j, i), 1 - result, 0))


def _couple(odds: Node, classes: int) -> Node:
    """The probabilities `p`, at [class, row], that best explain the pairwise odds.

    This is the second method of Wu, Lin and Weng (2004): coordinate descent on `p Q p`.
    """
    against = ops.transpose(odds, (1, 0, 2))
    diagonal = ops.reduce(against * against, "add", [1])
    i, j = (ops.positions(odds.shape, axis) for axis in (0, 1))
    q = ops.where(ops.equal(i, j), diagonal, -odds * against)

    def descend(k: Symbol, state: list[Node]) -> list[Node]:
        p, qp = state
        q_k = ops.squeeze(ops.narrow(q, 0, k, 1), [0])
        step = (_dot(p, qp) - ops.narrow(qp, 0, k, 1)) / ops.narrow(q_k, 0, k, 1)
        is_k = ops.equal(ops.positions(p.shape, 0), ops.dims(k))
        return [ops.where(is_k, p + step, p) / (1 + step), (qp + step * q_k) / (1 + step)]

    def sweep(_: Symbol, state: list[Node]) -> list[Node]:
        p = state[1]
        qp = ops.reduce(q * p, "add", [1], keepdims=False)
        error = ops.reduce(ops.absolute(qp - _dot(p, qp)), "maximum", [0])
        is_unsettled = ops.less_equal(TOLERANCE / classes, error)
        better, _qp = ops.loop(descend, [p, qp], limit=classes)
        goes_on = ops.reduce(is_unsettled, "maximum", [0, 1], keepdims=False)
        return [goes_on, ops.where(is_unsettled, better, p)]

    start = [ops.constant(True), ops.full(odds.shape[1:], 1 / classes, odds.dtype)]
    return ops.loop(sweep, start, limit=MAX_SWEEPS, conditional=True)[1]


def _dot(a: Node, b: Node) -> Node:
    return ops.reduce(a * b, "add", [0])
