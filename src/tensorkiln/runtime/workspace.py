"""The memory of one run at a time, and the runtime's answers to what the driver asks."""

import ctypes
import math
import struct
from collections.abc import Generator, Iterator
from itertools import count, islice
from typing import Any

import numpy as np

from tensorkiln import dtypes
from tensorkiln.abi import GROW, POLL, RAISED, Growable, Head, Message
from tensorkiln.binding import unmet_at_run_time
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import InputError, OutOfMemoryError
from tensorkiln.hostcalls import HOST_FUNCTIONS
from tensorkiln.runtime.image import Delivery, HostCall, Image, TooLarge, Unmet
from tensorkiln.runtime.recycling import Block, with_headroom
from tensorkiln.strings import StringTable

_Callback = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_int64))


class Workspace:
    def __init__(self, image: Image, size: int) -> None:
        self._image = image
        self._block = Block(with_headroom(size), "a run's workspace")
        self.address, self.size = self._block.address, self._block.size
        self.host = Host(image)
        server = self.host.serve()
        next(server)
        self._callback = _Callback(server.send)
        head = np.ndarray(max(Head) + 1, np.int64, self._block.memory)
        head[Head.CALLBACK] = ctypes.c_void_p.from_buffer(self._callback).value
        head[Head.GROWABLES] = self.host.growables.ctypes.data

    def error(self, status: int) -> BaseException:
        """Why the driver returned early."""
        if status == RAISED:
            return self.host.take_error()
        check, index, size = struct.unpack_from("3q", self._block.memory, 8 * Head.CHECK)
        return InputError(
            f"Index {index} is out of range in {self._image.steps[status - 1].checks[check - 1]}.\n"
            f"  The axis has {size} elements, so indices go from {-size} to {size - 1}."
        )


class Host:
    """Answers the driver, and keeps the growable slots from one run to the next."""

    def __init__(self, image: Image) -> None:
        self._image = image
        self.growables = np.zeros((image.growable_count, len(Growable)), np.int64)
        self._blocks: dict[int, Block] = {}
        self._error: BaseException | None = None
        self._strings = StringTable()
        self._delivered: dict[int, Array] = {}

    def begin(self, inputs: list[Array], constants: StringTable) -> list[Array]:
        """The inputs as native code takes them."""
        self._strings, self._delivered = StringTable(parent=constants), {}
        return [self._strings.handles(x) if x.dtype == dtypes.string else x for x in inputs]

    def finish(self, outputs: list[Array]) -> list[Array]:
        """The outputs as the caller takes them."""
        arrays = [self._delivered.pop(number, array) for number, array in enumerate(outputs)]
        pairs = zip(self._image.outputs, arrays, strict=True)
        return [self._strings.texts(x) if port.dtype == dtypes.string else x for port, x in pairs]

    def take_error(self) -> BaseException:
        error, self._error = self._error, None
        return error or KeyboardInterrupt()

    def serve(self) -> Generator[None, Any, None]:
        """Is sent each message. No exception can pass through native code, so errors are kept.

        Python raises for a pending signal as soon as it is entered. A function would be entered
        outside any `try`, but a generator resumes inside one.
        """
        while True:
            try:
                while True:
                    message = yield
                    message[Message.ANSWER] = self._answer(message)
            except GeneratorExit:
                return
            except BaseException as error:
                self._error = error

    def _answer(self, message: Any) -> int:
        number, words = message[Message.REQUEST], (message[n] for n in count(len(Message)))
        if number == GROW:
            return self._grow(*islice(words, 3))
        if number != POLL:
            self._fulfil(number, words)
        return 1

    def _grow(self, slot: int, size: int, keep: int) -> int:
        block = Block(with_headroom(max(size + 1, 2 * keep)), "a tensor whose size comes from data")
        if keep:
            ctypes.memmove(
                block.address, self._blocks[slot].address, min(keep, self._blocks[slot].size)
            )
        self._blocks[slot] = block
        self.growables[slot] = block.address, block.size
        return block.address

    def _fulfil(self, number: int, words: Iterator[int]) -> None:
        match self._image.requests[number]:
            case Unmet(reason, relation):
                raise unmet_at_run_time(reason, relation, *islice(words, 2))
            case TooLarge(origin, rank):
                raise OutOfMemoryError(f"{origin} would have shape {tuple(islice(words, rank))}")
            case Delivery(output):
                port = self._image.outputs[output]
                self._delivered[output] = _tensor(words, port.dtype, len(port.shape)).copy()
            case HostCall() as call:
                self._call(call, words)

    def _call(self, call: HostCall, words: Iterator[int]) -> None:
        *operands, result = (
            _tensor(words, *x) for x in zip(call.signature, call.ranks, strict=True)
        )
        for position, dtype in enumerate(call.signature[:-1]):
            if dtype == dtypes.string:
                operands[position] = self._strings.texts(operands[position])
        try:
            value = HOST_FUNCTIONS[call.function](*operands, **dict(call.options))
        except InputError as error:
            raise InputError(f"{call.origin}: {error}") from None
        array = np.asarray(value, call.signature[-1]).reshape(result.shape)
        result[...] = self._strings.handles(array) if array.dtype == dtypes.string else array


def _tensor(words: Iterator[int], dtype: DType, rank: int) -> Array:
    """A view of the tensor that the next words describe: its address, then its shape."""
    address, *shape = islice(words, 1 + rank)
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return np.ndarray(shape, dtypes.stored(dtype), memoryview(memory))
