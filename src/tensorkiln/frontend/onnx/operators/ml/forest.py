"""Decision trees in one plain form, whichever operator they came from.

Every test is `x[feature] <= threshold` or `-x[feature] <= threshold`, which a NaN always fails. So
`x <= 3` stays as it is if missing values go the false way. If they go the true way, it becomes
`-x <= -3.0000002` with the branches swapped. A test of membership becomes a binary search.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.ops.type_rules import check


class Mode(IntEnum):
    """A node's kind. All but LEAF have the numbers that TreeEnsemble gives them."""

    BRANCH_LEQ = 0
    BRANCH_LT = 1
    BRANCH_GTE = 2
    BRANCH_GT = 3
    BRANCH_EQ = 4
    BRANCH_NEQ = 5
    BRANCH_MEMBER = 6
    LEAF = 7


class LeafWeights(NamedTuple):
    """Reaching `nodes[i]` contributes `values[i]` to `targets[i]`."""

    nodes: Array
    targets: Array
    values: Array


@dataclass(frozen=True)
class Forest:
    """Every array but `roots` has an entry for each node. Nodes may share a child."""

    roots: Array
    is_leaf: Array
    columns: Array  # twice the feature, plus 1 if it is negated
    thresholds: Array
    children: Array  # where to go if the test fails, and if it holds

    @cached_property
    def levels(self) -> list[Array]:
        """The nodes that are not leaves, in groups. Each comes after all of its parents."""
        parents = np.bincount(self.children[~self.is_leaf].ravel(), minlength=len(self.is_leaf))
        levels, level = [], np.flatnonzero(parents == 0)
        while (level := level[~self.is_leaf[level]]).size:
            levels.append(level)
            children, counts = np.unique(self.children[level], return_counts=True)
            parents[children] -= counts
            level = children[parents[children] == 0]
        check(not parents.any(), "its trees have a cycle")
        return levels

    def highest_below(self, values: Array) -> Array:
        """For each root, the highest of the values of its leaves."""
        values = values.copy()
        for level in reversed(self.levels):
            values[level] = values[self.children[level]].max(axis=1)
        return np.asarray(values[self.roots])


def plain_forest(
    *,
    roots: Array,
    modes: Array,
    features: Array,
    splits: Array,
    if_true: Array,
    if_false: Array,
    missing_is_true: Array,
    members: Mapping[int, Array],
) -> Forest:
    """The nodes keep their numbers. `members` has the set of each node that tests membership."""
    is_leaf = modes == Mode.LEAF
    check(roots.size > 0, "it has no trees")
    check(((features >= 0) & (features < 2**31) | is_leaf).all(), "a feature is out of range")

    # First each comparison is written as `v <= t`, and then as `not (-v < -t)` if a NaN must pass.
    is_negated = np.isin(modes, (Mode.BRANCH_GTE, Mode.BRANCH_GT))
    is_strict = np.isin(modes, (Mode.BRANCH_LT, Mode.BRANCH_GT))
    is_negated, is_strict = is_negated ^ missing_is_true, is_strict ^ missing_is_true
    thresholds = np.where(is_negated, -splits, splits)
    below = np.where(thresholds == -np.inf, np.nan, np.nextafter(thresholds, -np.inf))
    thresholds = np.where(is_strict, below, thresholds)
    thresholds[np.isnan(splits) & missing_is_true] = np.inf
    children = np.stack([if_false, if_true], axis=1)
    children[missing_is_true] = children[missing_is_true, ::-1]
    columns = 2 * features + is_negated

    searches = _Searches(first=len(modes))
    for node in np.flatnonzero((modes >= Mode.BRANCH_EQ) & ~is_leaf).tolist():
        yes, no = if_true[node], if_false[node]
        is_missing_in = missing_is_true[node]
        if modes[node] == Mode.BRANCH_NEQ:  # which a NaN always satisfies
            yes, no, is_missing_in = no, yes, False
        values = np.unique(members.get(node, splits[node]))
        test = searches.test(2 * features[node], values[~np.isnan(values)], yes, no, is_missing_in)
        columns[node], thresholds[node], children[node] = test
    added = searches.added
    return Forest(
        roots,
        np.append(is_leaf, np.zeros(len(added), bool)),
        np.append(columns, np.array([test.column for test in added], np.int64)),
        np.append(thresholds, [test.threshold for test in added]),
        np.vstack([children, np.array([test.children for test in added], np.int64).reshape(-1, 2)]),
    )


class _Test(NamedTuple):
    column: int
    threshold: float
    children: tuple[int, int]


class _Searches:
    """Spells out tests of membership. The nodes that it adds are numbered from `first`."""

    def __init__(self, first: int) -> None:
        self._first = first
        self.added: list[_Test] = []

    def test(self, column: int, values: Array, yes: int, no: int, is_missing_in: bool) -> _Test:
        search = self._search(column, values.tolist(), yes, no)
        return _Test(column, np.inf, (yes, self._add(search))) if is_missing_in else search

    def _search(self, column: int, values: Sequence[float], yes: int, no: int) -> _Test:
        if not values:
            return _Test(column, np.nan, (no, no))
        if len(values) == 1:
            at_least = _Test(column + 1, -values[0], (no, yes))
            return _Test(column, values[0], (no, self._add(at_least)))
        lower, upper = values[: len(values) // 2], values[len(values) // 2 :]
        above, below = (self._add(self._search(column, half, yes, no)) for half in (upper, lower))
        return _Test(column, lower[-1], (above, below))

    def _add(self, test: _Test) -> int:
        self.added.append(test)
        return self._first + len(self.added) - 1
