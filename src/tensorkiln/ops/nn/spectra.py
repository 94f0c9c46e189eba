"""Spectra. The last axis of one holds the two parts of each complex number."""

from tensorkiln import ops
from tensorkiln.graph import Node
from tensorkiln.ops import Complex
from tensorkiln.symbolic import Dim


def joined(x: Complex) -> Node:
    return ops.concat([ops.unsqueeze(part, [-1]) for part in x.parts], -1)


def spectrum(signal: Complex, *, onesided: bool) -> Node:
    whole = ops.fft(signal)
    return joined(whole.resized(signal.length // 2 + 1) if onesided else whole)


def short_time(
    signal: Complex, step: Dim, length: Dim, window: Node | None, *, onesided: bool
) -> Node:
    """From (..., samples) to (..., frames, frequencies, 2)."""
    frames = signal.map(lambda part: ops.sliding_windows(part, part.rank - 1, length, step))
    if window is not None:
        frames = Complex(ops.reshape(window, [length])) * frames
    return spectrum(frames, onesided=onesided)
