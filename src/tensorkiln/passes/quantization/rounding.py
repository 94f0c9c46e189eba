"""Rounds arrays of weights to narrow dtypes."""

from typing import NamedTuple

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array, DType

LARGEST_INT8_CODE = 127
BLOCK = 32

# The codes, before rounding, that are tried for a block's largest weight. The usual choice is -8,
# which wastes no code. The others often suit the remaining 31 weights better.
PEAK_CODES = (-8.0, -7.0, -7.35, -7.7, -8.3, -8.65, -9.0)
BLOCKS_AT_ONCE = 2048  # so that the search's arrays stay in the L2 cache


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
    height = max(BLOCKS_AT_ONCE // columns, 1)
    for row in range(0, rows, height):
        for column in range(0, columns, BLOCKS_AT_ONCE):
            tile = np.s_[row : row + height, :, column : column + BLOCKS_AT_ONCE]
            codes[tile], scales[tile] = _search(np.ascontiguousarray(blocks[tile], dtypes.float32))
    return Scaled(codes, scales)


def _search(blocks: Array) -> Scaled:
    """Of the candidates, the codes and scale that leave each block the least squared error.

    For weights w and codes q, the best scale is w·q / q·q, and it leaves w·w - (w·q)² / q·q.
    """
    high, low = blocks.max(1, keepdims=True), blocks.min(1, keepdims=True)
    peaks = np.where(high >= -low, high, low)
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
