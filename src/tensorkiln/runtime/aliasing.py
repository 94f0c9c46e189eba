"""Tells which of a caller's arrays share memory, and whether that is as an alias allows."""

import ctypes
from collections.abc import Collection, Mapping

import numpy as np

from tensorkiln.abi import Alias
from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError

# An array's handle is its `id`. NumPy's ABI puts the data's address right after the object header,
# and reading it there saves a microsecond for each input and output.
DATA_OFFSET = object.__basicsize__


def _address(array: Array) -> int:
    return ctypes.c_ssize_t.from_address(id(array) + DATA_OFFSET).value


def is_shared(whole: object, start: object, axis: int | None) -> bool:
    """Whether they are one view, or like `buffer[:, :n + 1]` and `buffer[:, :n]` along `axis`."""
    if not (isinstance(whole, np.ndarray) and isinstance(start, np.ndarray)):
        return False
    if (whole.dtype, whole.ndim) != (start.dtype, start.ndim):
        return False
    if any(
        a != b and n != axis for n, (a, b) in enumerate(zip(whole.shape, start.shape, strict=True))
    ):
        return False
    if whole.strides != start.strides and start.size:
        axes = zip(start.shape, start.strides, whole.strides, strict=True)
        if any(size > 1 and mine != theirs for size, mine, theirs in axes):
            return False
    return not start.size or _address(whole) == _address(start)


def capacity_of(view: Array, axis: int) -> int:
    """The length along `axis` of a row-major buffer that the view starts, or 0 if there is none."""
    shape, strides, step, capacity = view.shape, view.strides, view.itemsize, 0
    for number in reversed(range(view.ndim)):
        if shape[number] == 1:
            continue
        if number < axis and not capacity:
            step //= shape[axis] or 1
            capacity = max(strides[number] // (step or 1), shape[axis])
            step *= capacity
        if strides[number] != step:
            return 0
        step *= shape[number]
    return capacity or shape[axis]


def refuse_overlaps(
    outputs: Mapping[str, Array], inputs: Mapping[str, Array], aliases: Collection[Alias]
) -> None:
    """A model may have hundreds of arrays, so only those whose address ranges meet are compared."""
    allowed = {(alias.output, alias.input): alias.axis for alias in aliases}
    arrays = [*inputs.items(), *outputs.items()]
    spans = [(*_span(array), number) for number, (_, array) in enumerate(arrays) if array.size]
    still_open: list[tuple[int, int]] = []
    for start, end, number in sorted(spans):
        still_open = [earlier for earlier in still_open if earlier[0] > start]
        for _, earlier in still_open:
            first, second = sorted((earlier, number))
            if second < len(inputs):
                continue
            (other_name, other), (name, array) = arrays[first], arrays[second]
            is_alias = first < len(inputs) and (name, other_name) in allowed
            is_allowed = is_alias and is_shared(array, other, allowed[name, other_name])
            if not is_allowed and np.shares_memory(array, other):
                raise InputError(f"out['{name}'] overlaps '{other_name}'.")
        still_open.append((end, number))


def _span(array: Array) -> tuple[int, int]:
    start = end = _address(array)
    for size, stride in zip(array.shape, array.strides, strict=True):
        if stride < 0:
            start += (size - 1) * stride
        else:
            end += (size - 1) * stride
    return start, end + array.itemsize
