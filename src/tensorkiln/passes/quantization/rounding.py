"""Rounds arrays of weights to narrow dtypes."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array, DType

LARGEST_INT8_CODE = 127
BLOCK = 32

# The codes, before rounding, that are tried for a block's largest weight. The usual choice is -8,
# which wastes no code. The others often suit the remaining 31 weights better.
PEAK_CODES = (-8.0, -7.0, -7.35, -7.7, -8.3, -8.65, -9.0)
BYTE_PEAK_CODES = (-128, -127, -126, -125, -124)
BLOCKS_AT_ONCE = 2048  # so that the search's arrays stay in the L2 cache
MIN_TILE_WIDTH = 256  # columns, along which NumPy's loops run


class Scaled(NamedTuple):
    """The weights are close to `codes * scales`, which broadcast."""

    codes: Array
    scales: Array


def to_half(values: Array, dtype: DType) -> Array | None:
    """None if the largest value would overflow, or is so small that all would lose bits."""
    limits, peak = dtypes.float_info(dtype), _peaks(values, None).item()
    fits = peak == 0 or float(limits.smallest_normal) <= peak <= float(limits.max)
    return values.astype(dtype) if fits else None


def to_int8(values: Array, axes: tuple[int, ...]) -> Scaled:
    """Symmetric, with one scale for all the values along `axes`."""
    scales = _peaks(values, axes) / np.float32(LARGEST_INT8_CODE)
    ratios = values / np.where(scales == 0, np.float32(1), scales)
    # A subnormal scale is coarsely rounded, so a ratio can exceed the largest code.
    np.rint(ratios, out=ratios).clip(-LARGEST_INT8_CODE, LARGEST_INT8_CODE, out=ratios)
    return Scaled(ratios.astype(dtypes.int8), scales)


def _peaks(values: Array, axes: tuple[int, ...] | None) -> Array:
    """The largest magnitudes, without a copy of the values."""
    high, low = values.max(axes, keepdims=True), values.min(axes, keepdims=True)
    return np.asarray(np.maximum(high, -low), dtypes.float32)


def to_int4(matrix: Array) -> Scaled:
    """Codes of shape (K / 32, 32, N), with a scale for each block of 32 rows of a column."""
    blocks = matrix.reshape(-1, BLOCK, matrix.shape[1])
    rows, _, columns = blocks.shape
    codes = np.empty(blocks.shape, dtypes.named("int4"))
    scales = np.empty((rows, 1, columns), dtypes.float32)
    for tile, values in _tiles(blocks):
        codes[tile], scales[tile] = _search(values)
    return Scaled(codes, scales)


def to_packed_blocks(matrix: Array, bits: int) -> Scaled:
    """Codes of 4 or 8 bits, offset by half their range and in bytes, with bfloat16 scales.

    A scale is rounded before its codes are, so being narrow costs it nearly nothing.
    """
    blocks = matrix.reshape(-1, BLOCK, matrix.shape[1])
    (rows, _, columns), middle = blocks.shape, 1 << bits - 1
    packed = np.empty((rows, BLOCK * bits // 8, columns), dtypes.uint8)
    scales = np.empty((rows, 1, columns), dtypes.named("bfloat16"))
    for tile, values in _tiles(blocks):
        scales[tile] = _search(values).scales if bits == 4 else _byte_scales(values, scales.dtype)
        codes = (_codes(values, scales[tile], middle) + middle).astype(dtypes.uint8)
        packed[tile] = codes[:, ::2] | codes[:, 1::2] << 4 if bits == 4 else codes
    return Scaled(packed.reshape(-1, columns), scales[:, 0])


def _tiles(blocks: Array) -> Iterator[tuple[tuple[slice, ...], Array]]:
    rows, _, columns = blocks.shape
    width = min(columns, max(BLOCKS_AT_ONCE // rows, MIN_TILE_WIDTH))
    for column in range(0, columns, width):
        for row in range(0, rows, height := BLOCKS_AT_ONCE // width):
            tile = np.s_[row : row + height, :, column : column + width]
            yield tile, np.ascontiguousarray(blocks[tile], dtypes.float32)


def _codes(blocks: Array, scales: Array, middle: int) -> Array:
    wide = scales.astype(dtypes.float32)
    codes: Array = blocks / np.where(wide == 0, np.float32(1), wide)
    np.rint(codes, out=codes).clip(-middle, middle - 1, out=codes)
    return codes


def _signed_peaks(blocks: Array) -> Array:
    high, low = blocks.max(1, keepdims=True), blocks.min(1, keepdims=True)
    return np.asarray(np.where(high >= -low, high, low))


def _byte_scales(blocks: Array, dtype: DType) -> Array:
    """Rounding errors are as good as random, so the best of a few scales leaves a fifth less."""
    peaks = _signed_peaks(blocks)
    candidates = np.stack([peaks / np.float32(code) for code in BYTE_PEAK_CODES]).astype(dtype)
    errors = []
    for scales in candidates:
        misses = _codes(blocks, scales, 128)
        misses *= scales.astype(dtypes.float32)
        misses -= blocks
        errors.append(_dot(misses, misses))
    return np.take_along_axis(candidates, np.argmin(errors, axis=0)[None], 0).squeeze(0)


def _search(blocks: Array) -> Scaled:
    """Of the candidates, the codes and scale that leave each block the least squared error.

    For weights w and codes q, the best scale is w·q / q·q, and it leaves w·w - (w·q)² / q·q.
    """
    peaks = _signed_peaks(blocks)
    units = blocks / np.where(peaks == 0, np.float32(1), peaks)

    def fit(peak_code: Array) -> tuple[Array, Array, Array]:
        codes = units * peak_code
        np.rint(codes, out=codes).clip(-8, 7, out=codes)
        overlap = _dot(units, codes)
        scales = overlap / np.maximum(_dot(codes, codes), 1)
        return codes, scales, overlap * scales

    candidates = np.array(PEAK_CODES, dtypes.float32)
    explained = [fit(candidate)[2] for candidate in candidates]
    codes, scales, _ = fit(candidates[np.argmax(explained, axis=0)])
    return Scaled(codes.astype(dtypes.int8), scales * peaks)


def _dot(a: Array, b: Array) -> Array:
    return np.asarray(np.einsum("bkn,bkn->bn", a, b))[:, None]
