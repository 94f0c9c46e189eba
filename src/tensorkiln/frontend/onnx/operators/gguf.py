"""DequantizePacked: the block formats of GGUF files.

Each decoder takes a matrix with the bytes of one block in each row, and gives rows of floats.
The formats that look their values up in large codebooks are not supported.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tensorkiln import dtypes, ops
from tensorkiln.dtypes import DType
from tensorkiln.errors import UnsupportedError
from tensorkiln.frontend.onnx.element_types import dtype_of
from tensorkiln.frontend.onnx.operators.registry import Ints, converts
from tensorkiln.graph import Node
from tensorkiln.ops.type_rules import check
from tensorkiln.symbolic import product


class _Format(NamedTuple):
    decode: Callable[[Node], Node]
    elements: int
    size: int  # bytes


_FORMATS: dict[str, _Format] = {}


def _decodes(name: str, elements: int, size: int) -> Callable[[Callable[[Node], Node]], None]:
    return lambda decode: _FORMATS.update({f"gguf:{name}": _Format(decode, elements, size)})


@converts("DequantizePacked")
def dequantize_packed(x: Node, *, format: str, output_dtype: int = 1, shape: Ints) -> Node:
    if format not in _FORMATS:
        raise UnsupportedError(f"DequantizePacked with format={format!r}")
    decode, elements, size = _FORMATS[format]
    check(x.dtype == dtypes.uint8, f"packed values can't be {x.dtype}")
    fits = len(shape) > 0 and min(shape) >= 0 and shape[-1] % elements == 0
    check(fits, f"{list(shape)} is not made of blocks of {elements}")
    blocks = ops.reshape(x, (product(shape) // elements, size))
    return ops.cast(ops.reshape(decode(blocks), shape), dtype_of(output_dtype))


def _bytes(blocks: Node, start: int, count: int) -> Node:
    return ops.narrow(blocks, 1, start, count)


def _number(blocks: Node, start: int, dtype: DType = dtypes.float16) -> Node:
    """A little-endian float."""
    bits = np.dtype(f"uint{8 * dtype.itemsize}")
    parts = [ops.cast(_bytes(blocks, start + n, 1), bits) * 256**n for n in range(dtype.itemsize)]
    return _real(ops.bitcast(sum(parts[1:], parts[0]), dtype))


def _planes(packed: Node, bits: int, run: int) -> Node:
    """Of each run of bytes in turn: the lowest `bits` bits of each byte, then the next lowest..."""
    count, length = packed.shape
    runs = ops.reshape(packed, (count, length // run, run))
    planes = [ops.bit_and(ops.shift_right(runs, n), (1 << bits) - 1) for n in range(0, 8, bits)]
    return ops.reshape(ops.concat(planes, 2), (count, length * len(planes)))


def _real(x: Node) -> Node:
    return ops.cast(x, dtypes.float32)


def _signed(x: Node) -> Node:
    return _real(ops.bitcast(x, dtypes.int8))


def _by_group(values: Node, scales: Node, offsets: Node | None = None) -> Node:
    """Each of a block's scales, and each offset, is for an equal share of its values."""
    (count, length), groups = values.shape, scales.shape[1]
    y = ops.reshape(values, (count, groups, length // groups)) * ops.unsqueeze(scales, [2])
    return y if offsets is None else y - ops.unsqueeze(offsets, [2])


def _nibbles(blocks: Node, start: int) -> Node:
    return _planes(_bytes(blocks, start, 16), 4, 16)


def _five_bits(blocks: Node, start: int) -> Node:
    return _real(16 * _planes(_bytes(blocks, start, 4), 1, 1) + _nibbles(blocks, start + 4))


@_decodes("q4_0", 32, 18)
def _q4_0(blocks: Node) -> Node:
    return _number(blocks, 0) * (_real(_nibbles(blocks, 2)) - 8)


@_decodes("q4_1", 32, 20)
def _q4_1(blocks: Node) -> Node:
    return _number(blocks, 0) * _real(_nibbles(blocks, 4)) + _number(blocks, 2)


@_decodes("q5_0", 32, 22)
def _q5_0(blocks: Node) -> Node:
    return _number(blocks, 0) * (_five_bits(blocks, 2) - 16)


@_decodes("q5_1", 32, 24)
def _q5_1(blocks: Node) -> Node:
    return _number(blocks, 0) * _five_bits(blocks, 4) + _number(blocks, 2)


@_decodes("q8_0", 32, 34)
def _q8_0(blocks: Node) -> Node:
    return _number(blocks, 0) * _signed(_bytes(blocks, 2, 32))


@_decodes("q8_1", 32, 36)
def _q8_1(blocks: Node) -> Node:
    return _number(blocks, 0) * _signed(_bytes(blocks, 4, 32))


@_decodes("q2_k", 256, 84)
def _q2_k(blocks: Node) -> Node:
    pairs = _real(_planes(_bytes(blocks, 0, 16), 4, 16))
    scales = _number(blocks, 80) * ops.narrow(pairs, 1, 0, 16)
    offsets = _number(blocks, 82) * ops.narrow(pairs, 1, 16, 16)
    return _by_group(_real(_planes(_bytes(blocks, 16, 64), 2, 32)), scales, offsets)


@_decodes("q3_k", 256, 110)
def _q3_k(blocks: Node) -> Node:
    values = 4 * _planes(_bytes(blocks, 0, 32), 1, 32) + _planes(_bytes(blocks, 32, 64), 2, 32)
    scales = _planes(_bytes(blocks, 96, 8), 4, 8) + 16 * _planes(_bytes(blocks, 104, 4), 2, 4)
    return _by_group(_real(values) - 4, _number(blocks, 108) * (_real(scales) - 32))


def _with_six_bit_scales(blocks: Node, values: Node) -> Node:
    """Four scales and four offsets fill the low bits of a byte each. The rest fill the gaps."""
    nibbles = _planes(_bytes(blocks, 12, 4), 4, 4)

    def factors(number: int) -> Node:
        own = _bytes(blocks, 4 + 4 * number, 4)
        scattered = ops.narrow(nibbles, 1, 4 * number, 4) + 16 * ops.shift_right(own, 6)
        return _number(blocks, 2 * number) * _real(ops.concat([ops.bit_and(own, 63), scattered], 1))

    return _by_group(_real(values), factors(0), factors(1))


@_decodes("q4_k", 256, 144)
def _q4_k(blocks: Node) -> Node:
    return _with_six_bit_scales(blocks, _planes(_bytes(blocks, 16, 128), 4, 32))


@_decodes("q5_k", 256, 176)
def _q5_k(blocks: Node) -> Node:
    values = 16 * _planes(_bytes(blocks, 16, 32), 1, 32) + _planes(_bytes(blocks, 48, 128), 4, 32)
    return _with_six_bit_scales(blocks, values)


@_decodes("q6_k", 256, 210)
def _q6_k(blocks: Node) -> Node:
    values = _planes(_bytes(blocks, 0, 128), 4, 64) + 16 * _planes(_bytes(blocks, 128, 64), 2, 32)
    return _by_group(_real(values) - 32, _number(blocks, 208) * _signed(_bytes(blocks, 192, 16)))


@_decodes("q8_k", 256, 292)
def _q8_k(blocks: Node) -> Node:
    return _number(blocks, 0, dtypes.float32) * _signed(_bytes(blocks, 4, 256))


def _uneven(nibbles: Node) -> Node:
    levels = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
    return ops.gather(ops.constant(levels, dtypes.float32), [nibbles])


@_decodes("iq4_nl", 32, 18)
def _iq4_nl(blocks: Node) -> Node:
    return _number(blocks, 0) * _uneven(_nibbles(blocks, 2))


@_decodes("iq4_xs", 256, 136)
def _iq4_xs(blocks: Node) -> Node:
    scales = 16 * _planes(_bytes(blocks, 2, 2), 2, 1) + _planes(_bytes(blocks, 4, 4), 4, 1)
    values = _uneven(_planes(_bytes(blocks, 8, 128), 4, 16))
    return _by_group(values, _number(blocks, 0) * (_real(scales) - 32))


@_decodes("mxfp4", 32, 17)
def _mxfp4(blocks: Node) -> Node:
    """Unlike in float8e8m0 the exponent 255 is a number, so the scale is halved to fit."""
    doubled = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]
    halves = ops.constant(np.ldexp(1.0, np.arange(256) - 128), dtypes.float32)
    values = ops.gather(ops.constant(doubled, dtypes.float32), [_nibbles(blocks, 1)])
    return ops.gather(halves, [_bytes(blocks, 0, 1)]) * values
