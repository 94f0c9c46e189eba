"""Passes messages and their tensors between two processes, each writing in a pool of its own.

Pipes carry only 8-byte words: the handle of a block to read, or that handle plus 1, which returns
the block to its owner. In a block, a string is a 32-bit length and its bytes:

    length of the data | the message, as a string | padding | data: each tensor, aligned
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
ToServer = Executed | Reply | Call | Cancel | Ask | Answer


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
            number, shape = type_number(array.dtype), array.shape
            if number is None:
                raise TypeError(f"'{name}' has dtype {array.dtype}, which Triton has no type for.")
            if number == STRING:
                array = np.frombuffer(join_strings(array.flat), np.uint8)
            length = array.nbytes
            placed.append((name, number, shape, self.length, length))
            self.pieces.append((self.length, array))
            self.length += length + -length % ALIGNMENT
        return placed


class Payload(np.ndarray[Any, Any]):
    """A message's data. Every array that views it keeps it alive, and then it is given back."""

    __slots__ = ("channel", "handle")
    channel: "Channel"
    handle: int

    def arrays(self, placed: list[TensorRef]) -> dict[str, Array]:
        arrays: dict[str, Array] = {}
        for name, number, shape, offset, length in placed:
            if number == STRING:
                raw = self.data[offset : offset + length]
                arrays[name] = split_strings(name, raw).reshape(shape)
            else:
                dtype = DTYPES[number] if number != BFLOAT16 else dtypes.named("bfloat16")
                arrays[name] = np.ndarray(shape, dtype, self, offset)
        return arrays

    def __del__(self) -> None:
        # A model could reach this as an array's `base`, and make a slice or a copy, of this class.
        if channel := getattr(self, "channel", None):
            channel.release(self.handle, self.size)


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
        """Write a message into the pool, and return the words to send."""
        text = self._encode(message)
        length = parcel.length if parcel else 0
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
        return self.receipts() + _WORD.pack(handle)

    def receipts(self) -> bytes:
        words = b""
        try:
            while self._receipts:
                words += self._receipts.popleft()
        except IndexError:  # another thread took the last one
            pass
        return words

    def unpack(self, words: bytes) -> Iterator[tuple[Any, Payload]]:
        for (word,) in _WORD.iter_unpack(words):
            if word & 1:
                self.pool.free(word - 1)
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
        payload = Payload(length, dtypes.uint8, memory, start)
        payload.channel, payload.handle = self, handle
        return self._decode(memory[text:end]), payload

    def release(self, handle: int, length: int) -> None:
        self._receipts.append(_WORD.pack(handle + 1))
        if length >= URGENT_BYTES or len(self._receipts) % MAX_HELD_RECEIPTS == 0:
            self._remind()

    def close(self) -> None:
        """Let go of both pools. Arrays that are still in use stay valid."""
        self._remind = lambda: None
        del self.pool, self._theirs
