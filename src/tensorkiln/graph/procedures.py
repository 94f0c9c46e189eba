"""A user's kernel as plain data: what each thread of a grid of groups does.

Its arithmetic is the graph's own elementwise operators, on scalars. Whatever else gives a value,
such as a load, is a `Step` whose results are parameter nodes. Each is set in one place only, and
is seen in the rest of that block.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from tensorkiln.graph.node import Node

Space = Literal["global", "shared", "local"]

# Each takes an array, an index for each of its axes, and this many values.
ATOMICS = dict.fromkeys(("add", "min", "max", "and", "or", "xor", "swap"), 1) | {"compare_swap": 2}
ACCESSES = {"load": 0, "store": 1} | ATOMICS


@dataclass(frozen=True, eq=False)
class Storage:
    """An array in row-major order. Steps name it by its `handle`, which has its dtype."""

    name: str
    space: Space
    handle: Node
    shape: tuple[Node, ...]
    line: str = ""

    @property
    def sizes(self) -> tuple[int, ...]:
        """The shape of a shared or a local array, which is constant."""
        return tuple(int(size.attrs["value"]) for size in self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.sizes) * self.handle.dtype.itemsize


@dataclass(frozen=True, eq=False)
class Step:
    """One of `ACCESSES`, or one of these:

    - "if" takes a condition, runs one of its two blocks, and gives that block's results.
    - "while" takes the first values of its results, and its block gives each trip's next ones.
      It stops when the first of them is false.
    - "shuffle" takes a value and a lane, and gives the value that this lane of the wave has.
    - "barrier" waits for the whole group.
    - "return" ends the thread, so that no barrier waits for it.
    """

    action: str
    operands: tuple[Node, ...] = ()
    results: tuple[Node, ...] = ()
    blocks: tuple[Block, ...] = ()
    line: str = ""


@dataclass(frozen=True, eq=False)
class Block:
    steps: tuple[Step, ...]
    results: tuple[Node, ...] = ()

    def walk(self) -> Iterator[Step]:
        for step in self.steps:
            yield step
            for block in step.blocks:
                yield from block.walk()


@dataclass(frozen=True, eq=False)
class Procedure:
    """`parameters` are scalars and the handles of global arrays. A launch gives those, then the
    sizes of each of these arrays, and then the `group_counts`. The last three fields are by axis.
    """

    name: str
    parameters: tuple[Node, ...]
    arrays: tuple[Storage, ...]
    body: Block
    group: tuple[int, int, int]
    wave: int
    local_ids: tuple[Node, ...]
    group_ids: tuple[Node, ...]
    group_counts: tuple[Node, ...]

    @cached_property
    def storage(self) -> dict[Node, Storage]:
        return {array.handle: array for array in self.arrays}

    @property
    def arguments(self) -> list[Node]:
        """All that a launch gives, in order."""
        storage = self.storage
        sizes = (size for x in self.parameters if x in storage for size in storage[x].shape)
        return [*self.parameters, *sizes, *self.group_counts]

    @cached_property
    def written(self) -> set[Node]:
        """The parameters that it may write."""
        writes = (x for x in self.body.walk() if x.action in ACCESSES and x.action != "load")
        return {step.operands[0] for step in writes}.intersection(self.parameters)

    @property
    def variables(self) -> list[Node]:
        """Every parameter node, in the order that they are set."""
        own = (array.handle for array in self.arrays if array.space != "global")
        results = (result for step in self.body.walk() for result in step.results)
        return [*self.arguments, *own, *self.local_ids, *self.group_ids, *results]

    def __str__(self) -> str:
        return self.name
