"""Batch inference as a stage of a Ray Data pipeline, between Arrow's columns and tensors."""

import math
import os
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import ray

from tensorkiln import api, dtypes
from tensorkiln.api.compilation import thread_count
from tensorkiln.api.runner import Runner
from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError
from tensorkiln.runtime.arguments import unknown_name
from tensorkiln.runtime.runner.batching import Batching
from tensorkiln.signature import TensorSpec

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def infer(
    dataset: Any,
    model: Any,
    *,
    columns: Mapping[str, str] | None = None,
    constants: Mapping[str, Any] | None = None,
    batch_size: int = 64,
    threads: int = 1,
    workers: int | None = None,
    allow_row_mixing: bool = False,
    **options: Any,
) -> Any:
    """A dataset with a further column for each of the model's outputs.

    `model` is an Executable, or anything that `compile` takes. It is compiled once, here. An input
    comes from the column of its name, unless `columns` gives another or `constants` a value.

    Each worker reserves `threads` cores. Without a count of `workers`, Ray adds them as it needs.
    `options` go to `map_batches`.
    """
    executable = _executable(model)
    columns, constants = dict(columns or {}), dict(constants or {})
    names = [spec.name for spec in executable.inputs]
    if unknown := columns.keys() - set(names):
        raise InputError(f"columns: {unknown_name('input', min(unknown), names)}")
    batching = {"max_batch": batch_size, "max_wait": 0, "allow_row_mixing": allow_row_mixing}
    _check_batching(executable, batch_size, allow_row_mixing)
    # As an array, it is sent to each node once, and its workers share that copy.
    saved = ray.put(np.frombuffer(api.save_buffer(executable), np.uint8))
    sources = {name: columns.get(name, name) for name in names if name not in constants}
    threads = thread_count(threads)
    return dataset.map_batches(
        Infer,
        fn_constructor_args=([saved], threads, batching, sources, constants),
        batch_size=batch_size,
        batch_format="pyarrow",
        **{"compute": ray.data.ActorPoolStrategy(size=workers), "num_cpus": threads, **options},
    )


def _executable(model: Any) -> api.Executable:
    if isinstance(model, str | os.PathLike) and os.fspath(model).endswith(".kiln"):
        model = api.load(model)
    return model if isinstance(model, api.Executable) else api.compile(model)


def _check_batching(executable: api.Executable, batch_size: int, allow_row_mixing: bool) -> None:
    """Workers would find the same faults, but only once the pipeline runs."""
    if not isinstance(batch_size, int) or batch_size < 1:
        raise InputError(f"batch_size must be a positive integer, not {batch_size!r}.")
    if (reason := executable._image.row_mixing) and not allow_row_mixing:
        raise InputError(
            f"A row's results could depend on the others in its batch: {reason}.\n"
            "  Accept that with allow_row_mixing=True."
        )
    Batching(executable._image, batch_size, {}, allow_row_mixing)


class Infer:
    """A worker. `saved` is in a list so that Ray passes the reference, not what it refers to."""

    def __init__(
        self,
        saved: list[Any],
        threads: int,
        batching: dict[str, Any],
        sources: dict[str, str],
        constants: dict[str, Any],
    ) -> None:
        executable = api.load_buffer(ray.get(saved[0]).data, threads=threads)
        # The runner fits any number of rows to a model whose batch is fixed.
        self._runner = Runner(executable, **batching)
        self._specs = {spec.name: spec for spec in executable.inputs}
        self._sources, self._constants = sources, constants

    def __call__(self, table: pa.Table) -> pa.Table:
        for name, source in self._sources.items():
            if source not in table.column_names:
                raise InputError(
                    f"The input '{name}' needs a column '{source}'. "
                    f"The dataset has: {', '.join(table.column_names)}."
                )
        given = {name: table[source].combine_chunks() for name, source in self._sources.items()}
        groups = rows_by_shape(list(given.values()))
        if len(groups) == 1:
            results = [self._run(given)]
        else:
            results = [self._run({k: x.take(rows) for k, x in given.items()}) for rows in groups]
        order = np.argsort(np.concatenate(groups))
        for spec in self._runner.outputs:
            column = pa.concat_arrays([as_column(spec, result[spec.name]) for result in results])
            if spec.name in table.column_names:
                table = table.drop_columns([spec.name])
            table = table.append_column(spec.name, column.take(order) if groups[1:] else column)
        return table

    def _run(self, given: dict[str, pa.Array]) -> Any:
        inputs = {name: as_array(self._specs[name], column) for name, column in given.items()}
        return self._runner.submit(inputs | self._constants).result()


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
