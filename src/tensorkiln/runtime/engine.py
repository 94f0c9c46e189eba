"""Runs an image on the CPU: one foreign call for each inference."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array
from tensorkiln.runtime import system
from tensorkiln.runtime.arguments import (
    callers_arrays,
    check_output_shape,
    input_arrays,
    output_arrays,
)
from tensorkiln.runtime.image import Image
from tensorkiln.runtime.outputs import Outputs
from tensorkiln.runtime.planning import BaseEngine, Plan
from tensorkiln.runtime.pool import POOL, ThreadPool
from tensorkiln.runtime.sharing import extends, refuse_overlaps, room_in
from tensorkiln.runtime.workspace import Host, Workspace


class Engine(BaseEngine):
    def __init__(self, image: Image, threads: int) -> None:
        super().__init__(image, threads)
        self._pool, self._weights = POOL, system.address_of(image.weights)
        self._input_dtypes = {port.name: port.dtype for port in image.inputs}
        self._idle_workspaces: list[Workspace] = []

    def on_pool(self, pool: ThreadPool, threads: int) -> "Engine":
        """An engine with the same code and weights, whose runs use other workers."""
        engine = copy.copy(self)
        engine._pool, engine.threads, engine._plans, engine._idle_workspaces = pool, threads, {}, []
        return engine

    def run(
        self, given: Mapping[str, Any], out: Mapping[str, Any] | None = None, tallies: int = 0
    ) -> Outputs:
        if out is not None:
            return self._run_into(given, out)
        inputs = input_arrays(self.image.inputs, given)
        shapes = tuple([array.shape for array in inputs])
        plan = self._plans.get(shapes) or self._plan(shapes)
        outputs = [
            make(shape) for make, shape in zip(self._makers, plan.output_shapes, strict=True)
        ]
        for output, source in self._overwrites:
            outputs[output] = inputs[source]
        return Outputs(self._call(plan, inputs, outputs, tallies), self._positions)

    def _run_into(self, given: Mapping[str, Any], out: Mapping[str, Any]) -> Outputs:
        ports, appends = self.image.outputs, self.image.appends
        rooms = self._rooms(given, out)
        updated = [append for append, room in zip(appends, rooms, strict=True) if room]
        inputs = input_arrays(self.image.inputs, given, in_place={x.input for x in updated})
        shapes = tuple([array.shape for array in inputs])
        plan = self._plans.get(shapes) or self._plan(shapes)
        if updated:
            plan = plan._replace(frame_words=(*plan.frame_words[: -len(rooms)], *rooms))
        known = zip(ports, plan.output_shapes, strict=True)
        theirs = output_arrays(ports, [None if x.name in self._late else s for x, s in known], out)
        refuse_overlaps(theirs, callers_arrays(self.image.inputs, given, inputs), appends)
        direct = {name for name, array in theirs.items() if _is_writable_natively(array)}
        # Any other cache update is made elsewhere and copied, since it may overlap its input.
        others = (
            x for x, room in zip(appends, rooms, strict=True) if not room and x.output in direct
        )
        direct -= self._late | {
            x.output for x in others if extends(theirs[x.output], given[x.input], x.axis)
        }
        direct |= {append.output for append in updated}
        outputs = [
            theirs[port.name] if port.name in direct else make(shape)
            for port, make, shape in zip(ports, self._makers, plan.output_shapes, strict=True)
        ]
        outputs = self._call(plan, inputs, outputs, tallies=0)
        for name in theirs.keys() & self._late:
            check_output_shape(name, theirs[name], outputs[self._positions[name]].shape)
        for name in theirs.keys() - direct:
            theirs[name][...] = outputs[self._positions[name]]
            outputs[self._positions[name]] = theirs[name]
        return Outputs(outputs, self._positions)

    def _rooms(self, given: Mapping[str, Any], out: Mapping[str, Any]) -> list[int]:
        """For each output that appends to an input, the length of the buffer they share, or 0."""
        if not (isinstance(given, Mapping) and isinstance(out, Mapping)):
            return [0] * len(self.image.appends)
        rooms = []
        for append in self.image.appends:
            start, whole = given.get(append.input), out.get(append.output)
            is_plain = type(start) is np.ndarray and start.dtype is self._input_dtypes[append.input]
            is_shared = append.is_native and is_plain and extends(whole, start, append.axis)
            rooms.append(room_in(out[append.output], append.axis) if is_shared else 0)
        return rooms

    def _call(
        self, plan: Plan, inputs: list[Array], outputs: list[Array], tallies: int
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
            handles = map(id, inputs + outputs)
            places = workspace.address, tallies, self._weights, self._pool.address
            if status := self._driver(self._pack_frame(*places, *plan.frame_words, *handles)):
                raise workspace.error(status)
            return workspace.host.finish(outputs) if self._needs_host else outputs
        finally:
            self._idle_workspaces.append(workspace)


def _is_writable_natively(array: Array) -> bool:
    return array.flags.c_contiguous and array.dtype.isnative and array.dtype != dtypes.string
