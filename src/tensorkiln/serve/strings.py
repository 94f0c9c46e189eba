"""BYTES tensors as raw data: each element is a 32-bit length, and then its content."""

import struct
from collections.abc import Iterable

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.serve.backend import ServeError

_LENGTH = struct.Struct("<I")


def join_strings(elements: Iterable[object]) -> bytes:
    """As in Triton, an element that isn't bytes is written as its `str`."""
    strings = [x if isinstance(x, bytes) else str(x).encode() for x in elements]
    return b"".join([part for x in strings for part in (_LENGTH.pack(len(x)), x)])


def split_strings(name: str, raw: bytes | memoryview, most: int | None = None) -> Array:
    strings: list[bytes] = []
    end = 0
    while end < len(raw):
        if len(strings) == most:
            raise ServeError(f"'{name}' has {len(raw) - end} bytes after its {most} elements.")
        start = end + _LENGTH.size
        if start > len(raw) or (end := start + _LENGTH.unpack_from(raw, end)[0]) > len(raw):
            raise ServeError(f"Element {len(strings)} of '{name}' runs past the end of its data.")
        strings.append(bytes(raw[start:end]))
    return np.array(strings, object)
