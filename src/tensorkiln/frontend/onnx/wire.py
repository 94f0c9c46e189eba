"""Cuts the weights out of a serialized model, so that protobuf never sees or copies them.

A message is a run of fields, each a tag and a value, and a nested message is a value with a length.
A small field can hold no large weights and is stepped over whole, so little of a file is read.
"""

import os
from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

from tensorkiln.snapshots import Buffer

# Anything under a page shares its memory with its neighbours, so nothing is gained by mapping it.
MIN_MAPPED_BYTES = 4096
MAX_MESSAGE_DEPTH = 100  # protobuf's own limit

VARINT, FIXED_64, SIZED, FIXED_32 = 0, 1, 2, 5

# For each kind of message, the fields that lead toward tensors, numbered as in onnx.proto.
_CHILDREN: dict[str, dict[int, str]] = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {},
}
_FLOAT_DATA, _RAW_DATA = 4, 9  # a packed list of floats has the same bytes as raw data
_LISTS = (7, 8, 9)  # an attribute that has floats, ints or strings has no tensor


class MalformedError(Exception):
    """The bytes aren't a protobuf message."""


class CutShortError(MalformedError):
    """A field runs past the end of the file."""


class Span(NamedTuple):
    buffer: Buffer
    offset: int
    length: int


class _Field(NamedTuple):
    number: int
    start: int  # of the tag
    value: int  # where the contents start, after any length
    end: int


def slim_model(buffer: Buffer) -> tuple[bytes, dict[bytes, Span]]:
    """The model with a random token in place of each large `raw_data`, and what each stands for."""
    spans: dict[bytes, Span] = {}

    def slim(kind: str, start: int, end: int, depth: int) -> bytes:
        if depth > MAX_MESSAGE_DEPTH:
            raise MalformedError
        # A forest's attributes list millions of numbers, each in a field of its own.
        lists = _LISTS if kind == "attribute" else ()
        fields = list(takewhile(lambda f: f.number not in lists, _fields(buffer, start, end)))
        data = [f for f in fields if kind == "tensor" and f.number in (_FLOAT_DATA, _RAW_DATA)]
        pieces, done = [], start
        for field in fields:
            if field.end - field.value < MIN_MAPPED_BYTES:
                continue
            if child := _CHILDREN[kind].get(field.number):
                smaller = _sized(field.number, slim(child, field.value, field.end, depth + 1))
            elif data == [field]:
                token = os.urandom(16)
                spans[token] = Span(buffer, field.value, field.end - field.value)
                smaller = _sized(_RAW_DATA, token)
            else:
                continue
            pieces += [buffer[done : field.start], smaller]
            done = field.end
        return b"".join([*pieces, buffer[done:end]])

    return slim("model", 0, len(buffer), 0), spans


def _fields(buffer: Buffer, start: int, end: int) -> Iterator[_Field]:
    while start < end:
        tag, value = _read_varint(buffer, start, end)
        number, encoding = tag >> 3, tag & 7
        if encoding == SIZED:
            length, value = _read_varint(buffer, value, end)
            stop = value + length
        elif encoding == VARINT:
            _, stop = _read_varint(buffer, value, end)
        elif encoding in (FIXED_32, FIXED_64):
            stop = value + (4 if encoding == FIXED_32 else 8)
        else:
            raise MalformedError
        if stop > end:
            raise _overrun(buffer, end)
        yield _Field(number, start, value, stop)
        start = stop


def _overrun(buffer: Buffer, end: int) -> MalformedError:
    return CutShortError() if end == len(buffer) else MalformedError()


def _read_varint(buffer: Buffer, position: int, end: int) -> tuple[int, int]:
    """A number in seven-bit groups, lowest first, and the position after it."""
    number = 0
    for shift in range(0, 70, 7):
        if position >= end:
            raise _overrun(buffer, end)
        byte = buffer[position]
        position += 1
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number, position
    raise MalformedError


def _varint(number: int) -> bytes:
    groups = bytearray()
    while number >= 0x80:
        groups.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*groups, number])


def _sized(number: int, contents: bytes) -> bytes:
    return _varint(number << 3 | SIZED) + _varint(len(contents)) + contents
