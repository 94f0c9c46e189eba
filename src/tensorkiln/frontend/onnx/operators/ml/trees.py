"""The three operators for ensembles of decision trees."""

from collections.abc import Sequence
from typing import Any, Literal, get_args

import numpy as np

from tensorkiln import dtypes, ops
from tensorkiln.dtypes import Array
from tensorkiln.frontend.onnx.operators.common import check_float
from tensorkiln.frontend.onnx.operators.ml import scores
from tensorkiln.frontend.onnx.operators.ml.forest import Forest, LeafWeights, Mode, plain_forest
from tensorkiln.frontend.onnx.operators.ml.scores import Transform
from tensorkiln.frontend.onnx.operators.ml.tree_traversal import Aggregate, evaluate
from tensorkiln.frontend.onnx.operators.registry import (
    Floats,
    Ints,
    Strings,
    converts,
    forwards_attributes,
)
from tensorkiln.graph import Node
from tensorkiln.ops.type_rules import check


def _columns(prefix: str, *attributes: Sequence[Any] | Array) -> list[Array]:
    """Attributes that make a table together."""
    arrays = [np.ravel(each) if len(each) else np.zeros(0, np.int64) for each in attributes]
    check(len({x.size for x in arrays}) == 1, f"the {prefix}_* attributes must have one length")
    return arrays


def _reals(floats: Floats, tensor: Array | None) -> Array:
    return np.array(floats if tensor is None else tensor, np.float64).ravel()


def _rows(x: Node) -> Node:
    return scores.as_rows(x, dtypes.float64 if x.dtype == dtypes.float64 else dtypes.float32)


@converts("ai.onnx.ml.TreeEnsemble")
def tree_ensemble(
    x: Node,
    *,
    leaf_targetids: Ints,
    leaf_weights: Array,
    nodes_falseleafs: Ints,
    nodes_falsenodeids: Ints,
    nodes_featureids: Ints,
    nodes_modes: Array,
    nodes_splits: Array,
    nodes_trueleafs: Ints,
    nodes_truenodeids: Ints,
    tree_roots: Ints,
    aggregate_function: Literal[0, 1, 2, 3] = 1,
    membership_values: Array | None = None,
    n_targets: int = 1,
    nodes_hitrates: Array | None = None,
    nodes_missing_value_tracks_true: Ints = (),
    post_transform: Literal[0, 1, 2, 3, 4] = 0,
) -> Node:
    """The operator lists its leaves apart. Here they are numbered after the other nodes."""
    check_float(x)
    targets, values = _columns("leaf", leaf_targetids, _reals((), leaf_weights))
    modes, features, splits, missing, *branches = _columns(
        "nodes",
        nodes_modes.ravel(),
        nodes_featureids,
        _reals((), nodes_splits),
        nodes_missing_value_tracks_true or [0] * nodes_modes.size,
        *(nodes_truenodeids, nodes_trueleafs, nodes_falsenodeids, nodes_falseleafs),
    )
    check(set(modes.tolist()) <= set(range(Mode.LEAF)), "a node's mode is unknown")

    def numbered(ids: Array, is_leaf: Array) -> Array:
        fits = (ids >= 0) & (ids < np.where(is_leaf, len(targets), len(modes)))
        check(bool(fits.all()), "it refers to a node that doesn't exist")
        return np.where(is_leaf, len(modes) + ids, ids)

    def with_leaves(column: Array, value: int = 0) -> Array:
        return np.pad(column, (0, len(targets)), constant_values=value)

    forest = plain_forest(
        roots=numbered(np.array(tree_roots, np.int64), np.array(False)),
        modes=with_leaves(modes, Mode.LEAF),
        features=with_leaves(features),
        splits=with_leaves(splits),
        if_true=with_leaves(numbered(*branches[:2])),
        if_false=with_leaves(numbered(*branches[2:])),
        missing_is_true=with_leaves(missing != 0),
        members=_members(modes, _reals((), membership_values)),
    )
    weights = LeafWeights(len(modes) + np.arange(len(targets)), targets, values)
    total = evaluate(_rows(x), forest, weights, n_targets, get_args(Aggregate)[aggregate_function])
    return scores.transform(ops.cast(total, x.dtype), get_args(Transform)[post_transform])


def _members(modes: Array, values: Array) -> dict[int, Array]:
    """A NaN ends each set."""
    nodes = np.flatnonzero(modes == Mode.BRANCH_MEMBER).tolist()
    sets = np.split(values, np.flatnonzero(np.isnan(values)))
    check(len(sets) >= len(nodes), "membership_values has too few sets")
    return dict(zip(nodes, sets, strict=False))


class _NamedNodes:
    """The older operators name a node by its tree's number and its own."""

    def __init__(
        self,
        *,
        nodes_falsenodeids: Ints,
        nodes_featureids: Ints,
        nodes_hitrates: Floats = (),
        nodes_hitrates_as_tensor: Array | None = None,
        nodes_missing_value_tracks_true: Ints = (),
        nodes_modes: Strings,
        nodes_nodeids: Ints,
        nodes_treeids: Ints,
        nodes_truenodeids: Ints,
        nodes_values: Floats = (),
        nodes_values_as_tensor: Array | None = None,
    ) -> None:
        trees, ids = _columns("nodes", nodes_treeids, nodes_nodeids)
        check(len(ids) > 0, "it has no trees")
        self._sorted, self._positions = np.unique(self._keys(trees, ids), return_index=True)
        check(len(self._sorted) == len(ids), "two of its nodes have the same ids")
        known = {mode.name: mode.value for mode in Mode}
        check(known.keys() >= set(nodes_modes), f"its modes must be among {', '.join(known)}")
        codes, missing = [known[mode] for mode in nodes_modes], nodes_missing_value_tracks_true
        tests = codes, nodes_featureids, _reals(nodes_values, nodes_values_as_tensor)
        ways = nodes_truenodeids, nodes_falsenodeids, missing or codes
        _, modes, features, splits, *children, missing_flags = _columns("nodes", ids, *tests, *ways)
        if_true, if_false = (
            self.find(trees, np.where(modes == Mode.LEAF, ids, child)) for child in children
        )
        self.forest = plain_forest(
            roots=np.unique(trees, return_index=True)[1],  # the first node of each tree
            modes=modes,
            features=features,
            splits=splits,
            if_true=if_true,
            if_false=if_false,
            missing_is_true=(missing_flags != 0) & bool(missing),
            members={},
        )

    @staticmethod
    def _keys(trees: Array, ids: Array) -> Array:
        check(((trees | ids) >> 31 == 0).all(), "the id of a tree or a node is out of range")
        return np.asarray(trees << 31 | ids)

    def find(self, trees: Array, ids: Array) -> Array:
        keys = self._keys(trees, ids)
        ranks = np.minimum(np.searchsorted(self._sorted, keys), len(self._sorted) - 1)
        check((self._sorted[ranks] == keys).all(), "it refers to a node that doesn't exist")
        return np.asarray(self._positions[ranks])

    def weights(
        self, prefix: str, trees: Ints, ids: Ints, targets: Ints, values: Array
    ) -> LeafWeights:
        *names, target_ids, values = _columns(prefix, trees, ids, targets, values)
        return LeafWeights(self.find(*names), target_ids, values)


@converts("ai.onnx.ml.TreeEnsembleRegressor")
@forwards_attributes(_NamedNodes)
def tree_ensemble_regressor(
    x: Node,
    *,
    target_ids: Ints,
    target_nodeids: Ints,
    target_treeids: Ints,
    aggregate_function: Aggregate = "SUM",
    base_values: Floats = (),
    base_values_as_tensor: Array | None = None,
    n_targets: int = 1,
    post_transform: Transform = "NONE",
    target_weights: Floats = (),
    target_weights_as_tensor: Array | None = None,
    **attributes: Any,
) -> Node:
    nodes = _NamedNodes(**attributes)
    values = _reals(target_weights, target_weights_as_tensor)
    weights = nodes.weights("target", target_treeids, target_nodeids, target_ids, values)
    total = evaluate(_rows(x), nodes.forest, weights, n_targets, aggregate_function)
    total = _plus_base(total, _reals(base_values, base_values_as_tensor))
    return scores.transform_targets(total, post_transform)


@converts("ai.onnx.ml.TreeEnsembleClassifier")
@forwards_attributes(_NamedNodes)
def tree_ensemble_classifier(
    x: Node,
    *,
    class_ids: Ints,
    class_nodeids: Ints,
    class_treeids: Ints,
    base_values: Floats = (),
    base_values_as_tensor: Array | None = None,
    class_weights: Floats = (),
    class_weights_as_tensor: Array | None = None,
    classlabels_int64s: Ints = (),
    classlabels_strings: Strings = (),
    post_transform: Transform = "NONE",
    **attributes: Any,
) -> tuple[Node, Node]:
    labels = scores.class_labels(classlabels_int64s, classlabels_strings)
    nodes = _NamedNodes(**attributes)
    values = _reals(class_weights, class_weights_as_tensor)
    weights = nodes.weights("class", class_treeids, class_nodeids, class_ids, values)
    base = _reals(base_values, base_values_as_tensor)
    if len(labels) == 2 and len(set(class_ids)) == 1:
        return _classify_by_one_score(x, nodes.forest, weights, base, labels, post_transform)
    total = _plus_base(evaluate(_rows(x), nodes.forest, weights, len(labels), "SUM"), base)
    return scores.best_label(total, labels), scores.transform(total, post_transform)


def _classify_by_one_score(
    x: Node, forest: Forest, weights: LeafWeights, base: Array, labels: Array, kind: Transform
) -> tuple[Node, Node]:
    """With two classes, exporters only score the positive one, though they file it under 0.

    The score is a probability if no weight is negative, and otherwise a margin.
    """
    weights = weights._replace(targets=np.zeros_like(weights.targets))
    score = _plus_base(evaluate(_rows(x), forest, weights, 1, "SUM"), base[-1:])
    is_probability = bool((weights.values >= 0).all())
    label = scores.binary_label(score, 0.5 if is_probability else 0, labels)
    return label, scores.both_classes(score, kind, is_probability=is_probability)


def _plus_base(total: Node, base: Array) -> Node:
    check(len(base) in (0, total.shape[1]), f"it needs {total.shape[1]} base values")
    return ops.cast(total + ops.constant(base) if len(base) else total, dtypes.float32)
