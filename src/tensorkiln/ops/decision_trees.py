"""Finds the leaf that each row reaches in each tree of a forest.

A *place* is an entry of the tables. The roots come first, and then a pair for each inner node's
children, so a step is `place = first_child[place] + test`. A leaf is its own first child, and its
threshold is NaN, so a row that arrives early stays where it is.
"""

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array
from tensorkiln.graph import Node, Op, Type
from tensorkiln.ops import elementwise as ew
from tensorkiln.ops.composites import positions
from tensorkiln.ops.control import loop
from tensorkiln.ops.gather_scatter import gather
from tensorkiln.ops.movement import broadcast_to
from tensorkiln.ops.reductions import reduce
from tensorkiln.ops.sources import CONSTANT, constant, iota
from tensorkiln.ops.type_rules import Inferred, check, check_same_dtype
from tensorkiln.symbolic import Symbol, require_at_most

LEVELS_PER_TRIP = 4


def _infer(rows: Node, links: Node, thresholds: Node, *, trees: int, column_bits: int) -> Inferred:
    """The tables are checked whole, so that a kernel's steps need no checks, and come to an end."""
    check_same_dtype(rows, thresholds)
    check(links.op is thresholds.op is CONSTANT, "a forest's tables must be constants")
    table, tests = links.attrs["value"], thresholds.attrs["value"]
    fits = rows.rank == 2 and dtypes.is_float(rows.dtype) and table.shape == tests.shape
    fits &= table.dtype in (dtypes.uint32, dtypes.uint64) and column_bits < 8 * table.itemsize
    check(fits and table.ndim == 1 and 0 < trees <= table.size, "a forest's tables don't fit")
    children, places = table >> column_bits, np.arange(table.size, dtype=table.dtype)
    descends = (children > places) & (children < table.size - 1)
    check((descends | (children == places) & np.isnan(tests)).all(), "a tree doesn't descend")
    last = int((table & (1 << column_bits) - 1).max())
    needs = require_at_most(last + 1, rows.shape[1], "the trees test a feature that is missing")
    return Type(links.dtype, (rows.shape[0], trees)), needs


def _evaluate(
    rows: Array, links: Array, thresholds: Array, *, trees: int, column_bits: int
) -> Array:
    place = np.tile(np.arange(trees, dtype=links.dtype), (len(rows), 1))
    while ((child := links[place] >> column_bits) != place).any():
        columns = (links[place] & (1 << column_bits) - 1).astype(np.intp)
        place = child + (np.take_along_axis(rows, columns, 1) <= thresholds[place])
    return place


def _level_by_level(
    rows: Node, links: Node, thresholds: Node, *, trees: int, column_bits: int
) -> Node:
    """Every row goes down every tree at once, until none moves."""

    def trip(_: Symbol, state: list[Node]) -> list[Node]:
        place = state[1]
        for _level in range(LEVELS_PER_TRIP):
            link = gather(links, [place])
            column = ew.bit_and(link, (1 << column_bits) - 1)
            value = gather(rows, [positions(place.shape, 0), column])
            holds = ew.less_equal(value, gather(thresholds, [place]))
            place = ew.shift_right(link, column_bits) + ew.cast(holds, link.dtype)
        further = ew.shift_right(gather(links, [place]), column_bits) - place
        return [ew.cast(reduce(further, "maximum", [0, 1]), dtypes.bool_), place]

    roots = broadcast_to(ew.cast(iota(trees), links.dtype), (rows.shape[0], trees))
    return loop(trip, [constant([[True]]), roots], conditional=True)[1]


FIND_LEAVES = Op("find_leaves", "product", _infer, _evaluate, _level_by_level)
"""A link is a place's first child, above the `column_bits` that say which column it tests."""
