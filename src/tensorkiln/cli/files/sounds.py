"""Sound as tensors, through libsndfile. It is never resampled."""

from typing import Any, BinaryIO

import numpy as np

from tensorkiln import dtypes
from tensorkiln.cli.files.conversion import with_rank
from tensorkiln.dtypes import Array
from tensorkiln.errors import UnsupportedError
from tensorkiln.signature import TensorSpec

SUFFIXES = (".flac", ".mp3", ".ogg", ".wav")


def _import_soundfile() -> Any:
    try:
        import soundfile
    except ImportError:
        raise UnsupportedError("Sound needs a library: pip install 'tensorkiln[audio]'") from None
    return soundfile


def read_sound(stream: BinaryIO, spec: TensorSpec) -> tuple[Array, str]:
    """Floats go from -1 to 1, and integers are 16-bit. Channels are averaged, unless kept apart."""
    soundfile = _import_soundfile()
    try:
        frames, rate = soundfile.read(stream, always_2d=True)
    except soundfile.LibsndfileError as error:
        raise ValueError(error.error_string) from None
    count = frames.shape[1]
    if count > 1 and spec.shape[-2:-1] == (count,):
        samples, channels = frames.T, f"{count} channels"
    elif count > 1 and spec.shape[-1:] == (count,):
        samples, channels = frames, f"{count} channels"
    else:
        samples, channels = frames.mean(1), "mono" if count == 1 else f"{count} channels averaged"
    if dtypes.is_integer(spec.dtype):
        samples = (samples * 2**15).round().clip(-(2**15), 2**15 - 1)
    return with_rank(samples, spec.shape), f"{rate} Hz, {channels}"


def write_wav(stream: BinaryIO, array: Array, rate: int) -> None:
    """Floats are stored as floats, so nothing is clipped."""
    frames = np.atleast_1d(array.squeeze())
    is_sound = array.dtype == np.int16 or dtypes.is_float(array.dtype)
    if not is_sound or frames.ndim > 2 or (frames.ndim == 2 and 2 not in frames.shape):
        raise ValueError(f"{array.dtype} of shape {array.shape} is not one sound. Use .npz")
    frames = frames.T if frames.ndim == 2 and frames.shape[0] == 2 else frames
    dtype, subtype = (np.int16, "PCM_16") if array.dtype == np.int16 else (np.float32, "FLOAT")
    _import_soundfile().write(stream, frames.astype(dtype), rate, subtype, format="WAV")
