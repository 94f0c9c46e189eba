"""Runs a loaded image: one foreign call for each inference."""

import ctypes
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tensorkiln.abi import RUN, THREADS, Fault, Frame, symbols_in_frame
from tensorkiln.binding import bind_sizes
from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError
from tensorkiln.runtime import system
from tensorkiln.runtime.arguments import input_arrays, output_arrays
from tensorkiln.runtime.image import Image, Step
from tensorkiln.runtime.linker import Library
from tensorkiln.runtime.outputs import Outputs
from tensorkiln.runtime.pool import POOL
from tensorkiln.runtime.recycling import Block, OutputMemory, with_headroom
from tensorkiln.symbolic import Atom, evaluate

MOST_PLANS = 256

# An array's handle is its `id`. NumPy's ABI puts the data's address right after the object header,
# and reading it there saves a microsecond for each input and output.
DATA_OFFSET = object.__basicsize__


class Plan(NamedTuple):
    """What follows from the inputs' shapes. Python's integers can't overflow while it is made."""

    frame_words: tuple[int, ...]
    output_shapes: tuple[tuple[int, ...], ...]
    workspace_bytes: int


class Timing(NamedTuple):
    step: Step
    shape: tuple[int, ...]
    flops: int
    seconds: float


class Engine:
    """Thread-safe. Runs that overlap share only the weights and the code."""

    def __init__(self, image: Image, threads: int) -> None:
        self.image, self.threads = image, threads
        self._library = Library(image.code, [RUN])
        self._driver = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)(self._library.address(RUN))
        self._symbols = symbols_in_frame(image.inputs)
        words = len(Frame) + len(self._symbols) + len(image.inputs) + len(image.outputs)
        self._pack_frame = struct.Struct(f"{words}q").pack
        self._weights = system.address_of(image.weights)
        self._positions = {port.name: number for number, port in enumerate(image.outputs)}
        self._makers = [OutputMemory(port.name, port.dtype).new_array for port in image.outputs]
        self._plans: dict[tuple[tuple[int, ...], ...], Plan] = {}
        self._idle_workspaces: list[Block] = []

    def run(
        self, given: Mapping[str, Any], out: Mapping[str, Any] | None = None, times: int = 0
    ) -> Outputs:
        inputs = input_arrays(self.image.inputs, given)
        shapes = tuple([array.shape for array in inputs])
        plan = self._plans.get(shapes) or self._plan(shapes)
        if out is not None:
            return self._run_into(plan, inputs, out)
        outputs = [
            make(shape) for make, shape in zip(self._makers, plan.output_shapes, strict=True)
        ]
        self._call(plan, inputs + outputs, times)
        return Outputs(outputs, self._positions)

    def _run_into(self, plan: Plan, inputs: list[Array], out: Mapping[str, Any]) -> Outputs:
        ports = self.image.outputs
        named = {port.name: array for port, array in zip(self.image.inputs, inputs, strict=True)}
        theirs = output_arrays(ports, plan.output_shapes, out, named)
        direct = {n: x for n, x in theirs.items() if x.flags.c_contiguous and x.dtype.isnative}
        outputs = [
            direct[port.name] if port.name in direct else make(shape)
            for port, make, shape in zip(ports, self._makers, plan.output_shapes, strict=True)
        ]
        self._call(plan, inputs + outputs, times=0)
        for name in theirs.keys() - direct.keys():
            theirs[name][...] = outputs[self._positions[name]]
            outputs[self._positions[name]] = theirs[name]
        return Outputs(outputs, self._positions)

    def _call(self, plan: Plan, arrays: list[Array], times: int) -> None:
        if POOL.seats < self.threads:
            POOL.grow(self.threads, self.image.worker_code)
        try:
            workspace = self._idle_workspaces.pop()
        except IndexError:
            workspace = None
        if workspace is None or workspace.size < plan.workspace_bytes:
            workspace = Block(with_headroom(plan.workspace_bytes), "a run's workspace")
        frame = self._pack_frame(workspace.address, times, *plan.frame_words, *map(id, arrays))
        failed_step = self._driver(frame)
        error = self._index_error(failed_step - 1, workspace) if failed_step else None
        self._idle_workspaces.append(workspace)
        if error:
            raise error

    def _sizes(self, shapes: tuple[tuple[int, ...], ...]) -> dict[Atom, int]:
        return bind_sizes(self.image.inputs, shapes, self.image.requirements) | {
            THREADS: self.threads
        }

    def _plan(self, shapes: tuple[tuple[int, ...], ...]) -> Plan:
        sizes = self._sizes(shapes)
        plan = Plan(
            (self._weights, POOL.address, DATA_OFFSET, *(sizes[s] for s in self._symbols)),
            tuple(tuple([evaluate(n, sizes) for n in port.shape]) for port in self.image.outputs),
            evaluate(self.image.workspace_bytes, sizes),
        )
        if len(self._plans) >= MOST_PLANS:
            self._plans.clear()
        self._plans[shapes] = plan
        return plan

    def _index_error(self, step: int, workspace: Block) -> InputError:
        fault = struct.unpack_from(f"{len(Fault)}q", workspace.memory)
        where, size = self.image.steps[step].checks[fault[Fault.CHECK] - 1], fault[Fault.SIZE]
        return InputError(
            f"Index {fault[Fault.INDEX]} is out of range in {where}.\n"
            f"  The axis has {size} elements, so indices go from {-size} to {size - 1}."
        )

    def profile(self, given: Mapping[str, Any]) -> list[Timing]:
        """Run once, and time each launch."""
        steps = self.image.steps
        clock = np.zeros((len(steps) + 1, 2), np.int64)
        self.run(given, times=clock.ctypes.data)
        sizes = self._sizes(tuple(x.shape for x in input_arrays(self.image.inputs, given)))
        nanoseconds = np.diff(clock[:, 0] * 10**9 + clock[:, 1]).tolist()
        return [
            Timing(
                step,
                tuple(evaluate(n, sizes) for n in step.shape),
                evaluate(step.flops, sizes),
                ns / 1e9,
            )
            for step, ns in zip(steps, nanoseconds, strict=True)
        ]
