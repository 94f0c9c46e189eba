"""Operators that write elements at positions that are themselves data."""

from collections.abc import Sequence
from typing import Literal

from tensorkiln import dtypes, ops
from tensorkiln.frontend.onnx.operators.common import along, check_rank, counts, shaped
from tensorkiln.frontend.onnx.operators.conv_pool import explicit_window
from tensorkiln.frontend.onnx.operators.registry import Ints, converts
from tensorkiln.graph import Node
from tensorkiln.ops.reductions import Combiner
from tensorkiln.ops.type_rules import check, check_same_dtype
from tensorkiln.symbolic import product, require_at_most

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]

_ON_NUMBERS: dict[str, Combiner] = {"add": "add", "mul": "mul", "max": "maximum", "min": "minimum"}
_ON_BOOLS: dict[str, Combiner] = {**_ON_NUMBERS, "add": "maximum", "mul": "minimum"}


def _scatter(data: Node, indices: Sequence[Node], updates: Node, reduction: Reduction) -> Node:
    if reduction == "mean":
        return _scatter_mean(data, indices, updates)
    combiners = _ON_BOOLS if data.dtype == dtypes.bool_ else _ON_NUMBERS
    return ops.scatter(data, indices, updates, combine=combiners.get(reduction))


def _scatter_mean(data: Node, indices: Sequence[Node], updates: Node) -> Node:
    """An element's old value takes part in its mean. Integers round down."""
    check_same_dtype(data, updates)
    is_float = dtypes.is_float(data.dtype)
    check(is_float or dtypes.is_integer(data.dtype), f"there is no mean of {data.dtype}")
    wide = dtypes.float64 if is_float else dtypes.uint64 if data.dtype.kind == "u" else dtypes.int64

    def total(old: Node, new: Node) -> Node:
        return ops.scatter(old, indices, new, combine="add")

    old, new = ops.cast(data, wide), ops.cast(updates, wide)
    count = total(ops.full(data.shape, 1, wide), ops.constant(1, wide))
    if is_float:
        return ops.cast(total(old, new) / count, data.dtype)
    # Adding the quotients and the remainders apart can't overflow.
    shares = ops.gather(count, indices)
    whole, left = total(old / count, new / shares), total(ops.rem(old, count), ops.rem(new, shares))
    return ops.cast(whole + (left - ops.mod(left, count)) / count, data.dtype)


@converts("Scatter")
@converts("ScatterElements")
def scatter_elements(
    data: Node, indices: Node, updates: Node, *, axis: int = 0, reduction: Reduction = "none"
) -> Node:
    check(data.rank == indices.rank, "the data and the indices must have one rank")
    coordinates = [ops.positions(indices.shape, other) for other in range(data.rank)]
    coordinates[ops.normalize_axis(axis, data.rank)] = indices
    return _scatter(data, coordinates, shaped(updates, indices.shape, "the updates"), reduction)


@converts("ScatterND")
def scatter_nd(data: Node, indices: Node, updates: Node, *, reduction: Reduction = "none") -> Node:
    check_rank(indices, at_least=1)
    listed = indices.shape[:-1]
    depth = len(listed) + data.rank - updates.rank  # the ranks tell it even if the shapes don't
    check(0 <= depth <= data.rank, "the ranks of the data, indices and updates don't fit together")
    indices = shaped(indices, (*listed, depth), "the indices")
    updates = shaped(updates, listed + data.shape[depth:], "the updates")
    if depth == 0:  # each update is to the whole tensor
        whole = [ops.full(listed, 0, dtypes.int64)]
        return ops.squeeze(_scatter(ops.unsqueeze(data, [0]), whole, updates, reduction), [0])
    coordinates = [ops.squeeze(ops.narrow(indices, -1, k, 1), [-1]) for k in range(depth)]
    return _scatter(data, coordinates, updates, reduction)


@converts("TensorScatter")
def update_cache(
    cache: Node,
    update: Node,
    starts: Node | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Node:
    axis = ops.normalize_axis(axis, cache.rank)
    check(axis > 0, "its axis can't be the batch")
    check(update.rank == cache.rank, "the cache and the update must have one rank")
    fits = require_at_most(update.shape[axis], cache.shape[axis], "the update must fit the cache")
    update = shaped(update, ops.with_size(cache.shape, axis, update.shape[axis]), "the update")
    *others, time = (ops.positions(update.shape[: axis + 1], k) for k in range(axis + 1))
    if starts is not None:
        time += along(shaped(starts, cache.shape[:1], "write_indices"), 0, axis + 1)
    if mode == "circular":
        time = ops.mod(time, ops.dims(cache.shape[axis]))
    return ops.scatter(cache, [*others, time], ops.requiring(update, fits))


@converts("MaxUnpool")
def max_unpool(
    x: Node,
    indices: Node,
    output_shape: Node | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Node:
    window = explicit_window(x, kernel_shape, strides, (), pads)
    if output_shape is None:
        axes = zip(x.shape[2:], window.strides, window.sizes, window.pads, strict=True)
        sizes = ((n - 1) * stride + taps - sum(padding) for n, stride, taps, padding in axes)
        shape = (*x.shape[:2], *sizes)
    else:
        shape = counts(output_shape, x.rank, "MaxUnpool's output_shape")
    blank = ops.full((product(shape),), 0, x.dtype)
    return ops.reshape(ops.scatter(blank, [shaped(indices, x.shape, "the indices")], x), shape)
