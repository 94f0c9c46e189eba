"""Converts between Arrow's columns and tensors whose first axis is the rows."""

import math
from collections import defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorkiln import dtypes
from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError
from tensorkiln.signature import TensorSpec

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def rows_by_shape(columns: list[pa.Array]) -> list[Array]:
    """Groups of rows that can run together. Padding them to one shape could change results."""
    shapes = [_row_shapes(column) for column in columns]
    groups: defaultdict[tuple[object, ...], list[int]] = defaultdict(list)
    for row, key in enumerate(zip(*shapes, strict=True)):
        groups[key].append(row)
    return [np.array(rows) for rows in groups.values()] or [np.arange(0)]


def _row_shapes(column: pa.Array) -> list[tuple[int, ...]]:
    """Each row's first element stands for its others."""
    if hasattr(column, "to_numpy_ndarray"):  # Arrow's tensors, and Ray's
        return [np.shape(row) for row in column.to_numpy_ndarray()]
    if not isinstance(column.type, _LISTS):
        return [()] * len(column)
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    firsts = column.flatten().take((np.cumsum(lengths) - lengths)[lengths > 0])
    inner = iter(_row_shapes(firsts))
    return [(length, *next(inner)) if length else (0,) for length in lengths.tolist()]


def as_array(spec: TensorSpec, column: pa.Array) -> Array:
    """The rows must have one shape. If the input's is fixed, they may be flat, or single values."""
    array = _dense(spec.name, column)
    sizes = [size for size in spec.shape[1:] if isinstance(size, int)]
    is_flat = array.ndim <= 2 and len(sizes) == len(spec.shape) - 1
    if is_flat and math.prod(array.shape[1:]) == math.prod(sizes):
        array = array.reshape(len(array), *sizes)
    if array.dtype.kind not in "iuf" or array.dtype == spec.dtype:
        return array
    # Tables tend to hold 64-bit numbers, whatever they are for.
    if dtypes.is_float(spec.dtype):
        return array.astype(spec.dtype)
    if dtypes.is_integer(spec.dtype) and dtypes.is_integer(array.dtype):
        if not np.array_equal(narrowed := array.astype(spec.dtype), array):
            raise InputError(f"The column for '{spec.name}' has values beyond {spec.dtype}.")
        return narrowed
    return array


def _dense(name: str, column: pa.Array) -> Array:
    if column.null_count:
        raise InputError(f"The column for '{name}' has nulls. Fill them or drop their rows first.")
    if hasattr(column, "to_numpy_ndarray"):
        rows = column.to_numpy_ndarray()
        return np.stack(rows) if rows.dtype == object else np.asarray(rows)
    if not isinstance(column.type, _LISTS):
        return np.asarray(column.to_numpy(zero_copy_only=False))
    lengths = pc.unique(pc.list_value_length(column)).to_pylist() or [0]
    if len(lengths) > 1:
        raise InputError(f"A row of the column for '{name}' has lists of unequal lengths.")
    values = _dense(name, column.flatten())
    return values.reshape(len(column), lengths[0], *values.shape[1:])


def as_column(spec: TensorSpec, array: Array) -> pa.Array:
    """Nested lists, which any reader of Parquet knows. Their type is the same for every batch."""
    if array.dtype == dtypes.string:
        column = pa.array(array.ravel(), pa.string())
    else:
        column = pa.array(array.astype(dtypes.widened(array.dtype), copy=False).ravel())
    for axis in range(array.ndim - 1, 0, -1):
        size = array.shape[axis]
        if isinstance(spec.shape[axis], int) and size:
            column = pa.FixedSizeListArray.from_arrays(column, size)
        else:
            offsets = np.arange(math.prod(array.shape[:axis]) + 1) * size
            column = pa.LargeListArray.from_arrays(offsets, column)
    return column
