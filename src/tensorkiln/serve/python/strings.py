"""Tensors of strings as bytes: each element is a 32-bit length, and then its content."""

import struct

import numpy as np

from tensorkiln.dtypes import Array

_LENGTH = struct.Struct("<I")


def encode_strings(array: Array) -> bytes:
    """As in Triton, an element that isn't bytes is written as its `str`."""
    parts = []
    for element in array.flat:
        data = element if isinstance(element, bytes) else str(element).encode()
        parts += [_LENGTH.pack(len(data)), data]
    return b"".join(parts)


def decode_strings(data: memoryview) -> Array:
    elements, end = [], 0
    while end < len(data):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(data, end)[0]
        if end > len(data):
            raise ValueError("The last string is cut short.")
        elements.append(bytes(data[start:end]))
    return np.array(elements, object)
