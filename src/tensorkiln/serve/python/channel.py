"""Passes messages and their tensors between two processes, each writing in a pool of its own.

Pipes carry 8-byte words: the handle of a block to read, or that handle plus 1, which returns the
block to its owner. In a block, a string is a 32-bit length and its bytes:

    length of the data | the message, as a string | padding | data: each tensor, aligned

A small message costs less to copy than a block does to keep account of, so it follows its word:

    2 + (length of the message << 16) + (length of the data << 32) | data | the message
"""

import struct
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import msgspec
import numpy as np
from msgspec import Struct

from tensorkiln import dtypes
from tensorkiln.dtypes import Array, DType
from tensorkiln.serve.protocol import join_strings, split_strings
from tensorkiln.serve.python.shared_pool import Pool, PoolView

TensorRef = tuple[str, int, tuple[int, ...], int, int]
"""A tensor in a block: its name, Triton's number for its dtype, its shape, offset and length."""

Failure = tuple[str, str]
"""A message, and the name of a `Status`."""

MetricKind = Literal["counter", "gauge", "histogram"]

ALIGNMENT = 64
READ_SIZE = 4096

# A write of up to 4,096 bytes is never mixed with another thread's. These two together fit in that.
MAX_INLINE_BYTES, MAX_RECEIPTS_AT_ONCE = 1024, 256
_RECEIPT, _INLINE = 1, 2

# Receipts ride with the next message, unless they stand for this many blocks or one this large.
MAX_HELD_RECEIPTS = 64
URGENT_BYTES = 256 << 10

# In the order of Triton's `DataType`, from 1.
_NUMBERED = (
    *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
    *("float16", "float32", "float64", "object"),
)
DTYPES = {number: np.dtype(name) for number, name in enumerate(_NUMBERED, 1)}
STRING, BFLOAT16 = 13, 14
_NUMBERS = {dtype: number for number, dtype in DTYPES.items()}

_HEADER, _WORD = struct.Struct("=QI"), struct.Struct("=Q")


class Message(Struct, array_like=True, tag=True, gc=False):
    pass


class Job(Struct, array_like=True, gc=False):
    """A request. Its sender chooses the `number`, which its replies repeat."""

    number: int
    inputs: list[TensorRef]
    outputs: list[str]
    id: str
    parameters: dict[str, Any]
    trace: str = ""


class Reply(Message):
    """A response: to the server's job, or to a model's call."""

    number: int
    outputs: list[TensorRef] | None = None
    failure: Failure | None = None
    is_final: bool = True
    parameters: dict[str, Any] | None = None


class Cancel(Message):
    number: int


class Acknowledge(Message):
    """The client has room for more responses to a job. `size` includes their overhead."""

    number: int
    size: int


class Consumed(Message):
    """A model has taken one response, with `size` bytes of data, from a stream that it called."""

    number: int
    size: int


class Ask(Message):
    """Calls a method of the other side. The `Answer` repeats the `number`, and 0 asks for none."""

    number: int
    method: str
    arguments: list[Any]


class Answer(Message):
    number: int
    value: Any = None
    error: str | None = None


class Execute(Message):
    """A batch to execute. An empty one only checks that the worker is listening."""

    jobs: list[Job]


class Executed(Message):
    """The model is free for another batch. Times are from `time.monotonic_ns`."""

    replies: list[Reply]
    start: int
    end: int


class Call(Message):
    """A model's request to another model."""

    job: Job
    model: str
    version: int | None
    timeout: float | None
    is_decoupled: bool


ToWorker = Execute | Reply | Cancel | Acknowledge | Ask | Answer
ToServer = Executed | Reply | Call | Cancel | Consumed | Ask | Answer


def type_number(dtype: DType) -> int | None:
    return _NUMBERS.get(dtype) or (BFLOAT16 if dtype.name == "bfloat16" else None)


class Parcel:
    """The tensors that go with one message."""

    __slots__ = ("length", "pieces")

    def __init__(self) -> None:
        self.length = 0
        self.pieces: list[tuple[int, Array]] = []

    def add(self, arrays: Mapping[str, Array]) -> list[TensorRef]:
        placed: list[TensorRef] = []
        for name, array in arrays.items():
            number, shape = _NUMBERS.get(array.dtype) or type_number(array.dtype), array.shape
            if number is None:
                raise TypeError(f"'{name}' has dtype {array.dtype}, which Triton has no type for.")
            if number == STRING:
                array = np.frombuffer(join_strings(array.flat), np.uint8)
            length = array.nbytes
            placed.append((name, number, shape, self.length, length))
            self.pieces.append((self.length, array))
            self.length += length + -length % ALIGNMENT
        return placed


class Block(np.ndarray[Any, Any]):
    """A message's data, in a pool. It is given back once no array views it any more."""

    __slots__ = ("channel", "handle")
    channel: "Channel"
    handle: int

    def __del__(self) -> None:
        # A model could reach this as an array's `base`, and make a slice or a copy, of this class.
        if channel := getattr(self, "channel", None):
            channel.release(self.handle, self.size)


Payload = Block | bytearray


def arrays_in(payload: Payload, placed: list[TensorRef]) -> dict[str, Array]:
    arrays: dict[str, Array] = {}
    for name, number, shape, offset, length in placed:
        if number == STRING:
            raw = memoryview(payload)[offset : offset + length]  # type: ignore[arg-type]
            arrays[name] = split_strings(name, raw).reshape(shape)
        else:
            dtype = DTYPES[number] if number != BFLOAT16 else dtypes.named("bfloat16")
            arrays[name] = np.ndarray(shape, dtype, payload, offset)
    return arrays


class Channel:
    """One process's end of the channel. Any thread may use it.

    `remind` asks for `receipts` to be sent soon. The garbage collector may call it from anywhere.
    """

    def __init__(self, own: int, theirs: int, accepted: Any, remind: Callable[[], object]) -> None:
        self.pool, self._theirs = Pool(own), PoolView(theirs)
        self._encode = msgspec.msgpack.Encoder().encode
        self._decode = msgspec.msgpack.Decoder(accepted).decode
        self._receipts: deque[bytes] = deque()
        self._remind = remind

    def pack(self, message: Message, parcel: Parcel | None = None) -> bytes:
        """What to send for a message, in one write."""
        text = self._encode(message)
        length = parcel.length if parcel else 0
        if len(text) + length > MAX_INLINE_BYTES:
            handle = self._store(text, length, parcel)
            return self.receipts() + _WORD.pack(handle)
        data = bytearray(length)
        for offset, array in parcel.pieces if parcel else ():
            data[offset : offset + array.nbytes] = array.tobytes()
        sent = _WORD.pack(_INLINE | len(text) << 16 | length << 32) + data + text
        return self.receipts() + sent if self._receipts else sent

    def _store(self, text: bytes, length: int, parcel: Parcel | None) -> int:
        end = _HEADER.size + len(text)
        start = end + -end % ALIGNMENT
        handle = self.pool.allocate(start + length)
        self.pool.memory[handle : handle + end] = _HEADER.pack(length, len(text)) + text
        try:
            for offset, array in parcel.pieces if parcel else ():
                self.pool.write(handle + start + offset, array)
        except BaseException:
            self.pool.free(handle)
            raise
        return handle

    def receipts(self) -> bytes:
        words = b""
        try:
            for _ in range(min(len(self._receipts), MAX_RECEIPTS_AT_ONCE)):
                words += self._receipts.popleft()
        except IndexError:  # another thread took the last one
            pass
        return words

    def unpack(self, unread: bytearray) -> Iterator[tuple[Any, Payload]]:
        """Takes the whole messages out of what has been read from a pipe."""
        while len(unread) >= 8:
            (word,) = _WORD.unpack_from(unread)
            if word & _INLINE:
                text = 8 + (word >> 32)
                if len(unread) < (end := text + (word >> 16 & 0xFFFF)):
                    return
                found = self._decode(unread[text:end]), unread[8:text]
                del unread[:end]
                yield found
                continue
            del unread[:8]
            if word & _RECEIPT:
                self.pool.free(word - _RECEIPT)
            else:
                yield self._open(word)

    def _open(self, handle: int) -> tuple[Any, Payload]:
        text = handle + _HEADER.size
        memory = self._theirs.up_to(text)
        length, text_length = _HEADER.unpack_from(memory, handle)
        end = text + text_length
        start = end + -end % ALIGNMENT
        if start + length > len(memory):
            memory = self._theirs.up_to(start + length)
        payload = Block(length, dtypes.uint8, memory, start)
        payload.channel, payload.handle = self, handle
        return self._decode(memory[text:end]), payload

    def release(self, handle: int, length: int) -> None:
        self._receipts.append(_WORD.pack(handle + _RECEIPT))
        if length >= URGENT_BYTES or len(self._receipts) % MAX_HELD_RECEIPTS == 0:
            self._remind()

    def close(self) -> None:
        """Let go of both pools. Arrays that are still in use stay valid."""
        self._remind = lambda: None
        del self.pool, self._theirs
