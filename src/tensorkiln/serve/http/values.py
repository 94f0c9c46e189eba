"""Tensors as JSON arrays."""

import operator
import struct
from collections.abc import Sequence
from itertools import accumulate, chain
from typing import Any

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.serve.backend import ServeError
from tensorkiln.serve.datatypes import DTYPES, element_count, shaped

_NUMBERS = frozenset({int, float})
_TYPES = dict.fromkeys(DTYPES, _NUMBERS) | {
    "BOOL": frozenset({bool, int}),
    "BYTES": frozenset({str}),
}
_WORDS = {
    bool: "true or false",
    str: "a string",
    list: "an array",
    dict: "an object",
    type(None): "null",
}


def decode_values(name: str, datatype: str, shape: Sequence[int], data: Any, deepest: int) -> Array:
    """`data` is flat, or nested as the shape says."""
    element_count(name, datatype, shape)
    flat = data if type(data) is list else [data]
    if flat and type(flat[0]) is list:
        flat = _flattened(name, shape, flat, deepest)
    types = set(map(type, flat))
    if not types <= _TYPES[datatype]:
        position = next(n for n, x in enumerate(flat) if type(x) not in _TYPES[datatype])
        found = _WORDS.get(type(flat[position]), f"the number {flat[position]}")
        raise ServeError(f"'{name}' is {datatype}, but its element {position} is {found}.")
    try:
        return shaped(name, _converted(datatype, flat, types), shape)
    except (OverflowError, struct.error) as error:
        raise ServeError(f"'{name}' has a value that {datatype} can't hold: {error}.") from None


def _flattened(name: str, shape: Sequence[int], data: list[Any], deepest: int) -> list[Any]:
    lengths = [len(data)]
    while data and type(data[0]) is list:
        if len(lengths) >= deepest:
            raise ServeError(
                f"The data of '{name}' is nested more than {deepest} deep. "
                "The server's --max-nesting sets that."
            )
        if set(map(type, data)) != {list} or len(set(map(len, data))) > 1:
            raise ServeError(f"The data of '{name}' is ragged: its rows differ in length.")
        lengths.append(len(data[0]))
        data = list(chain.from_iterable(data))
    # Axes may be merged, as [2, 12] is for [2, 3, 4]. But [3, 2] for [2, 3] is a slip.
    if not {*accumulate(lengths, operator.mul)} <= {*accumulate(shape, operator.mul, initial=1)}:
        raise ServeError(f"The data of '{name}' is nested as {lengths}, but its shape is {shape}.")
    return data


def _converted(datatype: str, flat: list[Any], types: set[type]) -> Array:
    dtype = DTYPES[datatype]
    if datatype == "BYTES":
        return np.array([text.encode() for text in flat], object)
    if dtype.kind in "iub":
        if float in types and (odd := [x for x in flat if x % 1 != 0]):
            raise OverflowError(odd[0])
        if dtype.kind == "b" and (odd := list({*flat} - {0, 1})):
            raise OverflowError(odd[0])
        return np.array(list(map(int, flat)) if float in types else flat, dtype)
    if datatype == "BF16":
        return _converted("FP32", flat, types).astype(dtype)
    # This is quicker than NumPy, and refuses a number that is too large instead of warning of it.
    return np.frombuffer(struct.pack(f"={len(flat)}{dtype.char}", *flat), dtype)


def encode_values(name: str, array: Array) -> list[Any]:
    values: list[Any] = array.ravel().tolist()
    if not array.dtype.hasobject:
        return values
    try:
        return [text.decode() for text in values]
    except UnicodeDecodeError:
        raise ServeError(
            f"'{name}' isn't UTF-8, so JSON can't hold it. Ask for it with binary_data."
        ) from None
