"""Operators that write elements at positions that are themselves data."""

from typing import Literal

from tensorkiln import dtypes, ops
from tensorkiln.frontend.onnx.operators.common import along, check_rank, counts, shaped
from tensorkiln.frontend.onnx.operators.conv_pool import explicit_window
from tensorkiln.frontend.onnx.operators.registry import Ints, converts
from tensorkiln.graph import Node
from tensorkiln.ops.nn.scatter import Reduction, scatter_reduce
from tensorkiln.ops.type_rules import check
from tensorkiln.symbolic import product, require_at_most


@converts("Scatter")
@converts("ScatterElements")
def scatter_elements(
    data: Node, indices: Node, updates: Node, *, axis: int = 0, reduction: Reduction = "none"
) -> Node:
    check(data.rank == indices.rank, "the data and the indices must have one rank")
    coordinates = [ops.positions(indices.shape, other) for other in range(data.rank)]
    coordinates[ops.normalize_axis(axis, data.rank)] = indices
    return scatter_reduce(
        data, coordinates, shaped(updates, indices.shape, "the updates"), reduction
    )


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
        return ops.squeeze(scatter_reduce(ops.unsqueeze(data, [0]), whole, updates, reduction), [0])
    coordinates = [ops.squeeze(ops.narrow(indices, -1, k, 1), [-1]) for k in range(depth)]
    return scatter_reduce(data, coordinates, updates, reduction)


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
