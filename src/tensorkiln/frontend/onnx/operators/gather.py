"""Operators that pick elements, by their positions or by their values."""

from collections.abc import Sequence

from tensorkiln import dtypes, ops
from tensorkiln.frontend.onnx.operators import static
from tensorkiln.frontend.onnx.operators.common import along, as_scalar, check_rank, count
from tensorkiln.frontend.onnx.operators.registry import converts
from tensorkiln.graph import Node
from tensorkiln.ops.type_rules import check
from tensorkiln.symbolic import product


@converts("Gather")
def gather(data: Node, indices: Node, *, axis: int = 0) -> Node:
    return ops.gather(data, [indices], axis)


@converts("GatherElements")
def gather_elements(data: Node, indices: Node, *, axis: int = 0) -> Node:
    check(data.rank == indices.rank, "the data and the indices must have one rank")
    return ops.take_along_axis(data, indices, ops.normalize_axis(axis, data.rank))


@converts("GatherND")
def gather_nd(data: Node, indices: Node, *, batch_dims: int = 0) -> Node:
    check(0 <= batch_dims < min(data.rank, indices.rank), f"batch_dims can't be {batch_dims}")
    [depth] = static.fixed(indices.shape[-1:], "the length of GatherND's indices")
    check(0 < depth <= data.rank - batch_dims, f"{depth} indices don't fit the data")
    coordinates = [ops.positions(indices.shape[:-1], axis) for axis in range(batch_dims)]
    coordinates += [ops.squeeze(ops.narrow(indices, -1, k, 1), [-1]) for k in range(depth)]
    return ops.gather(data, coordinates)


@converts("OneHot")
def one_hot_without_wrapping(indices: Node, depth: Node, values: Node, *, axis: int = -1) -> Node:
    [size] = static.sizes(ops.cast(as_scalar(depth), dtypes.int64), "OneHot's depth", low=0)
    check(values.size == 2 or not isinstance(values.size, int), "it needs two values: off and on")
    values = ops.reshape(values, [2])
    hot = ops.unsqueeze(ops.cast(indices, dtypes.int64), [axis])
    classes = ops.iota(size)
    off, on = (as_scalar(ops.narrow(values, 0, k, 1)) for k in range(2))
    return ops.where(ops.equal(hot, along(classes, axis % hot.rank, hot.rank)), on, off)


@converts("OneHot", since=11)
def one_hot(indices: Node, depth: Node, values: Node, *, axis: int = -1) -> Node:
    indices = ops.cast(indices, dtypes.int64)
    from_end = indices + as_scalar(ops.cast(depth, dtypes.int64))
    wrapped = ops.where(ops.less(indices, 0), from_end, indices)
    return one_hot_without_wrapping(wrapped, depth, values, axis=axis)


@converts("Trilu")
def triangle(x: Node, k: Node | None = None, *, upper: int = 1) -> Node:
    check_rank(x, at_least=2)
    return ops.triangular(x, 0 if k is None else as_scalar(k), upper=bool(upper))


@converts("ReverseSequence")
def reverse_sequence(x: Node, lengths: Node, *, batch_axis: int = 1, time_axis: int = 0) -> Node:
    check_rank(x, at_least=2)
    check({batch_axis, time_axis} == {0, 1}, "the batch and time axes must be 0 and 1")
    coordinates = [ops.positions(x.shape[:2], axis) for axis in range(2)]
    time = coordinates[time_axis]
    length = along(ops.reshape(lengths, [x.shape[batch_axis]]), batch_axis, 2)
    coordinates[time_axis] = ops.where(ops.less(time, length), length - 1 - time, time)
    return ops.gather(x, coordinates)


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
