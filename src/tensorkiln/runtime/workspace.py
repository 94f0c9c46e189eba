"""The memory of one run at a time, and the runtime's answers to what the driver asks."""

import ctypes
import math
import struct
from collections.abc import Generator, Iterator
from itertools import count, islice
from typing import Any, NamedTuple, Protocol

import numpy as np

from tensorkiln import dtypes
from tensorkiln.abi import (
    BROKEN_RULE,
    DIVERGED,
    GROW,
    POLL,
    RAISED,
    Abort,
    Growable,
    Message,
    WorkspaceHeader,
)
from tensorkiln.binding import unmet_at_run_time
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import InputError, KilnError, OutOfMemoryError
from tensorkiln.platforms import system
from tensorkiln.platforms.interface import pointer_to
from tensorkiln.runtime.cancellation import raise_if_cancelled
from tensorkiln.runtime.image import Delivery, HostCall, Image, TooLarge, Unmet
from tensorkiln.runtime.output_memory import MappedMemory, with_headroom
from tensorkiln.strings import StringTable

_Callback = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_int64))


class Memory(Protocol):
    address: int
    size: int


class Extent(NamedTuple):
    """A contiguous tensor in a run's memory."""

    address: int
    shape: tuple[int, ...]
    dtype: DType  # as it is stored


class Workspace:
    def __init__(self, size: int, host: "Host") -> None:
        self._block = MappedMemory(with_headroom(size), "a run's workspace")
        self.address, self.size = self._block.address, self._block.size
        self.host = host
        server = self.host.serve()
        next(server)
        self._callback = _Callback(server.send)
        head = np.ndarray(max(WorkspaceHeader) + 1, np.int64, self._block.memory)
        head[WorkspaceHeader.CALLBACK] = system.for_generated_code(pointer_to(self._callback))
        head[WorkspaceHeader.GROWABLES] = self.host.growables.ctypes.data
        head[WorkspaceHeader.CLOCK] = system.clock_function

    def error(self, status: int) -> BaseException:
        """Why the driver returned early."""
        check, *details = struct.unpack_from("3q", self._block.memory, 8 * WorkspaceHeader.CHECK)
        if status == RAISED or check == Abort.STOPPED:
            return self.host.take_error()
        if check < 0:
            return self.host.failed_check(status - 1, Abort(check), *details)
        return self.host.bad_index(status - 1, check, *details)


class Host:
    """Answers the driver, and keeps the growable slots from one run to the next."""

    def __init__(self, image: Image) -> None:
        self._image = image
        self.growables = np.zeros((image.growable_count, len(Growable)), np.int64)
        self._blocks: dict[int, Memory] = {}
        self._error: BaseException | None = None
        self._strings = StringTable()
        self._delivered: dict[int, Any] = {}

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

    def bad_index(self, launch: int, check: int, index: int, size: int) -> InputError:
        place = self._image.steps[launch].checks[check - 1]
        if index == BROKEN_RULE:
            return InputError(place)
        if size == DIVERGED:
            return InputError(f"Only some threads reach a barrier or a shuffle in {place}.")
        lowest = 0 if -size <= index < 0 else -size  # a user's kernel doesn't count from the end
        return InputError(
            f"Index {index} is out of range in {place}.\n"
            f"  The axis has {size} elements, so indices go from {lowest} to {size - 1}."
        ).about_index()

    def failed_check(self, launch: int, abort: Abort, number: int, size: int) -> KilnError:
        step = self._image.steps[launch]
        fault = f"goes out of bounds, at byte {number} of a buffer of {size}"
        if abort is Abort.NEGATIVE_TRIPS:
            fault = f"has a loop of {number} trips"
        return KilnError(
            f"The kernel '{step.kernel}', for {step.origin}, {fault}.\n"
            "  This is a fault in tensorkiln. Please report it."
        )

    def serve(self) -> Generator[None, Any, None]:
        """Takes the driver's messages. No exception can cross native code, so errors are kept.

        Python raises for a pending signal as soon as it is entered. A function would be entered
        outside any `try`, but a generator resumes inside one.
        """
        while True:
            try:
                while True:
                    message = yield
                    raise_if_cancelled()
                    words = map(message.__getitem__, count(len(Message)))
                    message[Message.ANSWER] = self._answer(message[Message.REQUEST], words)
            except GeneratorExit:
                return
            except BaseException as error:
                self._error = error

    def _answer(self, number: int, words: Iterator[int]) -> int:
        if number == GROW:
            return self._grow(*islice(words, 3))
        if number != POLL:
            self._fulfil(number, words)
        return 1

    def _grow(self, slot: int, size: int, keep: int) -> int:
        capacity = with_headroom(max(size + 1, 2 * keep))
        block = self._new_block(capacity, "a tensor whose size comes from data")
        if keep:
            self._copy(
                block.address, self._blocks[slot].address, min(keep, self._blocks[slot].size)
            )
        self._blocks[slot] = block
        self.growables[slot] = block.address, block.size
        return block.address

    def _fulfil(self, number: int, words: Iterator[int]) -> None:
        match self._image.requests[number]:
            case Unmet(reason, relation, is_index):
                raise unmet_at_run_time(reason, relation, *islice(words, 2)).about_index(is_index)
            case TooLarge(origin, rank):
                raise OutOfMemoryError(f"{origin} would have shape {tuple(islice(words, rank))}")
            case Delivery(output):
                port = self._image.outputs[output]
                self._delivered[output] = self._take(_extent(words, port.dtype, len(port.shape)))
            case HostCall() as call:
                self._call(call, words)

    def _call(self, call: HostCall, words: Iterator[int]) -> None:
        from tensorkiln.hostcalls import HOST_FUNCTIONS  # few models need them

        *given, result = (_extent(words, *x) for x in zip(call.signature, call.ranks, strict=True))
        operands = list(map(self._read, given))
        for position, dtype in enumerate(call.signature[:-1]):
            if dtype == dtypes.string:
                operands[position] = self._strings.texts(operands[position])
        try:
            value = HOST_FUNCTIONS[call.function](*operands, **dict(call.options))
        except InputError as error:
            raise type(error)(f"{call.origin}: {error}" if call.origin else str(error)) from None
        array = np.asarray(value, call.signature[-1]).reshape(result.shape)
        self._write(result, self._strings.handles(array) if array.dtype == dtypes.string else array)

    # The rest is all that touches a run's memory, which on a GPU is out of reach.

    def _new_block(self, size: int, purpose: str) -> Memory:
        return MappedMemory(size, purpose)

    def _copy(self, destination: int, source: int, size: int) -> None:
        ctypes.memmove(destination, source, size)

    def _read(self, tensor: Extent) -> Array:
        size = math.prod(tensor.shape) * tensor.dtype.itemsize
        memory = (ctypes.c_char * size).from_address(tensor.address)
        return np.ndarray(tensor.shape, tensor.dtype, memoryview(memory))

    def _write(self, tensor: Extent, array: Array) -> None:
        self._read(tensor)[...] = array

    def _take(self, tensor: Extent) -> Any:
        """A copy that outlasts the run."""
        return self._read(tensor).copy()


def _extent(words: Iterator[int], dtype: DType, rank: int) -> Extent:
    """The tensor that the next words describe: its address, then its shape."""
    address, *shape = islice(words, 1 + rank)
    return Extent(address, tuple(shape), dtypes.stored(dtype))
