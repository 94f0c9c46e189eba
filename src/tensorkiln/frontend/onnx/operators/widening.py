"""Lets converters that do arithmetic ignore float16 and bfloat16: they work in float32."""

from collections.abc import Callable, Sequence
from typing import Any

from tensorkiln import dtypes, ops
from tensorkiln.graph import Node

_HALVES = ("float16", "bfloat16")


def call_widened(
    op_type: str, convert: Callable[..., Sequence[Any]], operands: Sequence[Any]
) -> Sequence[Any]:
    halves = [x for x in operands if isinstance(x, Node) and x.dtype.name in _HALVES]
    if not halves:
        return convert(*operands)
    results = convert(*(ops.cast(x, dtypes.float32) if x in halves else x for x in operands))
    return [ops.cast(x, halves[0].dtype) if x.dtype == dtypes.float32 else x for x in results]
