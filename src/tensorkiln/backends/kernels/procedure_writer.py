"""Writes a user's kernel in the loop IR."""

import math
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import NamedTuple, cast

from tensorkiln import dtypes, ops
from tensorkiln.abi import WorkspaceHeader
from tensorkiln.backends.kernels.scalar_functions import SCALARS
from tensorkiln.graph import Node, flatten, topological
from tensorkiln.graph.procedures import Block, Procedure, Step
from tensorkiln.loops import Builder, Value
from tensorkiln.loops.builder import Update
from tensorkiln.symbolic import Dim


class Checks(NamedTuple):
    """An access whose index is out of range is skipped, and the first fills in the `record`.

    `number` gives the check for an axis of an access, or None if that is to go unchecked.
    """

    record: Value
    number: Callable[[Step, int], int | None]


class ProcedureWriter:
    """`given` has the procedure's arguments and the ids of its group.

    A wave of the machine may hold several of the procedure's. An array's elements are next to each
    other, unless it has one of the `strides`.
    """

    def __init__(
        self,
        b: Builder,
        procedure: Procedure,
        given: Mapping[Node, Value],
        wave: int,
        checks: Checks | None = None,
        strides: Mapping[Node, int] = {},
    ) -> None:
        self.b, self.procedure, self.wave = b, procedure, wave
        self._checks, self._strides, self._storage = checks, strides, procedure.storage
        self._values = ChainMap(dict(given))
        self._dims: dict[Value, Dim] = {}
        self._line = ""

    def write(self) -> None:
        b, procedure = self.b, self.procedure
        b.locate = lambda: self._line or None
        for axis, node in enumerate(procedure.local_ids):
            self._values[node] = b.local_id(axis) if procedure.group[axis] > 1 else b.index(0)
        for array in procedure.arrays:
            if array.space != "global":
                self._line, make = array.line, b.shared if array.space == "shared" else b.local
                self._values[array.handle] = make(array.handle.dtype, math.prod(array.sizes))
        self._block(procedure.body)
        self._line = ""

    def _value(self, root: Node) -> Value:
        for node in topological([root], known=self._values):
            if node.op is ops.CONSTANT:
                self._values[node] = self.b.constant(node.attrs["value"].item(), node.dtype)
            else:
                operands = (self._values[x] for x in node.inputs)
                self._values[node] = SCALARS[node.op.name](*operands, **node.attrs)
        return self._values[root]

    def _dim(self, node: Node, depth: int = 4) -> Dim:
        """With sums spelled out, neighbouring accesses share all of an address but a constant."""
        if node.op is ops.CONSTANT:
            return int(node.attrs["value"])
        if node.op.name in ("add", "sub") and depth:
            left, right = (self._dim(x, depth - 1) for x in node.inputs)
            return left + right if node.op.name == "add" else left - right
        if (value := self._value(node)) not in self._dims:
            self._dims[value] = self.b.let("index", value, low=-math.inf)
        return self._dims[value]

    def _block(self, block: Block) -> list[Value]:
        self._values = self._values.new_child()
        for step in block.steps:
            self._values.update(zip(step.results, self._step(step), strict=True))
        results = list(map(self._value, block.results))
        self._values = self._values.parents
        return results

    def _step(self, step: Step) -> Sequence[Value]:
        self._line = step.line
        match step.action:
            case "if":
                return self._branch(step)
            case "while":
                return self._loop(step)
            case "barrier":
                self.b.barrier()
                return ()
            case "return":
                self.b.return_()
                return ()
            case "shuffle":
                return [self._shuffle(*map(self._value, step.operands))]
        return self._checked_access(step)

    def _branch(self, step: Step) -> Sequence[Value]:
        b, condition = self.b, self._value(step.operands[0])
        variables = [b.variable(b.constant(0, x.dtype)) for x in step.results]
        for side, block in zip((b.when(condition), b.otherwise()), step.blocks, strict=True):
            with side:
                for variable, value in zip(variables, self._block(block), strict=True):
                    variable.set(value)
        return [variable.get() for variable in variables]

    def _loop(self, step: Step) -> Sequence[Value]:
        b = self.b
        variables = [b.variable(self._value(x)) for x in step.operands]
        with b.repeat():
            self._values.update(zip(step.results, [x.get() for x in variables], strict=True))
            b.break_if(~self._values[step.results[0]])
            for variable, value in zip(variables, self._block(step.blocks[0]), strict=True):
                variable.set(value)
        return [variable.get() for variable in variables]

    def _shuffle(self, value: Value, lane: Value) -> Value:
        b, width = self.b, self.procedure.wave
        if width < self.wave:
            x, y, z = (self._values[node] for node in self.procedure.local_ids)
            thread = x + self.procedure.group[0] * (y + self.procedure.group[1] * z)
            lane = (thread & -width) | (lane & width - 1)
        return b.exchange(value, lane)

    def _checked_access(self, step: Step) -> Sequence[Value]:
        b, (handle, *rest) = self.b, step.operands
        shape = self._storage[handle].shape
        indices, values = rest[: len(shape)], list(map(self._value, rest[len(shape) :]))
        place = flatten(list(map(self._dim, indices)), tuple(map(self._dim, shape)))
        place *= self._strides.get(handle, 1)
        access = partial(self._access, step.action, self._values[handle], place, *values)
        tests = [
            (number, self._value(index), self._value(size))
            for axis, (index, size) in enumerate(zip(indices, shape, strict=True))
            if self._checks and (number := self._checks.number(step, axis)) is not None
        ]
        if not (self._checks and tests):
            return access()
        variables = [b.variable(b.constant(0, handle.dtype)) for _ in step.results]
        fits = [b.bitcast(i, dtypes.uint64) < b.bitcast(n, dtypes.uint64) for _, i, n in tests]
        with b.when(reduce(lambda x, y: x & y, fits)):
            for variable, value in zip(variables, access(), strict=True):
                variable.set(value)
        with b.otherwise():
            for (number, index, size), is_fine in zip(tests, fits, strict=True):
                with b.when(~is_fine):
                    report(self._checks.record, number, index, size)
        return [variable.get() for variable in variables]

    def _access(self, action: str, pointer: Value, place: Dim, *values: Value) -> Sequence[Value]:
        match action:
            case "load":
                return [self.b.load(pointer, place)]
            case "store":
                self.b.store(pointer, place, *values)
                return ()
            case "compare_swap":
                return [self.b.atomic_replace(pointer, place, *values)]
        return [self.b.atomic_update(cast(Update, action), pointer, place, *values)]


def report(record: Value, check: int, index: Value | int, size: Value | int) -> None:
    b = record.builder
    with b.when(b.compare_swap(record, WorkspaceHeader.CHECK, 0, 1 + check)):
        b.store(record, WorkspaceHeader.INDEX, index)
        b.store(record, WorkspaceHeader.SIZE, size)
