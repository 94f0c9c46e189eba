"""Operators that pick elements by their values."""

from collections.abc import Sequence

from tensorkiln import dtypes, ops
from tensorkiln.frontend.onnx.operators.common import check_rank
from tensorkiln.frontend.onnx.operators.expectations import count
from tensorkiln.frontend.onnx.operators.gather import gather_elements
from tensorkiln.frontend.onnx.operators.registry import converts
from tensorkiln.graph import Node
from tensorkiln.ops.type_rules import check
from tensorkiln.symbolic import product


@converts("TopK")
def top_k_by_attribute(x: Node, *, k: int, axis: int = -1) -> Sequence[Node]:
    return top_k(x, ops.dims([k]), axis=axis)


@converts("TopK", since=10)
def top_k(x: Node, k: Node, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Sequence[Node]:
    """Without `sorted` any order will do, so it is sorted anyway."""
    best = ops.argsort(x, axis, count=count(k, "TopK's k"), descending=bool(largest))
    return gather_elements(x, best, axis=axis), best


@converts("NonZero")
def nonzero(x: Node) -> Node:
    if x.dtype == dtypes.string:
        x = ops.bit_not(ops.equal(x, ops.constant("", x.dtype)))
    rows = ops.concat([ops.unsqueeze(each, [0]) for each in ops.nonzero(x)], 0)
    return ops.narrow(rows, 0, 0, x.rank)  # a scalar has no coordinates


@converts("Compress")
def compress(x: Node, condition: Node, *, axis: int | None = None) -> Node:
    check_rank(x, at_least=1)
    check(condition.rank == 1 and condition.dtype == dtypes.bool_, "it needs a list of booleans")
    if axis is None:
        x, axis = ops.reshape(x, [x.size]), 0
    return ops.gather(x, [ops.flat_nonzero(condition)], axis)


@converts("Unique")
def unique(x: Node, *, axis: int | None = None, sorted: int = 1) -> Sequence[Node]:
    if axis is None:
        x, axis = ops.reshape(x, [x.size]), 0
    axis = ops.normalize_axis(axis, x.rank)
    keys = x
    if x.dtype == dtypes.string:
        keys = ops.host_call("string_ranks", x, dtype=dtypes.int64, shape=x.shape)
    keys = ops.transpose(keys, (axis, *range(axis), *range(axis + 1, x.rank)))
    rows = ops.reshape(keys, (keys.shape[0], product(keys.shape[1:])))
    distinct = ops.distinct_rows(rows, by_occurrence=not sorted)
    return ops.gather(x, [distinct.firsts], axis), *distinct
