"""What running an image involves on any device: its driver, and what follows from shapes."""

import ctypes
import struct
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tensorkiln import dtypes
from tensorkiln.abi import RUN, THREADS, Frame, Tally, symbols_in_frame
from tensorkiln.binding import bind_sizes
from tensorkiln.runtime.arguments import input_arrays
from tensorkiln.runtime.image import Image, Step
from tensorkiln.runtime.linker import Library
from tensorkiln.runtime.outputs import Outputs
from tensorkiln.runtime.recycling import OutputMemory
from tensorkiln.runtime.sharing import DATA_OFFSET
from tensorkiln.strings import StringTable
from tensorkiln.symbolic import Atom, Dim, evaluate, symbols_of

MOST_PLANS = 256

Shapes = tuple[tuple[int, ...], ...]


class Plan(NamedTuple):
    """What follows from the inputs' shapes. Python's integers can't overflow while it is made."""

    frame_words: tuple[int, ...]  # from `Frame.DATA_OFFSET` to the last symbol
    output_shapes: Shapes
    workspace_bytes: int


class Timing(NamedTuple):
    """A step's totals for one run. A size that comes from data stays a symbol."""

    step: Step
    shape: tuple[Dim, ...]
    flops: int
    seconds: float


class BaseEngine(ABC):
    """Thread-safe. Runs that overlap share only the weights and the code."""

    def __init__(self, image: Image, threads: int) -> None:
        self.image, self.threads = image, threads
        self._library = Library(image.code)
        self._driver = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)(self._library.address(RUN))
        self._symbols = symbols_in_frame(image.inputs, image.appends)
        words = len(Frame) + len(self._symbols) + len(image.inputs) + len(image.outputs)
        self._pack_frame = struct.Struct(f"{words}q").pack
        self._positions = {port.name: number for number, port in enumerate(image.outputs)}
        self._makers = [
            OutputMemory(x.name, dtypes.stored(x.dtype)).new_array for x in image.outputs
        ]
        # These outputs' shapes depend on data, so the driver hands them over itself.
        self._late = {x.name for x in image.outputs if not symbols_of(*x.shape) <= {*self._symbols}}
        self._unsized = self._late.union(output for output, _ in image.overwrites)
        numbers = {port.name: number for number, port in enumerate(image.inputs)}
        self._overwrites = [(self._positions[y], numbers[x]) for y, x in image.overwrites]
        self._strings = StringTable(image.strings)
        has_strings = any(port.dtype == dtypes.string for port in image.inputs + image.outputs)
        self._needs_host = has_strings or bool(image.requests)
        self._plans: dict[Shapes, Plan] = {}

    @abstractmethod
    def run(
        self, given: Mapping[str, Any], out: Mapping[str, Any] | None = None, tallies: int = 0
    ) -> Outputs: ...

    def _sizes(self, shapes: Shapes) -> dict[Atom, int]:
        sizes = bind_sizes(self.image.inputs, shapes, self.image.requirements)
        return sizes | {THREADS: self.threads}

    def _plan(self, shapes: Shapes) -> Plan:
        sizes = self._sizes(shapes)
        plan = Plan(
            (DATA_OFFSET, *(sizes.get(s, 0) for s in self._symbols)),
            tuple(
                ()
                if port.name in self._unsized
                else tuple([evaluate(n, sizes) for n in port.shape])
                for port in self.image.outputs
            ),
            evaluate(self.image.workspace_bytes, sizes),
        )
        if len(self._plans) >= MOST_PLANS:
            self._plans.clear()
        self._plans[shapes] = plan
        return plan

    def profile(self, given: Mapping[str, Any]) -> list[Timing]:
        """Run once, and time each launch."""
        tallies = np.zeros((len(self.image.steps), len(Tally)), np.int64)
        self.run(given, tallies=tallies.ctypes.data)
        sizes = self._sizes(tuple(x.shape for x in input_arrays(self.image.inputs, given)))
        return [
            Timing(
                step,
                tuple(
                    evaluate(n, sizes) if symbols_of(n) <= sizes.keys() else n for n in step.shape
                ),
                tally[Tally.FLOPS],
                tally[Tally.NANOSECONDS] / 1e9,
            )
            for step, tally in zip(self.image.steps, tallies.tolist(), strict=True)
        ]
