"""Spells casts to and from the narrow dtypes as arithmetic on their bits.

The bits are worked on as signed integers, which every vector unit can compare.
"""

import functools
from typing import NamedTuple

import numpy as np

from tensorkiln import dtypes, ops
from tensorkiln.dtypes import DType, float32, float64, int32, int64
from tensorkiln.graph import Node


class FloatFormat(NamedTuple):
    """A binary float: a sign, an exponent, and `fraction_bits` bits after an implied one."""

    fraction_bits: int
    least_exponent: int  # of the normal numbers
    sign_bit: int
    largest: int  # these three are bit patterns
    overflow: int  # an infinity, else a NaN, else the largest number
    nan: int

    @property
    def sign(self) -> int:
        return 1 << self.sign_bit

    @property
    def lacks_negative_zero(self) -> bool:
        """Its pattern is then the only NaN."""
        return self.overflow == self.sign


@functools.cache
def _format_of(dtype: DType) -> FloatFormat:
    info = dtypes.float_info(dtype)
    specials = np.array([float(info.max), np.inf, np.nan]).astype(dtype)
    patterns = specials.view(f"uint{8 * dtype.itemsize}").tolist()
    return FloatFormat(info.nmant, info.minexp, info.bits - 1, *patterns)


def decode(bits: Node, dtype: DType) -> Node:
    """The numbers that a carrier holds, exactly, as float32 or int32."""
    code = ops.cast(bits, int32)
    if dtype in dtypes.NARROW_INTEGERS:
        count, lowest = 1 << dtypes.bit_width(dtype), int(dtypes.lowest(dtype))
        return ops.bit_and(code - lowest, count - 1) + lowest
    if dtype.name == "bfloat16":
        return ops.bitcast(ops.shift_left(code, 16), float32)
    if dtype.name == "float8_e8m0fnu":
        power = ops.maximum(ops.shift_left(code, 23), 1 << 22)  # 2**-127 is subnormal
        return ops.where(ops.equal(code, 0xFF), np.nan, ops.bitcast(power, float32))
    return _decode_float(code, _format_of(dtype))


def _decode_float(code: Node, narrow: FloatFormat) -> Node:
    wide = _format_of(float32)
    magnitude = ops.bit_and(code, narrow.sign - 1)
    aligned = ops.shift_left(magnitude, wide.fraction_bits - narrow.fraction_bits)
    steps = ops.cast(magnitude, float32) * 2.0 ** (narrow.least_exponent - narrow.fraction_bits)
    is_subnormal = ops.less(magnitude, 1 << narrow.fraction_bits)
    result = ops.where(is_subnormal, ops.bitcast(steps, int32), aligned + _rebias(narrow, wide))
    if narrow.lacks_negative_zero:
        result = ops.where(ops.equal(code, narrow.nan), wide.nan, result)
    elif narrow.overflow > narrow.largest:
        is_special = ops.less(narrow.largest, magnitude)
        result = ops.where(is_special, ops.bit_or(aligned, wide.overflow), result)
    sign = ops.shift_left(ops.bit_and(code, narrow.sign), wide.sign_bit - narrow.sign_bit)
    return ops.bitcast(ops.bit_or(result, sign), float32)


def _rebias(narrow: FloatFormat, wide: FloatFormat) -> int:
    """What the wide pattern of a normal number has more than the narrow one, once aligned."""
    return (narrow.least_exponent - wide.least_exponent) << wide.fraction_bits


def encode(x: Node, dtype: DType) -> Node:
    """The carrier of `x` cast to a narrow dtype."""
    if dtype in dtypes.NARROW_INTEGERS:
        code = _encode_integer(x, dtype)
    elif dtype.name == "float8_e8m0fnu":
        code = _encode_power_of_two(ops.cast(_as_float(x), float64))
    else:
        code = _encode_float(_as_float(x), _format_of(dtype))
    return ops.cast(code, dtypes.carrier(dtype))


def _encode_integer(x: Node, dtype: DType) -> Node:
    """An integer that is out of range wraps, and a float becomes 0."""
    whole = ops.cast(x, int32)
    if dtypes.is_float(x.dtype):
        fits = ops.equal(ops.clip(whole, dtypes.lowest(dtype), dtypes.highest(dtype)), whole)
        whole = ops.where(fits, whole, 0)
    return ops.bit_and(whole, (1 << dtypes.bit_width(dtype)) - 1)


def _as_float(x: Node) -> Node:
    """A float that rounds to any narrow format just as `x` itself does."""
    if dtypes.is_float(x.dtype):
        return x
    if x.dtype.itemsize < 8:
        return ops.cast(x, float32 if x.dtype.itemsize < 4 else float64)
    # Rounding twice could turn a near tie into a tie. So the 11 bits that float64 may have no
    # room for are replaced by one, which says whether any was set.
    low = ops.bit_and(x, 0x7FF)
    sticky = ops.bit_or(x - low, ops.bit_and(low + 0x7FF, 0x800))
    nearest = ops.cast(x, float64)
    return ops.where(ops.less(ops.absolute(nearest), 2.0**53), nearest, ops.cast(sticky, float64))


def _encode_power_of_two(x: Node) -> Node:
    """Ties go up. What is too large, or not positive, is NaN."""
    exponent = ops.shift_right(ops.bitcast(x, int64) + (1 << 51), 52) - 1023
    is_valid = ops.bit_and(ops.less(0, x), ops.less(x, 2.0**128))
    return ops.where(is_valid, ops.maximum(exponent + 127, 0), 0xFF)


def _encode_float(x: Node, narrow: FloatFormat) -> Node:
    """Ties go to even. A fraction that rounds up to 2 carries into the exponent by itself."""
    wide = _format_of(x.dtype)
    bits = ops.bitcast(x, int32 if x.dtype == float32 else int64)
    magnitude = ops.bit_and(bits, wide.sign - 1)
    dropped, rebias = wide.fraction_bits - narrow.fraction_bits, _rebias(narrow, wide)
    is_odd = ops.bit_and(ops.shift_right(magnitude, dropped), 1)
    code = ops.shift_right(magnitude + is_odd + ((1 << (dropped - 1)) - 1 - rebias), dropped)
    if rebias:  # bfloat16 has the range of float32, and so its subnormals and its overflow too
        # Adding a number whose last place is the least subnormal makes the machine round.
        anchor = ops.constant(2.0 ** (narrow.least_exponent + dropped), x.dtype)
        anchored = ops.bitcast(ops.bitcast(magnitude, x.dtype) + anchor, bits.dtype)
        is_subnormal = ops.less(magnitude, rebias + (1 << wide.fraction_bits))
        code = ops.where(is_subnormal, anchored - ops.bitcast(anchor, bits.dtype), code)
        code = ops.minimum(code, narrow.overflow)
    code = ops.where(ops.less(wide.overflow, magnitude), narrow.nan, code)
    sign = ops.bit_and(ops.shift_right(bits, wide.sign_bit - narrow.sign_bit), narrow.sign)
    signed = ops.bit_or(code, sign)
    return ops.where(ops.equal(code, 0), 0, signed) if narrow.lacks_negative_zero else signed
