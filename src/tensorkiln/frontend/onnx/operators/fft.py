"""Spectra. A signal's last axis holds a real number, or the two parts of a complex one."""

from collections.abc import Callable
from typing import Any

from tensorkiln import dtypes, ops
from tensorkiln.errors import ModelError
from tensorkiln.frontend.onnx.element_types import dtype_of
from tensorkiln.frontend.onnx.operators.common import (
    as_scalar,
    check_float,
    check_rank,
    count,
    shaped,
)
from tensorkiln.frontend.onnx.operators.registry import converts, forwards_attributes
from tensorkiln.graph import Node
from tensorkiln.ops import Complex
from tensorkiln.ops.nn import spectra
from tensorkiln.ops.type_rules import check


def _as_complex(x: Node) -> Complex:
    check_float(x)
    parts = x.shape[-1]
    check(not isinstance(parts, int) or parts in (1, 2), f"a number can't have {parts} parts")
    if parts != 1:
        x = ops.pad(x, [(0, 0)] * (x.rank - 1) + [(0, 2 - parts)])
    return Complex(*(ops.squeeze(ops.narrow(x, -1, k, 1), [-1]) for k in range(1 + (parts != 1))))


@converts("DFT")
def dft_by_attribute(
    x: Node, length: Node | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Node:
    check_rank(x, at_least=2)
    axis, last = ops.normalize_axis(axis, x.rank), x.rank - 1
    check(axis != last, "the last axis holds a number's parts, and can't be transformed")
    order = [*range(axis), *range(axis + 1, last), axis, last]
    signal = _as_complex(ops.transpose(x, order))
    n = 2 * (signal.length - 1) if inverse and onesided else signal.length
    n = n if length is None else count(length, "DFT's dft_length", low=1)
    if inverse and onesided:
        y = ops.unsqueeze(ops.inverse_real_fft(signal, n), [-1])
    elif inverse:
        y = spectra.joined(ops.inverse_fft(signal.resized(n)))
    else:
        y = spectra.spectrum(signal.resized(n), onesided=bool(onesided))
    return ops.transpose(y, map(order.index, range(x.rank)))


@converts("DFT", since=20)
@forwards_attributes(dft_by_attribute, without=["axis"])
def dft(x: Node, length: Node | None = None, axis: Node | None = None, **attributes: Any) -> Node:
    def along(axis: int) -> Node:
        return dft_by_attribute(x, length, axis=axis, **attributes)

    if axis is None:
        return along(-2)
    if isinstance(fixed := ops.uniform_value(axis), int):
        return along(fixed)
    return _along_any(as_scalar(axis), x.rank, along)


def _along_any(axis: Node, rank: int, along: Callable[[int], Node], first: int = 0) -> Node:
    """A branch for each axis that a run may name, since each has its own length."""
    if first >= rank - 1:
        raise ModelError(f"DFT's axis must be one of the first {rank - 1} of {rank}")
    return ops.branch(
        ops.bit_or(ops.equal(axis, first), ops.equal(axis, first - rank)),
        lambda: [along(first)],
        lambda: [_along_any(axis, rank, along, first + 1)],
    )[0]


@converts("STFT")
def stft(
    signal: Node,
    frame_step: Node,
    window: Node | None = None,
    frame_length: Node | None = None,
    *,
    onesided: int = 1,
) -> Node:
    if signal.rank == 2:  # PyTorch leaves out a real signal's last axis
        signal = ops.unsqueeze(signal, [2])
    check(signal.rank == 3, "the signal must be (batch, samples, 1 or 2)")
    step, samples = count(frame_step, "STFT's frame_step", low=1), signal.shape[1]
    length = samples if window is None else window.size
    if frame_length is not None:
        given = count(frame_length, "STFT's frame_length", low=1)
        if window is not None:
            window = shaped(window, (given,), "the window")
        # A fixed length gets the better transform, whichever operand tells it.
        length = length if window is not None and isinstance(length, int) else given
    return spectra.short_time(_as_complex(signal), step, length, window, onesided=bool(onesided))


@converts("MelWeightMatrix")
def mel_weight_matrix(
    bands: Node,
    dft_length: Node,
    sample_rate: Node,
    lowest: Node,
    highest: Node,
    *,
    output_datatype: int = 1,
) -> Node:
    """Triangles between whole bins, whose corners are evenly spaced on the mel scale."""
    columns = count(bands, "MelWeightMatrix's num_mel_bins")
    length = count(dft_length, "MelWeightMatrix's dft_length")
    rate, low, high = (
        ops.cast(as_scalar(x), dtypes.float64) for x in (sample_rate, lowest, highest)
    )
    # The scale is 2595 * log10(1 + hertz / 700). Its factor cancels on the way back.
    low, high = ops.log1p(low / 700), ops.log1p(high / 700)
    spacing = (high - low) / ops.dims(columns + 2, dtypes.float64)
    hertz = 700 * ops.expm1(low + ops.cast(ops.iota(columns + 2), dtypes.float64) * spacing)
    corners = ops.floor(ops.dims(length + 1, dtypes.float64) * hertz / rate)
    left, peak, right = (ops.narrow(corners, 0, k, columns) for k in range(3))

    bins = ops.cast(ops.unsqueeze(ops.iota(length // 2 + 1), [1]), dtypes.float64)
    rising, falling = (bins - left) / (peak - left), (right - bins) / (right - peak)
    sides = ops.maximum(ops.where(ops.less(bins, peak), rising, falling), 0)
    return ops.cast(ops.where(ops.equal(bins, peak), 1, sides), dtype_of(output_datatype))
