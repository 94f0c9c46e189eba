"""Finds what may differ among threads: by default, those that are neighbours along axis 0."""

from collections.abc import Callable

from tensorkiln.loops import Block, For, Function, If, Repeat, Value
from tensorkiln.simulator.kernel_analysis import ATOMICS, Array, breaks, pointer_of, root_of


def _is_atomic(value: Value) -> bool:
    return value.op in ATOMICS


def _is_per_thread(value: Value) -> bool:
    return value.op in ("local", "exchange", *ATOMICS) or (value.op, value.detail) == (
        "local_id",
        0,
    )


class Divergence:
    """What depends on the sources, through data or through control."""

    def __init__(
        self, kernel: Function, is_source: Callable[[Value], bool] = _is_per_thread
    ) -> None:
        self._kernel = kernel
        self.varying = set(filter(is_source, kernel.instructions()))
        self.parting: set[Value] = set()  # each `break` that some threads may take before others
        self._depths: dict[Value, int] = {}
        known = -1
        while known < (known := len(self.varying) + len(self.parting)):
            self._visit(kernel.body, 0, [])

    def suits_vectors(self, arrays: dict[Value, list[Array]]) -> bool:
        """The kernel's values must be scalars, and its pointers plain places in arrays.

        Nor may it wait for a lock, which another thread of the same vector might hold.
        """
        return (
            all(map(_is_plain, self._kernel.instructions()))
            and not Divergence(self._kernel, _is_atomic).parting
            and all(
                array.start is root_of(pointer_of(access)) and array.size not in self.varying
                for access, (array, *_) in arrays.items()
            )
        )

    def parts(self, loop: Repeat) -> bool:
        """Whether its threads may leave it at different times. From a `for`, they are taken to."""
        return any(x in self.parting or is_nested for x, is_nested in breaks(loop.body))

    def _visit(self, block: Block, depth: int, loops: list[int]) -> None:
        """`depth` counts the varying control flow around the block.

        A variable varies if it is set deeper than it was made, since only some threads set it.
        """
        for statement in block:
            match statement:
                case For():
                    self._visit(statement.body, depth + (statement.count in self.varying), loops)
                case If():
                    for side in statement.body, statement.otherwise:
                        self._visit(side, depth + (statement.condition in self.varying), loops)
                case Repeat():
                    inside = depth + self.parts(statement)
                    self._visit(statement.body, inside, [*loops, inside])
                case Value(op="break") if depth > loops[-1]:
                    self.parting.add(statement)
                case Value(op="variable"):
                    self._depths[statement] = depth
                case Value(op="set", operands=(variable, new)):
                    if new in self.varying or depth > self._depths[variable]:
                        self.varying.add(variable)
                case Value() if not self.varying.isdisjoint(statement.operands):
                    self.varying.add(statement)


def _is_plain(value: Value) -> bool:
    if value.type.space:
        return value.op in ("offset", "shared", "local")
    return value.op != "address" and all(x.lanes == 1 for x in (value, *value.operands))
