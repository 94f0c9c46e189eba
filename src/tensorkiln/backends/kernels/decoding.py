"""Widens encoded weights in registers."""

from collections.abc import Sequence

from tensorkiln import dtypes
from tensorkiln.dtypes import DType
from tensorkiln.loops import Value
from tensorkiln.ops import Encoding


def widened(carried: Value, element: str, dtype: DType) -> Value:
    """From the bits of an element of a byte or more."""
    b = carried.builder
    if element == "bfloat16":  # it is the upper half of a float32
        return b.bitcast(b.convert(carried, dtypes.uint32) << 16, dtype)
    return b.convert(b.bitcast(carried, dtypes.named(element)), dtype)


def level_of(word: Value, shift: Value | int, encoding: Encoding) -> Value:
    """One of `encoding.levels`, for the code that starts `shift` bits into an int32."""
    b, bits = word.builder, encoding.bits
    if encoding.table:
        return _picked(word >> shift, encoding.levels)
    is_signed, zero = encoding.is_signed, encoding.zero
    if (
        not is_signed and zero == 1 << bits - 1
    ):  # flipping each top bit subtracts it, for all at once
        word, is_signed, zero = word ^ sum(zero << n for n in range(0, 32, bits)), True, 0
    code = word << 32 - bits - shift >> 32 - bits if is_signed else word >> shift & (1 << bits) - 1
    return b.convert(code - zero if zero else code, dtypes.float32)


def _picked(code: Value, levels: Sequence[float]) -> Value:
    b, half = code.builder, len(levels) // 2
    if not half:
        return b.constant(levels[0], dtypes.float32)
    is_upper = (code & half).differs(0)
    return b.select(is_upper, _picked(code, levels[half:]), _picked(code, levels[:half]))
