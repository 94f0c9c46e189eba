"""The part of the builder for GPU kernels, which every thread of a grid of groups runs.

A group's threads are numbered with axis 0 varying fastest, and each run of `Target.wave` of them
is a wave. A vector access must be aligned to its whole size.
"""

from typing import Literal

from tensorkiln.dtypes import DType
from tensorkiln.loops.arithmetic import INDEX
from tensorkiln.loops.ir import Operand, Value, pointer_to
from tensorkiln.loops.memory import Memory
from tensorkiln.symbolic import Dim

Update = Literal["add", "min", "max", "and", "or", "xor", "swap"]


class Threads(Memory):
    def local_id(self, axis: int = 0) -> Value:
        return self._pure("local_id", (), INDEX, axis)

    def group_id(self, axis: int = 0) -> Value:
        return self._pure("group_id", (), INDEX, axis)

    def group_count(self, axis: int = 0) -> Value:
        return self._pure("group_count", (), INDEX, axis)

    def shared(self, dtype: DType, count: int) -> Value:
        """An array for the whole group, aligned to 16 bytes. It starts out unspecified."""
        return self._effect("shared", (), pointer_to(dtype, "shared"), count)

    def extent(self, pointer: Value, count: Dim) -> None:
        """Say how many elements a parameter points to. Only the simulator takes notice."""
        self._effect("extent", (pointer, self.index(count)))

    def barrier(self) -> None:
        """Every thread of the group waits here, and then sees what the others have written."""
        self._effect("barrier", ())

    def exchange(self, value: Value, lane: Value) -> Value:
        """A scalar, as that lane of this wave has it. The wave's threads must all come here.

        The lane is an int64, taken modulo the wave's width.
        """
        return self._effect("exchange", (value, lane), value.type)

    # These take 32 or 64 bits in global or shared memory, order nothing, and give the old value.

    def atomic_update(self, update: Update, pointer: Value, index: Dim, operand: Operand) -> Value:
        _, value = self._alike([self.constant(0, pointer.dtype), operand])
        operands = self.offset(pointer, index), value
        return self._effect("atomic_update", operands, value.type, update)

    def atomic_replace(self, pointer: Value, index: Dim, old: Operand, new: Operand) -> Value:
        """Writes the integer `new` if `old` is there."""
        zero, *values = self._alike([self.constant(0, pointer.dtype), old, new])
        return self._effect("atomic_replace", (self.offset(pointer, index), *values), zero.type)
