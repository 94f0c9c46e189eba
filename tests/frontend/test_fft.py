"""DFT, STFT and MelWeightMatrix. tests/ops/test_fourier.py covers the transforms themselves."""

import numpy as np
import pytest
from frontend.comparing import Call
from frontend.models import assert_same, normal
from numpy.lib.stride_tricks import sliding_window_view

import tensorkiln as kiln


def as_pairs(z):
    return np.stack([z.real, z.imag], -1).astype(np.float32)


@pytest.mark.parametrize("length", [None, 5, 8, 21])
@pytest.mark.parametrize("axis", [0, -2])
def test_dft_pads_or_cuts_to_its_length(axis, length):
    x = normal(7, 2, 12, 2)
    z, numpy_axis = x[..., 0] + 1j * x[..., 1], axis % 4

    def dft(x, **attributes):
        return Call("DFT", x, length, axis=axis, opset=17, **attributes).interpreted()

    assert_same(dft(x), [as_pairs(np.fft.fft(z, length, numpy_axis))])
    assert_same(dft(x, inverse=1), [as_pairs(np.fft.ifft(z, length, numpy_axis))])
    half = as_pairs(np.fft.rfft(z.real, length, numpy_axis))
    assert_same(dft(x[..., :1], onesided=1), [half])
    signal = np.fft.irfft(z, length, numpy_axis)[..., None]
    assert_same(dft(x, inverse=1, onesided=1), [signal])


def test_a_run_may_choose_the_axis():
    x = normal(3, 8, 5, 2)
    call = Call("DFT", x, None, 1, fixed=(0,))
    for axis in (0, 1, 2, -2, -4):
        call.assert_matches(x, None, axis, native=True)
    for axis in (3, -1, -5):
        with pytest.raises(kiln.InputError, match="axis must be one of the first 3"):
            call.native(x, None, axis)


@pytest.mark.parametrize(("parts", "onesided"), [(1, 1), (1, 0), (2, 0)])
@pytest.mark.parametrize(("window", "length"), [(normal(12), None), (None, 16), (normal(8), 8)])
def test_stft_transforms_each_frame(window, length, parts, onesided):
    signal = normal(2, 50, parts)
    z = signal[..., 0] + 1j * signal[..., 1:].sum(-1)
    frames = sliding_window_view(z, length or len(window), 1)[:, ::5]
    spectra = np.fft.fft(frames * (1 if window is None else window))
    expected = spectra[..., : frames.shape[-1] // 2 + 1] if onesided else spectra
    call = Call("STFT", signal, 5, window, length, onesided=onesided)
    assert_same(call.interpreted(), [as_pairs(expected)])


def test_stft_serves_signals_of_any_length():
    window = np.hanning(100).astype(np.float32)
    call = Call("STFT", normal(1, 100, 1), 40, window, constant=(1, 2))
    for shape in [(1, 100, 1), (2, 333, 1)]:
        signal = normal(*shape)
        frames = sliding_window_view(signal[..., 0], 100, 1)[:, ::40]
        assert_same(call.native(signal, 40, window), [as_pairs(np.fft.rfft(frames * window))])
    with pytest.raises(kiln.InputError, match="a window must fit"):
        call.native(normal(1, 99, 1), 40, window)


@pytest.mark.parametrize(("bands", "length"), [(80, 400), (40, 512), (8, 16)])
def test_mel_weights_match_onnxruntime(bands, length):
    Call("MelWeightMatrix", bands, length, 16000, np.float32(20), np.float32(7600)).assert_matches()
