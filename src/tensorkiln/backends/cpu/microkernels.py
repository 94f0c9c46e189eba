"""The table of ways to multiply a register tile. A new instruction is one more record here.

A record says which dtypes it takes, how its weights are packed, what the processor must have, and
how to emit one step. Choosing it, laying its weights out and tiling around it all follow from that.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from tensorkiln import dtypes
from tensorkiln.backends.kernels.decoding import level_of, widened
from tensorkiln.dtypes import DType
from tensorkiln.loops import Value
from tensorkiln.ops import Encoding
from tensorkiln.targets import Target

# Six rows of two vectors fill 12 of 16 registers. More rows would need more address registers than
# x86-64 has, so machines with 32 vector registers take more panels instead.
TILE_ROWS = 6

# Takes a vector of packed weights, a step within it, their encoding and the sums' dtype.
Widen = Callable[[Value, int, Encoding, DType], Value]
# Takes a word of the left operand from each of `rows`, and vectors of widened weights and of sums.
MultiplyAdd = Callable[[Value, Value, Value], Value]


def _convert(packed: Value, _: int, encoding: Encoding, dtype: DType) -> Value:
    return widened(packed, encoding.element, dtype)


def _unpack(packed: Value, step: int, encoding: Encoding, _: DType) -> Value:
    return level_of(packed, step * encoding.bits, encoding)


def _look_up(packed: Value, step: int, encoding: Encoding, dtype: DType) -> Value:
    """A permute of 16 lanes takes a step less than converting, and serves any table."""
    b = packed.builder
    return b.look_up(b.constant(encoding.levels, dtype, packed.lanes), packed >> 4 * step)


def _split_into(dtype: DType) -> Widen:
    def split(packed: Value, _: int, encoding: Encoding, __: DType) -> Value:
        return packed.builder.convert(packed.builder.bitcast(packed, encoding.stored), dtype)

    return split


def _fma(left: Value, right: Value, total: Value) -> Value:
    return total.builder.fma(left, right, total)


def _dot_pairs(left: Value, right: Value, total: Value) -> Value:
    b = total.builder
    return total + b.dot_pairs(b.bitcast(b.splat(left, total.lanes), dtypes.int16), right)


def _multiply_long(left: Value, right: Value, total: Value) -> Value:
    """NEON has no sum of pairs, but it widens, multiplies and adds in one instruction."""
    b, pair = total.builder, total.builder.bitcast(left, dtypes.int16)
    for n in range(2):
        factors = (
            b.splat(b.extract(pair, n), total.lanes),
            b.shuffle(right, right, range(n, right.lanes, 2)),
        )
        total += b.convert(factors[0], total.dtype) * b.convert(factors[1], total.dtype)
    return total


def _dot_quads(dtype: DType) -> MultiplyAdd:
    def dot(left: Value, right: Value, total: Value) -> Value:
        b = total.builder
        return b.dot_quads(total, b.bitcast(b.splat(left, total.lanes), dtype), right)

    return dot


def _dot_matrices(dtype: DType) -> MultiplyAdd:
    def dot(left: Value, right: Value, total: Value) -> Value:
        return total.builder.dot_matrices(total, total.builder.bitcast(left, dtype), right)

    return dot


def _fields(dtype: DType) -> Widen:
    """Each of a word's elements of `dtype` gets one of the codes that lie in its own bits."""

    def fields(packed: Value, step: int, encoding: Encoding, _: DType) -> Value:
        bits, packed = encoding.bits, packed.builder.bitcast(packed, dtypes.int32)
        if code_offset(encoding, dtype):  # flipping its top bit offsets a code by half the range
            packed ^= sum(1 << n - 1 for n in range(bits, 33, bits))
        if bits < 8 * dtype.itemsize:
            mask = sum((1 << bits) - 1 << n for n in range(0, 32, 8 * dtype.itemsize))
            packed = (packed >> step * bits if step else packed) & mask
        return packed.builder.bitcast(packed, dtype)

    return fields


def code_offset(encoding: Encoding, dtype: DType) -> int:
    """What is added to codes as they become elements of `dtype`. Masking leaves them unsigned."""
    stays_signed = dtype == dtypes.int8 and encoding.bits == 8
    return (encoding.is_signed - stays_signed) << encoding.bits - 1


def _bytes_of(left: Value, lanes: int) -> Value:
    return left.builder.bitcast(left.builder.splat(left, lanes), dtypes.int8)


def _dot_codes(left: Value, right: Value, total: Value) -> Value:
    return total.builder.dot_quads(total, right, _bytes_of(left, total.lanes))


def _add_halves(pairs: Value) -> Value:
    b, halves = pairs.builder, pairs.builder.bitcast(pairs, dtypes.int16)
    return b.dot_pairs(halves, b.constant(1, dtypes.int16, halves.lanes))


def _dot_in_halves(left: Value, right: Value, total: Value) -> Value:
    """Each lane holds two sums of int16."""
    b, products = total.builder, total.builder.dot_byte_pairs(right, _bytes_of(left, total.lanes))
    return b.bitcast(b.bitcast(total, dtypes.int16) + products, dtypes.int32)


def _dot_through_halves(left: Value, right: Value, total: Value) -> Value:
    return total + _add_halves(total.builder.dot_byte_pairs(right, _bytes_of(left, total.lanes)))


@dataclass(frozen=True)
class Microkernel:
    """Dtypes go by name. Each lane of packed weights holds `group` neighbours along the sum.

    If `left` is narrower than the accumulator, one step multiplies a whole group. Otherwise a step
    takes one weight of it.

    A matrix instruction sums several `rows` in one vector. That has so many times fewer columns,
    and the lanes of both operands are so many times wider.
    """

    name: str
    left: str
    weights: tuple[str, ...]
    accumulator: str
    widen: Widen = _convert
    multiply_add: MultiplyAdd = _fma
    group: int = 1
    feature: str = ""  # one of `Target.extensions`
    is_blocked: bool = False  # each block is summed on its own, and then scaled
    takes_tables: bool = False
    tile_rows: int = TILE_ROWS
    rows: int = 1
    # Of those that sum a block in integers:
    codes: str = ""  # the dtype that `widen` gives
    max_block: int = 256  # so that its sum is exact in float32
    settle: Callable[[Value], Value] | None = None  # makes an int32 of what a lane has gathered

    def runs_on(self, target: Target) -> bool:
        return not self.feature or self.feature in target.extensions


def _dot(
    name: str, left: DType, weights: tuple[str, ...], step: MultiplyAdd, rows: int = 1, **more: Any
) -> Microkernel:
    split, group = _split_into(dtypes.int8 if left.itemsize == 1 else left), 4 // left.itemsize
    kinds = left.name, weights, "int32"
    return Microkernel(name, *kinds, split, step, group * rows, rows=rows, **more)


def _blocks(bits: int, widen: Widen = _unpack, feature: str = "") -> Microkernel:
    elements, takes_tables = (f"int{bits}", f"uint{bits}"), widen is _look_up
    kinds = "float32", elements, "float32"
    return Microkernel("blocks", *kinds, widen, _fma, 32 // bits, feature, True, takes_tables)


def _integer_blocks(
    name: str, left: DType, codes: DType, step: MultiplyAdd, widths: Iterable[int], **more: Any
) -> Iterator[Microkernel]:
    for bits in widths:
        kinds = left.name, (f"int{bits}", f"uint{bits}"), "int32"
        yield Microkernel(
            name,
            *kinds,
            _fields(codes),
            step,
            32 // bits * more.get("rows", 1),
            is_blocked=True,
            codes=codes.name,
            **more,
        )


_BYTES, _SIGNED = (dtypes.int8, dtypes.uint8), (dtypes.int8, dtypes.int8)
# Each vector of weights takes two registers once it is split, which leaves too few for six rows.
_NEON: dict[str, Any] = {"feature": "neon", "tile_rows": 4}

# The first that suits is taken.
MICROKERNELS = (
    _dot("vpdpbusd", dtypes.uint8, ("int8",), _dot_quads(dtypes.uint8), feature="vnni"),
    _dot("usmmla", dtypes.uint8, ("int8",), _dot_matrices(dtypes.uint8), rows=2, feature="i8mm"),
    _dot("usdot", dtypes.uint8, ("int8",), _dot_quads(dtypes.uint8), feature="i8mm"),
    _dot("sdot", dtypes.int8, ("int8",), _dot_quads(dtypes.int8), feature="dotprod"),
    _dot("smlal", dtypes.int16, ("int8", "int16"), _multiply_long, **_NEON),
    _dot("pmaddwd", dtypes.int16, ("int8", "int16"), _dot_pairs),
    *_integer_blocks("vpdpbusd", *_BYTES, _dot_codes, (2, 4, 8), feature="vnni"),
    *_integer_blocks(
        "smmla", *_SIGNED, _dot_matrices(dtypes.int8), (2, 4, 8), rows=2, feature="i8mm"
    ),
    *_integer_blocks("sdot", *_SIGNED, _dot_codes, (2, 4, 8), feature="dotprod"),
    # 16 products of 15 and 127 just fit in an int16. With codes of 8 bits, even two wouldn't.
    *_integer_blocks(
        "pmaddubsw",
        *_BYTES,
        _dot_in_halves,
        (2, 4),
        feature="ssse3",
        max_block=32,
        settle=_add_halves,
    ),
    *_integer_blocks("pmaddubsw_pmaddwd", *_BYTES, _dot_through_halves, (2, 4), feature="ssse3"),
    *_integer_blocks("smlal", dtypes.int16, dtypes.int16, _multiply_long, (2, 4, 8), **_NEON),
    *_integer_blocks("pmaddwd", dtypes.int16, dtypes.int16, _dot_pairs, (2, 4, 8)),
    _blocks(4, _look_up, feature="permute16"),
    *map(_blocks, (2, 4, 8)),
    Microkernel("widening", "float32", ("int8", "uint8", "int16", "bfloat16"), "float32"),
    Microkernel("widening", "float32", ("float16",), "float32", feature="f16c"),
    *(Microkernel("fma", x.name, (x.name,), x.name) for x in dtypes.NATIVE),
)
# For the weights that `pairing.py` picks. A step holds two lines of them, so it has a row fewer.
PAIRS = Microkernel("pairs", "float32", ("float32",), "float32", feature="adders", tile_rows=5)


def find_microkernel(
    target: Target, left: DType, encoding: Encoding, accumulator: DType, run: int = 0
) -> Microkernel | None:
    """`run` is how many weights lie one after another along the sum, if that is settled."""
    for each in MICROKERNELS:
        if (
            (each.left, each.accumulator) == (dtypes.name_of(left), dtypes.name_of(accumulator))
            and encoding.element in each.weights
            and each.is_blocked == bool(encoding.block)
            and (encoding.block or run) % each.group == 0
            and (not each.codes or encoding.block <= each.max_block)
            and (each.takes_tables or not encoding.table)
            and each.runs_on(target)
        ):
            return each
    return None
