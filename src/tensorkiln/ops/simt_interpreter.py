"""What a user's kernel means, in NumPy.

Each value is an array with an element for every thread. The threads take each step together, and
a mask says which of them count, so a barrier has nothing to do.
"""

import math
from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError
from tensorkiln.graph import Node, topological
from tensorkiln.graph.procedures import Block, Procedure, Step
from tensorkiln.ops.evaluation import evaluate_node

MAX_LOCKSTEP_THREADS = 1 << 14  # that run at a time

_UPDATES: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "min": np.fmin,
    "max": np.fmax,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "swap": lambda _, new: new,
    "compare_swap": lambda found, old, new: new if found == old else found,
}


def run_procedure(procedure: Procedure, grid: Sequence[int], arguments: Sequence[Array]) -> None:
    """There is an argument for each parameter. Those that it writes are changed in place."""
    total, batch = math.prod(grid), MAX_LOCKSTEP_THREADS // math.prod(procedure.group)
    for first in range(0, total, batch):
        _Threads(procedure, grid, arguments, np.arange(first, min(first + batch, total))).run()


class _Threads:
    def __init__(
        self, procedure: Procedure, grid: Sequence[int], arguments: Sequence[Array], groups: Array
    ) -> None:
        self.procedure, self.storage = procedure, procedure.storage
        width = math.prod(procedure.group)
        self.number = np.arange(len(groups) * width)
        group, self.thread = np.divmod(self.number, width)
        given = dict(zip(procedure.parameters, arguments, strict=True))
        self.memory = {x: given.pop(x) for x in list(given) if x in self.storage}
        self.owners = {"global": (), "shared": (group,), "local": (self.number,)}
        for array in procedure.arrays:
            if array.space == "global":
                given.update(
                    zip(array.shape, np.array(self.memory[array.handle].shape), strict=True)
                )
            else:
                count = len(groups) if array.space == "shared" else len(self.number)
                self.memory[array.handle] = np.zeros((count, *array.sizes), array.handle.dtype)
        ids = (
            *np.unravel_index(self.thread, procedure.group, order="F"),
            *np.unravel_index(groups[group], grid, order="F"),
            *np.array(grid),
        )
        names = (*procedure.local_ids, *procedure.group_ids, *procedure.group_counts)
        given.update(zip(names, ids, strict=True))
        self.has_returned = np.zeros(self.number.shape, bool)
        self.values = ChainMap({x: np.broadcast_to(y, self.number.shape) for x, y in given.items()})

    def run(self) -> None:
        with np.errstate(all="ignore"):
            self.block(self.procedure.body, np.ones(self.number.shape, bool))

    def value(self, root: Node) -> Array:
        for node in topological([root], known=self.values):
            result = evaluate_node(node, [self.values[x] for x in node.inputs], {})
            self.values[node] = np.broadcast_to(result, self.number.shape)
        return self.values[root]

    def block(self, block: Block, active: Array) -> list[Array]:
        self.values = self.values.new_child()
        for step in block.steps:
            self.values.update(zip(step.results, self.step(step, active), strict=True))
        results = list(map(self.value, block.results))
        self.values = self.values.parents
        return results

    def step(self, step: Step, active: Array) -> Sequence[Array]:
        active = active & ~self.has_returned
        match step.action:
            case "if":
                holds = self.value(step.operands[0])
                sides = map(self.block, step.blocks, (active & holds, active & ~holds))
                return [np.where(holds, a, b) for a, b in zip(*sides, strict=True)]
            case "while":
                state = list(map(self.value, step.operands))
                while (going := active & ~self.has_returned & state[0]).any():
                    self.values.update(zip(step.results, state, strict=True))
                    after = self.block(step.blocks[0], going)
                    state = [np.where(going, a, b) for a, b in zip(after, state, strict=True)]
                return state
            case "barrier":
                return ()
            case "return":
                self.has_returned |= active
                return ()
            case "shuffle":
                value, lane = map(self.value, step.operands)
                first = self.number - self.thread % self.procedure.wave
                return [value.take(first + lane % self.procedure.wave, mode="clip")]
        return self.access(step, active)

    def access(self, step: Step, active: Array) -> Sequence[Array]:
        handle, *rest = step.operands
        array, memory = self.storage[handle], self.memory[handle]
        given = [self.value(x)[active] for x in rest]
        indices, values = given[: len(array.shape)], given[len(array.shape) :]
        for index, size in zip(indices, memory.shape[memory.ndim - len(indices) :], strict=True):
            if (bad := index[(index < 0) | (index >= size)]).size:
                raise InputError(
                    f"index {bad[0]} is out of range for a size of {size}, at {step.line}"
                )
        # A first axis of 1 lets an array of rank 0 be indexed like the others.
        memory, front = memory[np.newaxis], np.zeros(active.sum(), np.int64)
        place = (front, *(x[active] for x in self.owners[array.space]), *indices)
        if step.action == "store":
            memory[place] = values[0]
            return ()
        result = np.zeros(active.shape, handle.dtype)
        if step.action == "load":
            result[active] = memory[place]
            return [result]
        for turn, thread in enumerate(np.flatnonzero(active)):
            element = tuple(x[turn] for x in place)
            result[thread] = memory[element]
            memory[element] = _UPDATES[step.action](result[thread], *(x[turn] for x in values))
        return [result]
