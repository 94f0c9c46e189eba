"""The shape of a register tile, and how its operands are multiplied."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from tensorkiln import dtypes
from tensorkiln.backends.cpu.operators import BLOCK, BLOCK_WORDS, NIBBLES
from tensorkiln.dtypes import DType
from tensorkiln.loops import Builder, Value
from tensorkiln.symbolic import Dim
from tensorkiln.targets import Target

# Six rows of two vectors fill 12 of 16 registers. More rows would need more address registers than
# x86-64 has, so machines with 32 vector registers take more panels instead.
TILE_ROWS = 6
MAX_TILE_PANELS = 4
MAX_BYTES_A_STEP_FROM_L2 = 128
UNROLL = 4

CODES = (*range(8), *range(-8, 0))  # what each pattern of four bits stands for

Packing = Literal["plain", "pairs", "quads", "blocks"]


@dataclass(frozen=True)
class Tiling:
    """Sums have `dtype`. The right operand is `stored` in it, or in one that widens exactly.

    With the packing "pairs", each element of either operand holds two integers of half its width,
    and with "quads", four bytes.
    With "blocks", each tap of the right operand is a block of 4-bit codes followed by its scales.
    """

    dtype: DType
    target: Target
    stored: DType
    packing: Packing = "plain"

    @property
    def name(self) -> str:
        narrow = "" if self.stored == self.dtype else f"_by_{self.stored}"
        return f"{self.dtype}{narrow}" + ("" if self.packing == "plain" else f"_{self.packing}")

    @property
    def lanes(self) -> int:
        return self.target.lanes(self.dtype)

    @property
    def width(self) -> int:
        return self.target.panel_width(self.dtype)

    @property
    def line_bytes(self) -> int:
        """The size of one line of a panel."""
        return self.width * self.stored.itemsize

    @property
    def steps_per_line(self) -> int:
        return NIBBLES if self.packing == "blocks" else 1

    def lines_per_tap(self, depth: Dim) -> Dim:
        return BLOCK_WORDS if self.packing == "blocks" else depth

    def panels_at_once(self, rows: int = TILE_ROWS) -> int:
        """As many as let the sums fill three quarters of the registers, as a power of two."""
        fitting = self.target.vector_registers * 3 // 4 // (rows * self.width // self.lanes)
        return min(1 << fitting.bit_length() - 1, MAX_TILE_PANELS)

    @property
    def pass_depth(self) -> int:
        """How much of a long sum is done in one pass. A tile's panels then fill an eighth of L2.

        If they are read too fast for L2, they fill two thirds of L1 instead.
        """
        step = self.panels_at_once() * self.width * self.dtype.itemsize
        is_hungry = step > MAX_BYTES_A_STEP_FROM_L2
        room = self.target.l1_bytes * 2 // 3 if is_hungry else self.target.l2_bytes // 8
        return max(room // step, BLOCK if self.packing == "blocks" else 1)  # a block is never cut

    def widen(self, b: Builder, stored: Value, step: int) -> Value:
        """What a vector of the right operand holds for one of its line's steps."""
        if self.packing == "blocks" and self.lanes == len(CODES):  # a step less than converting
            table = b.convert(b.constant(CODES, dtypes.int32, self.lanes), self.dtype)
            return b.look_up(table, stored >> 4 * step)
        if self.packing == "blocks":
            return b.convert(stored << 28 - 4 * step >> 28, self.dtype)
        if self.packing == "pairs":
            halves = dtypes.int16 if self.stored == dtypes.int32 else dtypes.int8
            return b.convert(b.bitcast(stored, halves), dtypes.int16)
        if self.packing == "quads":
            return b.bitcast(stored, dtypes.int8)
        if self.stored.name == "bfloat16":  # it is the upper half of a float32
            return b.bitcast(b.convert(stored, dtypes.uint32) << 16, self.dtype)
        return b.convert(b.bitcast(stored, self.stored), self.dtype)

    def multiply_add(self, b: Builder, left: Value, right: Value, total: Value) -> Value:
        if self.packing == "pairs":
            return total + b.dot_pairs(b.bitcast(b.splat(left, self.lanes), dtypes.int16), right)
        if self.packing == "quads":
            factors = b.bitcast(b.splat(left, self.lanes), np.dtype(self.target.byte_factor))
            return b.dot_quads(total, factors, right)
        return b.fma(left, right, total)
