"""Non-maximum suppression: of boxes that overlap, only the one with the best score stays.

Boxes and classes with no score above the threshold are dropped first. Whether a box stays depends
only on better ones, so each class then looks at its few best, and at more only if those don't fill
its quota.
"""

import math

from tensorkiln import dtypes, ops
from tensorkiln.graph import Node
from tensorkiln.symbolic import Dim, Symbol, require_at_most

# How many times its quota of boxes a class looks at first, and how many times more on each retry.
GROWTH_FACTOR = 4


def suppress(
    boxes: Node,
    scores: Node,
    most_per_class: Node,
    max_overlap: Node,
    score_threshold: Node | None,
    *,
    is_centered: bool = False,
) -> Node:
    """A row of (image, class, box) for each box that stays.

    The boxes are (batch, boxes, 4), the scores (batch, classes, boxes), and the rest are scalars.
    """
    batch, classes, length = scores.shape
    if scores.size == 0:
        return ops.full((0, 3), 0, dtypes.int64)

    scores = ops.reshape(scores, (batch * classes, length))  # a row for each class of each image
    if score_threshold is not None:
        scores, passing, columns = _above(scores, score_threshold)
    else:
        passing, columns = ops.broadcast_to(ops.dims(length), scores.shape[:1]), ops.iota(length)
    asked = ops.minimum(most_per_class, ops.reduce(passing, "maximum", [0]))
    (quota,) = ops.measure(ops.maximum(asked, 0), low=0)
    busy = ops.flat_nonzero(ops.minimum(passing, ops.dims(quota)))

    def select(trip: Symbol, _: list[Node]) -> list[Node]:
        """The boxes that one row keeps, and then -1 up to the quota."""
        row = ops.gather(busy, [ops.dims(trip)])
        candidates = ops.gather(passing, [row])

        def attempt(_: Symbol, state: list[Node]) -> list[Node]:
            (count,) = ops.measure(ops.minimum(state[1], candidates), low=0)
            order = ops.argsort(ops.gather(scores, [row]), 0, count=count, descending=True)
            best = ops.gather(columns, [order])
            corners = _corners(ops.gather(boxes, [row / ops.dims(classes), best]), is_centered)
            kept = ops.gather(best, [_survivors(corners, max_overlap, quota)])
            is_short = ops.less(ops.dims(kept.size), ops.dims(quota))
            again = ops.bit_and(is_short, ops.less(state[1], candidates))
            return [again, state[1] * GROWTH_FACTOR, ops.pad(kept, [(0, quota - kept.size)], -1)]

        start = [ops.constant(True), ops.dims(quota * GROWTH_FACTOR), ops.iota(quota)]
        return ops.loop(attempt, start, conditional=True)[2:]

    (chosen,) = ops.loop(select, [], limit=busy.size)
    which, place = ops.nonzero(chosen + 1)
    row = ops.gather(busy, [which])
    image, label = row / ops.dims(classes), ops.rem(row, ops.dims(classes))
    fields = image, label, ops.gather(chosen, [which, place])
    return ops.concat([ops.unsqueeze(field, [1]) for field in fields], 1)


def _above(scores: Node, threshold: Node) -> tuple[Node, Node, Node]:
    """The columns in which some score passes, how many pass in each row, and where they were."""

    def passed(x: Node) -> Node:
        return ops.where(ops.less(threshold, x), x, -math.inf)  # NaN would sort first

    peaks = ops.reduce(passed(scores), "maximum", [0], keepdims=False)
    columns = ops.flat_nonzero(ops.less(threshold, peaks))
    scores = passed(ops.gather(scores, [columns], 1))
    passes = ops.cast(ops.less(threshold, scores), dtypes.int64)
    return scores, ops.reduce(passes, "add", [1], keepdims=False), columns


def _corners(boxes: Node, is_centered: bool) -> Node:
    """Four rows: the two low coordinates of each box, then the two high ones."""
    rows = ops.transpose(boxes, (1, 0))
    a, b = ops.narrow(rows, 0, 0, 2), ops.narrow(rows, 0, 2, 2)
    if is_centered:
        return ops.concat([a - b / 2, a + b / 2], 0)
    return ops.concat([ops.minimum(a, b), ops.maximum(a, b)], 0)


def _survivors(corners: Node, max_overlap: Node, quota: Dim) -> Node:
    """The positions of the boxes that stay, given at least one box and the best ones first."""
    count = corners.shape[1]
    nowhere = dtypes.highest(dtypes.int32)

    def keep_leader(_: Symbol, state: list[Node]) -> list[Node]:
        """`waiting` holds the position of each box that is still undecided."""
        leader, waiting = state[1:]
        overlap = _overlap(corners, ops.gather(corners, [leader], 1))
        is_done = ops.bit_or(ops.less(max_overlap, overlap), ops.equal(waiting, leader))
        waiting = ops.where(is_done, nowhere, waiting)
        next_leader = ops.reduce(waiting, "minimum", [0])
        return [ops.less(next_leader, nowhere), next_leader, waiting, ops.reshape(leader, ())]

    fits = require_at_most(count, int(nowhere), "the number of boxes that pass the threshold")
    everything = ops.cast(ops.requiring(ops.iota(count), fits), dtypes.int32)
    start = [ops.constant([True]), ops.constant([0], dtypes.int32), everything]
    return ops.loop(keep_leader, start, limit=quota, conditional=True)[3]


def _overlap(a: Node, b: Node) -> Node:
    """Intersection over union. It is NaN for two empty boxes, which exceeds no threshold."""
    (top_a, left_a, bottom_a, right_a), (top_b, left_b, bottom_b, right_b) = (
        [ops.squeeze(ops.narrow(corners, 0, k, 1), [0]) for k in range(4)] for corners in (a, b)
    )
    height = ops.maximum(ops.minimum(bottom_a, bottom_b) - ops.maximum(top_a, top_b), 0)
    width = ops.maximum(ops.minimum(right_a, right_b) - ops.maximum(left_a, left_b), 0)
    areas = (bottom_a - top_a) * (right_a - left_a) + (bottom_b - top_b) * (right_b - left_b)
    shared = height * width
    return shared / (areas - shared)
