"""Reduces or scans a value across several threads of a group."""

from collections.abc import Callable
from dataclasses import dataclass

from tensorkiln.backends.gpu.grid import GROUP
from tensorkiln.loops import Value
from tensorkiln.symbolic import Dim


@dataclass(frozen=True)
class Teams:
    """A group's threads in teams of `size`, whose members are `gap` apart. Both are powers of 2."""

    size: int
    gap: int = 1

    @property
    def count(self) -> int:
        return GROUP // self.size

    def team_of(self, thread: Dim) -> Dim:
        return thread // (self.size * self.gap) * self.gap + thread % self.gap

    def member_of(self, thread: Dim) -> Dim:
        return thread // self.gap % self.size

    def total(
        self, value: Value, combine: Callable[[Value, Value], Value], thread: Dim, wave: int
    ) -> Value:
        """Every member gets it. Lanes exchange values, and waves meet in shared memory."""
        b, distance, span = value.builder, self.gap, self.size * self.gap
        while distance < min(span, wave):
            value = combine(value, b.exchange(value, b.index(thread) ^ distance))
            distance *= 2
        if distance == span:
            return value
        board = b.shared(value.dtype, GROUP)
        b.store(board, thread, value)
        b.barrier()
        first = thread // span * span + thread % self.gap
        value = b.load(board, first)
        for other in range(distance, span, distance):
            value = combine(value, b.load(board, first + other))
        return value

    def scan(
        self, value: Value, combine: Callable[[Value, Value], Value], thread: Dim, wave: int
    ) -> tuple[Value, Value]:
        """The total of the members up to this one, and that of them all. It may be in a loop."""
        b, distance, span = value.builder, self.gap, self.size * self.gap
        prefix = total = value
        while distance < min(span, wave):
            other = b.exchange(total, b.index(thread) ^ distance)
            is_later = (b.index(thread) & distance).differs(0)
            prefix = b.select(is_later, combine(other, prefix), prefix)
            total = combine(total, other)
            distance *= 2
        if distance == span:
            return prefix, total
        board = b.shared(value.dtype, GROUP)
        b.store(board, thread, total)
        b.barrier()
        first = thread // span * span + thread % self.gap
        before = total = b.load(board, first)
        for wave_start in range(distance, span, distance):
            before = b.select(b.below(thread % span, wave_start), before, total)
            total = combine(total, b.load(board, first + wave_start))
        b.barrier()
        return b.select(b.below(thread % span, distance), prefix, combine(before, prefix)), total
