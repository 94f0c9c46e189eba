"""Tells which of a caller's arrays share memory, and whether that is as a cache update may."""

import ctypes
from collections.abc import Collection, Mapping

import numpy as np

from tensorkiln.abi import Append
from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError

# An array's handle is its `id`. NumPy's ABI puts the data's address right after the object header,
# and reading it there saves a microsecond for each input and output.
DATA_OFFSET = object.__basicsize__


def _address(array: Array) -> int:
    return ctypes.c_ssize_t.from_address(id(array) + DATA_OFFSET).value


def extends(whole: object, start: object, axis: int) -> bool:
    """Whether they are views like `buffer[:, :n + 1]` and `buffer[:, :n]`."""
    if not (isinstance(whole, np.ndarray) and isinstance(start, np.ndarray)):
        return False
    if (whole.dtype, whole.ndim) != (start.dtype, start.ndim) or axis >= whole.ndim:
        return False
    if whole.strides != start.strides and start.size:
        axes = zip(start.shape, start.strides, whole.strides, strict=True)
        if any(size > 1 and mine != theirs for size, mine, theirs in axes):
            return False
    return not start.size or _address(whole) == _address(start)


def room_in(view: Array, axis: int) -> int:
    """The length along `axis` of a row-major buffer that the view starts, or 0 if there is none."""
    shape, strides, step, room = view.shape, view.strides, view.itemsize, 0
    for number in reversed(range(view.ndim)):
        if shape[number] == 1:
            continue
        if number < axis and not room:
            step //= shape[axis] or 1
            room = max(strides[number] // (step or 1), shape[axis])
            step *= room
        if strides[number] != step:
            return 0
        step *= shape[number]
    return room or shape[axis]


def refuse_overlaps(
    outputs: Mapping[str, Array], inputs: Mapping[str, Array], appends: Collection[Append]
) -> None:
    """A model may have hundreds, so only those whose stretches of memory meet are compared."""
    allowed = {(append.output, append.input): append.axis for append in appends}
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
            axis = allowed.get((name, other_name)) if first < len(inputs) else None
            if (axis is None or not extends(array, other, axis)) and np.shares_memory(array, other):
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
