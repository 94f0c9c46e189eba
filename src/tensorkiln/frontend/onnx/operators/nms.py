"""NonMaxSuppression."""

from typing import Literal

from tensorkiln import ops
from tensorkiln.frontend.onnx.operators.common import as_scalar, check_float, shaped
from tensorkiln.frontend.onnx.operators.registry import converts
from tensorkiln.graph import Node
from tensorkiln.ops.nn.nms import suppress
from tensorkiln.ops.type_rules import check


@converts("NonMaxSuppression")
def non_max_suppression(
    boxes: Node,
    scores: Node,
    most_per_class: Node | None = None,
    iou_threshold: Node | None = None,
    score_threshold: Node | None = None,
    *,
    center_point_box: Literal[0, 1] = 0,
) -> Node:
    check_float(scores)
    check(scores.rank == 3, "the scores must be (batch, classes, boxes)")
    batch, _, length = scores.shape
    return suppress(
        shaped(boxes, (batch, length, 4), "the boxes"),
        scores,
        _given(most_per_class) or ops.dims(0),
        _given(iou_threshold) or ops.constant(0, boxes.dtype),
        _given(score_threshold),
        is_centered=bool(center_point_box),
    )


def _given(operand: Node | None) -> Node | None:
    return None if operand is None or operand.size == 0 else as_scalar(operand)
