"""Scatters that combine what meets in one place."""

from collections.abc import Sequence
from typing import Literal

from tensorkiln import dtypes, ops
from tensorkiln.graph import Node
from tensorkiln.ops.reductions import Combiner
from tensorkiln.ops.type_rules import check, check_same_dtype

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]

_ON_NUMBERS: dict[str, Combiner] = {"add": "add", "mul": "mul", "max": "maximum", "min": "minimum"}
_ON_BOOLS: dict[str, Combiner] = {**_ON_NUMBERS, "add": "maximum", "mul": "minimum"}


def scatter_reduce(
    data: Node,
    indices: Sequence[Node],
    updates: Node,
    reduction: Reduction,
    *,
    include_self: bool = True,
) -> Node:
    """Unless `include_self`, an element's old value takes no part where it gets an update."""
    combine = (_ON_BOOLS if data.dtype == dtypes.bool_ else _ON_NUMBERS).get(reduction)
    if not include_self:
        neutral = ops.identity_of(combine or "add", data.dtype)
        data = ops.scatter(data, indices, ops.constant(neutral, data.dtype))
    if reduction == "mean":
        return _scatter_mean(data, indices, updates, include_self)
    return ops.scatter(data, indices, updates, combine=combine)


def _scatter_mean(data: Node, indices: Sequence[Node], updates: Node, include_self: bool) -> Node:
    """Integers round down."""
    check_same_dtype(data, updates)
    is_float = dtypes.is_float(data.dtype)
    check(is_float or dtypes.is_integer(data.dtype), f"there is no mean of {data.dtype}")
    wide = dtypes.float64 if is_float else dtypes.uint64 if data.dtype.kind == "u" else dtypes.int64

    def total(old: Node, new: Node) -> Node:
        return ops.scatter(old, indices, new, combine="add")

    old, new = ops.cast(data, wide), ops.cast(updates, wide)
    count = total(ops.full(data.shape, include_self, wide), ops.constant(1, wide))
    count = count if include_self else ops.maximum(count, 1)
    if is_float:
        return ops.cast(total(old, new) / count, data.dtype)
    # Adding the quotients and the remainders apart can't overflow.
    shares = ops.gather(count, indices)
    whole, left = total(old / count, new / shares), total(ops.rem(old, count), ops.rem(new, shares))
    return ops.cast(whole + (left - ops.mod(left, count)) / count, data.dtype)
