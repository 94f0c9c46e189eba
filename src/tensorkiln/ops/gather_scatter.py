"""Reading and writing elements at positions that are themselves data."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError
from tensorkiln.graph import Node, Op, Type
from tensorkiln.ops.movement import broadcast_shapes, broadcast_to
from tensorkiln.ops.reductions import UFUNCS, Combiner, check_combiner
from tensorkiln.ops.type_rules import (
    Inferred,
    check,
    check_same_dtype,
    normalize_axis,
    require_same_shape,
)
from tensorkiln.symbolic import minimum, product, require_at_most


def _infer_gather(data: Node, *indices: Node, axis: int) -> Inferred:
    end = axis + len(indices)
    check(axis < end <= data.rank, f"{len(indices)} indices don't fit {data.rank} axes")
    shape = data.shape[:axis] + indices[0].shape + data.shape[end:]
    needs = []
    for index, size in zip(indices, data.shape[axis:end], strict=True):
        check(dtypes.is_integer(index.dtype), f"indices must be integers, not {index.dtype}")
        needs += require_same_shape(indices[0].shape, index.shape, "indices must have one shape")
        # A kernel uses element 0 in place of a bad index, so that element has to exist.
        needs += require_at_most(minimum(product(shape), 1), size, "an empty axis can't be indexed")
    return Type(data.dtype, shape), needs


def _selection(data: Array, indices: Sequence[Array], axis: int) -> Any:
    if 0 in data.shape[:axis] + data.shape[axis + len(indices) :]:
        # No element is wanted, so no index is bad. NumPy checks them, unless its own are empty.
        shape = data.shape[:axis] + indices[0].shape + data.shape[axis + len(indices) :]
        return (np.empty(shape, np.intp),) * data.ndim
    for index, size in zip(indices, data.shape[axis:], strict=False):
        bad = index[(index < -size) | (index >= size)]
        if bad.size:
            raise InputError(f"index {bad[0]} is out of range for an axis of size {size}")
    return (np.s_[:],) * axis + tuple(indices)


def _evaluate_gather(data: Array, *indices: Array, axis: int) -> Array:
    return np.asarray(data[_selection(data, indices, axis)], data.dtype)


GATHER = Op("gather", "other", _infer_gather, _evaluate_gather)


def gather(data: Node, indices: Sequence[Node], axis: int = 0) -> Node:
    """NumPy's `data[:, :, i, j]`, with `axis` colons before the indices, which broadcast.

    Negative indices count from the end. One that is out of range makes the run fail.
    """
    shape = broadcast_shapes(*(index.shape for index in indices))
    stretched = (broadcast_to(index, shape) for index in indices)
    return GATHER(data, *stretched, axis=normalize_axis(axis, data.rank))


def _infer_scatter(
    data: Node, updates: Node, *indices: Node, axis: int, combine: Combiner | None
) -> Inferred:
    check_same_dtype(data, updates)
    if combine:
        check_combiner(combine, data.dtype)
    picked, needs = _infer_gather(data, *indices, axis=axis)
    fitting = require_same_shape(picked.shape, updates.shape, "the updates must fit the indices")
    return data.type, [*needs, *fitting]


def _evaluate_scatter(
    data: Array, updates: Array, *indices: Array, axis: int, combine: Combiner | None
) -> Array:
    result = data.copy()
    if combine:
        UFUNCS[combine].at(result, _selection(data, indices, axis), updates)
    else:
        result[_selection(data, indices, axis)] = updates
    return result


SCATTER = Op("scatter", "update", _infer_scatter, _evaluate_scatter)


def scatter(
    data: Node,
    indices: Sequence[Node],
    updates: Node,
    axis: int = 0,
    combine: Combiner | None = None,
) -> Node:
    """`data`, with the elements that `gather` would read replaced, or combined with the updates.

    Updates broadcast, and apply in order: where an index repeats, the last one wins.
    """
    picked = gather(data, indices, axis)
    updates = broadcast_to(updates, picked.shape)
    return SCATTER(data, updates, *picked.inputs[1:], combine=combine, **picked.attrs)
