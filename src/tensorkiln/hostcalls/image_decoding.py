"""Decodes image files with Pillow, which the `image` extra installs."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError, UnsupportedError

# What ONNX lists. Pillow knows many more, and would hand some of them to other programs.
FORMATS = ("BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")


def import_pillow() -> Any:
    try:
        from PIL import Image
    except ImportError:
        message = (
            "decoding or encoding an image without Pillow (run: pip install 'tensorkiln[image]')"
        )
        raise UnsupportedError(message) from None
    return Image


@contextmanager
def _opened(file: Array) -> Iterator[Any]:
    pillow = import_pillow()
    try:
        with pillow.open(io.BytesIO(file.tobytes()), formats=FORMATS) as image:
            yield image
    except pillow.UnidentifiedImageError:
        raise InputError(f"the bytes are not an image in any of {', '.join(FORMATS)}") from None
    except (OSError, SyntaxError, ValueError, pillow.DecompressionBombError) as error:
        raise InputError(f"the image can't be decoded: {error}") from None


def image_size(file: Array) -> tuple[int, int]:
    """Only the header is read."""
    with _opened(file) as image:
        return image.height, image.width


def decode_image(file: Array, *, mode: str) -> Array:
    with _opened(file) as image:
        return np.asarray(image.convert(mode))
