from collections import defaultdict

import numpy as np
import pytest
from frontend.comparing import assert_agrees, call, results_of
from onnx import numpy_helper

import tensorkiln as kiln

MODES = [f"BRANCH_{name}" for name in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
# Features and thresholds come from a few values, so that they are often equal.
VALUES = np.float32([-np.inf, -1, -0.0, 0, 1e-45, 0.1, 2, np.inf, np.nan])
X = np.random.default_rng(0).choice(VALUES, (200, 5))


def forest(prefix, targets_of, *, modes=MODES, trees=6, depth=4, low=-1.0):
    """Random, lopsided trees. `targets_of(tree)` says what a tree's leaves contribute to."""
    rng, table = np.random.default_rng(1), defaultdict(list)

    def add(prefix, **row):
        for name, value in row.items():
            table[f"{prefix}_{name}"].append(value)

    for tree in range(trees):
        levels = [depth if tree else 0]  # how many are left below each node
        for number, left in enumerate(levels):
            children = rng.permutation(2) + len(levels) if left else (0, 0)
            levels += [left - 1, int(rng.integers(min(left, 4)))] if left else []
            add("nodes", treeids=tree, nodeids=number, modes=rng.choice(modes) if left else "LEAF")
            add("nodes", truenodeids=children[0], falsenodeids=children[1])
            add("nodes", featureids=rng.integers(5), values=float(rng.choice(VALUES)))
            add("nodes", missing_value_tracks_true=rng.integers(2))
            for target in () if left else targets_of(tree):
                weight = rng.uniform(low, 1) / trees
                add(prefix, treeids=tree, nodeids=number, ids=target, weights=weight)
    return dict(table)


def regressor(x, **attributes):
    return call("ai.onnx.ml.TreeEnsembleRegressor", x, **attributes)


@pytest.mark.parametrize("mode", MODES)
def test_each_mode_at_ties_infinities_and_nans(mode):
    assert_agrees(*regressor(X, n_targets=1, **forest("target", lambda _: [0], modes=[mode])))


TARGETS = {
    "all of three": (3, lambda _: range(3)),
    "one of three": (3, lambda tree: [tree % 2]),
    "some of many": (20, lambda tree: range(tree, 18, 2)),
}


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize("targets", TARGETS)
def test_aggregates(aggregate, targets):
    count, targets_of = TARGETS[targets]
    options = {"n_targets": count, "base_values": [0.5, -2.0] + [0.0] * (count - 2)}
    assert_agrees(
        *regressor(X, aggregate_function=aggregate, **options, **forest("target", targets_of))
    )


def test_a_deep_forest_takes_any_number_of_rows():
    trees = forest("target", lambda _: [0, 1], depth=40, trees=11)
    for rows in (X[:0], X[:1], np.tile(X, (130, 1))[:-3]):
        model, feeds = regressor(rows, n_targets=2, **trees)
        if len(rows):
            assert_agrees(model, feeds, native=True)
        else:
            assert results_of(model, feeds, native=True)[0].shape == (0, 2)


@pytest.mark.parametrize("post_transform", ["NONE", "LOGISTIC", "SOFTMAX"])
@pytest.mark.parametrize("low", [-1, 0], ids=["margins", "probabilities"])
@pytest.mark.parametrize(
    ("classes", "scored", "base"),
    [(2, [0], []), (2, [0], [0.1]), (3, [0, 1, 2], [0.1, 0.0, 0.2])],
)
def test_classifiers(post_transform, low, classes, scored, base):
    options = {"classlabels_int64s": list(range(classes)), "post_transform": post_transform}
    options |= forest("class", lambda _: scored, low=low) | ({"base_values": base} if base else {})
    assert_agrees(*call("ai.onnx.ml.TreeEnsembleClassifier", X, outputs=2, **options))


def test_of_two_scored_classes_the_better_one_is_chosen():
    options = forest("class", lambda _: [0, 1], low=0) | {"classlabels_int64s": [4, 9]}
    labels, scores = results_of(*call("ai.onnx.ml.TreeEnsembleClassifier", X, outputs=2, **options))
    np.testing.assert_array_equal(labels, np.take([4, 9], scores.argmax(axis=1)))
    assert set(labels) == {4, 9}


def stump(x, mode, split, **attributes):
    """It gives 1 where its test holds, and 0 elsewhere."""
    tensors = {"nodes_modes": np.uint8([mode]), "nodes_splits": np.float64([split])}
    tensors |= {"leaf_weights": np.float64([0, 1]), **attributes}
    model = call(
        "ai.onnx.ml.TreeEnsemble",
        x[:, None],
        version=5,
        tree_roots=[0],
        nodes_featureids=[0],
        nodes_truenodeids=[1],
        nodes_trueleafs=[1],
        nodes_falsenodeids=[0],
        nodes_falseleafs=[1],
        leaf_targetids=[0, 0],
        **{name: numpy_helper.from_array(value) for name, value in tensors.items()},
    )
    return results_of(*model)[0].ravel().tolist()


def test_a_threshold_is_not_rounded_to_the_inputs_type():
    assert stump(np.float32([0.1, 0.099999994]), 0, 0.1) == [0, 1]
    assert stump(np.float64([0.1, 0.1 + 1e-16]), 0, 0.1) == [1, 0]


def test_membership():
    x = np.float32([*range(10), 2.5, np.nan])
    members = np.float32([7, 1, 2, 9, 4, np.nan])
    assert stump(x, 6, 0, membership_values=members) == np.isin(x, members).tolist()


@pytest.mark.parametrize(
    ("name", "position", "value", "message"),
    [
        ("nodes_truenodeids", 1, 0, "cycle"),
        ("nodes_truenodeids", 1, 999, "doesn't exist"),
        ("nodes_nodeids", 2, 0, "same ids"),
        ("nodes_featureids", 1, -1, "feature is out of range"),
        ("nodes_modes", 1, "BRANCH", "modes must be"),
        ("target_ids", 0, 1, "target is out of range"),
        ("nodes_values", slice(1), [], "one length"),
    ],
)
def test_a_broken_forest_is_refused(name, position, value, message):
    trees = forest("target", lambda _: [0])
    trees[name][position] = value
    with pytest.raises(kiln.ModelError, match=message):
        kiln.parse_onnx(regressor(X, n_targets=1, **trees)[0])


def test_a_feature_that_the_input_lacks_fails_the_run():
    with pytest.raises(kiln.InputError, match="out of range"):
        results_of(*regressor(X[:, :2], n_targets=1, **forest("target", lambda _: [0])))
