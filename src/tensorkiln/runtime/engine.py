"""Runs an image: one foreign call for each inference. `Engine` does so on the CPU."""

import copy
import ctypes
import itertools
import operator
import struct
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tensorkiln import dtypes
from tensorkiln.abi import PLAN, RUN, Alias, Frame, Plan, ProfileCounter, symbols_in_frame
from tensorkiln.binding import bind_sizes
from tensorkiln.dtypes import Array
from tensorkiln.errors import OutOfMemoryError
from tensorkiln.platforms import system
from tensorkiln.runtime.aliasing import DATA_OFFSET, capacity_of, is_shared, refuse_overlaps
from tensorkiln.runtime.arguments import (
    callers_arrays,
    check_output_shape,
    input_arrays,
    output_arrays,
)
from tensorkiln.runtime.image import Image, LaunchInfo
from tensorkiln.runtime.linker import Library
from tensorkiln.runtime.output_memory import OutputMemory
from tensorkiln.runtime.outputs import Outputs
from tensorkiln.runtime.worker_threads import POOL, ThreadPool
from tensorkiln.runtime.workspace import Host, Workspace
from tensorkiln.strings import StringTable
from tensorkiln.symbolic import Atom, Dim, evaluate, symbols_of

MAX_PLANS = 256

Shapes = tuple[tuple[int, ...], ...]

_shape_of = operator.attrgetter("shape")
_PLANNER = (ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)


class ShapePlan(NamedTuple):
    """What follows from the inputs' shapes."""

    frame_words: tuple[int, ...]  # from `Frame.DATA_OFFSET` to the last symbol
    output_shapes: Shapes
    workspace_bytes: int


Prepared = tuple[ShapePlan, list[Callable[[], Array]]]  # with what makes each output


class Timing(NamedTuple):
    """A step's totals for one run. A size that comes from data stays a symbol."""

    step: LaunchInfo
    shape: tuple[Dim, ...]
    flops: int
    seconds: float


class BaseEngine(ABC):
    """Thread-safe. Runs that overlap share only the weights and the code."""

    def __init__(self, image: Image, threads: int) -> None:
        self.image, self.threads = image, threads
        self._library = Library(image.code)
        self._driver = self._library.function(RUN, ctypes.c_int64, ctypes.c_char_p)
        self._symbols = symbols_in_frame(image.inputs, image.aliases)
        self._planner = self._library.function(PLAN, *_PLANNER, keeps_gil=True)
        words = len(Frame) + len(self._symbols) + len(image.inputs) + len(image.outputs)
        self._pack_frame = struct.Struct(f"{words}q").pack
        self._positions = {port.name: number for number, port in enumerate(image.outputs)}
        self._memories = [OutputMemory(x.name, dtypes.stored(x.dtype)) for x in image.outputs]
        self._makers = [memory.new_array for memory in self._memories]
        # These outputs' shapes depend on data, so the driver hands them over itself.
        self._late = {x.name for x in image.outputs if not symbols_of(*x.shape) <= {*self._symbols}}
        required = [alias for alias in image.aliases if alias.is_required]
        self._unsized = self._late.union(alias.output for alias in required)
        ranks = (len(port.shape) for port in image.outputs)
        self._plan_starts = [
            *itertools.accumulate(ranks, initial=Plan.SYMBOLS + len(self._symbols))
        ]
        self._shapes_in_plan = [
            slice(0) if port.name in self._unsized else slice(*place)
            for port, place in zip(
                image.outputs, itertools.pairwise(self._plan_starts), strict=True
            )
        ]
        numbers = {port.name: number for number, port in enumerate(image.inputs)}
        self._overwrites = [(self._positions[x.output], numbers[x.input]) for x in required]
        self._strings = StringTable(image.strings)
        has_strings = any(port.dtype == dtypes.string for port in image.inputs + image.outputs)
        self._needs_host = has_strings or bool(image.requests)
        self._plans: dict[Shapes, ShapePlan] = {}

    @abstractmethod
    def run(
        self, given: Mapping[str, Any], out: Mapping[str, Any] | None = None, counters: int = 0
    ) -> Outputs: ...

    def run_in_order(self, inputs: list[Any]) -> list[Any]:
        """`run`, for a caller that has an array of the right dtype for each input, in order."""
        names = (port.name for port in self.image.inputs)
        return list(self.run(dict(zip(names, inputs, strict=True))))

    def _sizes(self, shapes: Shapes) -> dict[Atom, int]:
        return dict(zip(self._symbols, self._plan(shapes).frame_words[1:], strict=True))

    def _plan(self, shapes: Shapes) -> ShapePlan:
        given = array("q", [n for shape in shapes for n in (len(shape), *shape)])
        made = array("q", bytes(8 * self._plan_starts[-1]))
        if self._planner(self.threads, given.buffer_info()[0], made.buffer_info()[0]):
            # The interpreter's own check has the words for it.
            bind_sizes(self.image.inputs, shapes, self.image.requirements)
            raise OutOfMemoryError(f"can't allocate the tensors for inputs of shapes {shapes}")
        words = tuple(made)
        plan = ShapePlan(
            (DATA_OFFSET, *words[Plan.SYMBOLS : self._plan_starts[0]]),
            tuple([words[place] for place in self._shapes_in_plan]),
            words[Plan.WORKSPACE_BYTES],
        )
        if len(self._plans) >= MAX_PLANS:
            self._plans.clear()
        self._plans[shapes] = plan
        return plan

    def profile(self, given: Mapping[str, Any]) -> list[Timing]:
        """Run once, and time each launch."""
        counters = np.zeros((len(self.image.steps), len(ProfileCounter)), np.int64)
        self.run(given, counters=counters.ctypes.data)
        sizes = self._sizes(tuple(x.shape for x in input_arrays(self.image.inputs, given)))
        return [
            Timing(
                step,
                tuple(
                    evaluate(n, sizes) if symbols_of(n) <= sizes.keys() else n for n in step.shape
                ),
                counter[ProfileCounter.FLOPS],
                counter[ProfileCounter.NANOSECONDS] / 1e9,
            )
            for step, counter in zip(self.image.steps, counters.tolist(), strict=True)
        ]


class Engine(BaseEngine):
    def __init__(self, image: Image, threads: int) -> None:
        super().__init__(image, threads)
        self._pool, self._weights = POOL, system.address_of(image.weights)
        self._input_dtypes = {port.name: port.dtype for port in image.inputs}
        self._idle_workspaces: list[Workspace] = []
        self._names = tuple(self._input_dtypes)
        self._repeats: dict[tuple[object, ...], Prepared] = {}

    def on_pool(self, pool: ThreadPool, threads: int) -> "Engine":
        """An engine with the same code and weights, whose runs use other workers."""
        engine = copy.copy(self)
        engine._pool, engine.threads, engine._idle_workspaces = pool, threads, []
        engine._plans, engine._repeats = {}, {}
        return engine

    def run(
        self, given: Mapping[str, Any], out: Mapping[str, Any] | None = None, counters: int = 0
    ) -> Outputs:
        if out is not None:
            return self._run_into(given, out)
        values: list[Any] = []
        try:  # for a few arrays, plain loops are quicker than `map` or a comprehension
            forms: list[Any] = [len(given)]
            for name in self._names:
                values.append(x := given[name])
                forms += type(x), x.dtype, x.shape, x.strides
            plan, makers = self._repeats[tuple(forms)]
        except (AttributeError, LookupError, TypeError):
            pass
        else:
            outputs = []
            for make in makers:
                outputs.append(make())
            return Outputs(self._call(plan, values, outputs, counters), self._positions)
        inputs = input_arrays(self.image.inputs, given)
        shapes = tuple(map(_shape_of, inputs))
        is_plain = all(map(operator.is_, inputs, map(given.__getitem__, self._names)))
        if shapes in self._plans and is_plain and not self._overwrites:
            # Arrays like these have come before, so the next such call can skip the checks.
            if len(self._repeats) >= MAX_PLANS:
                self._repeats.clear()
            parts = (part for x in inputs for part in (type(x), x.dtype, x.shape, x.strides))
            self._repeats[len(inputs), *parts] = self._prepare(shapes)
        return Outputs(self._run_on(inputs, counters), self._positions)

    def run_in_order(self, inputs: list[Any]) -> list[Any]:
        for each in inputs:
            if not each.flags.c_contiguous:
                return super().run_in_order(inputs)
        return self._run_on(inputs, counters=0)

    def prepared(self, shapes: Shapes) -> Callable[[list[Array]], list[Array]]:
        """`run_in_order`, for contiguous inputs of just these shapes. None may be overwritten."""
        plan, makers = self._prepare(shapes)
        return lambda inputs: self._call(plan, inputs, [*map(operator.call, makers)], 0)

    def _prepare(self, shapes: Shapes) -> Prepared:
        plan = self._plan(shapes)
        return plan, list(map(OutputMemory.maker, self._memories, plan.output_shapes))

    def _run_on(self, inputs: list[Array], counters: int) -> list[Array]:
        shapes = tuple(map(_shape_of, inputs))
        plan = self._plans.get(shapes) or self._plan(shapes)
        outputs = list(map(operator.call, self._makers, plan.output_shapes))
        for output, source in self._overwrites:
            outputs[output] = inputs[source]
        return self._call(plan, inputs, outputs, counters)

    def _run_into(self, given: Mapping[str, Any], out: Mapping[str, Any]) -> Outputs:
        ports, aliases = self.image.outputs, self.image.aliases
        words = [self._sharing(alias, given, out) for alias in aliases]
        in_place = [alias for alias, (capacity, _) in zip(aliases, words, strict=True) if capacity]
        inputs = input_arrays(self.image.inputs, given, in_place={x.input for x in in_place})
        shapes = tuple(map(_shape_of, inputs))
        plan = self._plans.get(shapes) or self._plan(shapes)
        if in_place:
            sizes = plan.frame_words[: -2 * len(words)]
            plan = plan._replace(frame_words=(*sizes, *itertools.chain.from_iterable(words)))
        known = zip(ports, plan.output_shapes, strict=True)
        theirs = output_arrays(ports, [None if x.name in self._late else s for x, s in known], out)
        callers = callers_arrays(self.image.inputs, given, inputs)
        refuse_overlaps(theirs, callers, aliases)
        direct = {name for name, x in theirs.items() if _is_writable_natively(x)}
        direct -= self._late
        for alias, (capacity, _) in zip(aliases, words, strict=True):
            if capacity:
                direct.add(alias.output)
            elif is_shared(theirs.get(alias.output), callers[alias.input], alias.axis):
                direct.discard(alias.output)  # it is made elsewhere, and then copied
        outputs = [
            theirs[port.name] if port.name in direct else make(shape)
            for port, make, shape in zip(ports, self._makers, plan.output_shapes, strict=True)
        ]
        outputs = self._call(plan, inputs, outputs, counters=0)
        for name in theirs.keys() & self._late:
            check_output_shape(name, theirs[name], outputs[self._positions[name]].shape)
        for name in theirs.keys() - direct:
            theirs[name][...] = outputs[self._positions[name]]
            outputs[self._positions[name]] = theirs[name]
        return Outputs(outputs, self._positions)

    def _sharing(self, alias: Alias, given: Any, out: Any) -> tuple[int, int]:
        """The values of the alias's symbols, which are 0 unless this run updates it in place."""
        if not (alias.is_native and isinstance(given, Mapping) and isinstance(out, Mapping)):
            return 0, 0
        start, whole = given.get(alias.input), out.get(alias.output)
        is_plain = type(start) is np.ndarray and start.dtype == self._input_dtypes[alias.input]
        if not (is_plain and isinstance(whole, np.ndarray) and is_shared(whole, start, alias.axis)):
            return 0, 0
        if alias.axis is None:
            return int(whole.flags.c_contiguous), 0
        return capacity_of(whole, alias.axis), whole.shape[alias.axis]

    def _call(
        self, plan: ShapePlan, inputs: list[Array], outputs: list[Array], counters: int
    ) -> list[Array]:
        if self._pool.seats < self.threads:
            self._pool.grow(self.threads, self.image.worker_code)
        try:
            workspace = self._idle_workspaces.pop()
        except IndexError:
            workspace = None
        if workspace is None or workspace.size < plan.workspace_bytes:
            workspace = Workspace(plan.workspace_bytes, Host(self.image))
        try:
            if self._needs_host:
                inputs = workspace.host.begin(inputs, self._strings)
            frame = [workspace.address, counters, self._weights, self._pool.address]
            frame += plan.frame_words
            for x in inputs + outputs:
                frame.append(id(x))
            if status := self._driver(self._pack_frame(*frame)):
                raise workspace.error(status)
            return workspace.host.finish(outputs) if self._needs_host else outputs
        finally:
            self._idle_workspaces.append(workspace)


def _is_writable_natively(x: Array) -> bool:
    return x.flags.c_contiguous and x.dtype.isnative and x.dtype != dtypes.string
