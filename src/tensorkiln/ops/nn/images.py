"""Pictures. Python reads the file, and generated code does the rest."""

from typing import Literal

from tensorkiln import dtypes, ops
from tensorkiln.graph import Node
from tensorkiln.hostcalls.image_decoding import import_pillow
from tensorkiln.ops.type_rules import check


def decode(file: Node, pixel_format: Literal["RGB", "BGR", "Grayscale"]) -> Node:
    """A file's bytes as uint8 (height, width, channels)."""
    check(
        file.dtype == dtypes.uint8 and file.rank == 1, f"it takes a file's bytes, not {file.type}"
    )
    import_pillow()
    mode = "L" if pixel_format == "Grayscale" else "RGB"
    size = ops.measure(ops.host_call("image_size", file, dtype=dtypes.int64, shape=(2,)), low=0)
    shape = (*size, len(mode))
    pixels = ops.host_call("decode_image", file, dtype=dtypes.uint8, shape=shape, mode=mode)
    return ops.flip(pixels, 2) if pixel_format == "BGR" else pixels
