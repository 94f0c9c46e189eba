"""Stores a product's weights in fewer bytes where that loses no bit. Kernels widen them again.

Many float32 files hold values that were trained in a 16-bit format, and a decoder's speed is the
speed at which its weights can be read.
"""

from dataclasses import replace

import numpy as np

from tensorkiln import dtypes, ops
from tensorkiln.dtypes import Array
from tensorkiln.formats.mapped_arrays import pieces_of
from tensorkiln.graph import FusedGraph
from tensorkiln.targets import Target

# Smaller weights stay in the caches, and aren't worth another set of tile functions.
MIN_ELEMENTS = 1 << 16
STRETCH = 1 << 14  # elements that are checked at a time, so that a misfit is found at once


def narrow_weights(fused: FusedGraph, target: Target) -> FusedGraph:
    # Every processor with fused multiply-add can also convert float16. These are names, because
    # bfloat16's dtype takes long to import.
    candidates = ["int8", "bfloat16", *["float16"] * target.fused_multiply_add]
    layouts = dict(fused.layouts)
    for anchor in (group.anchor for group in fused.groups):
        if anchor and anchor.op in (ops.MATMUL, ops.CONV) and anchor.dtype == dtypes.float32:
            weights = anchor.inputs[1]
            if weights.op is ops.CONSTANT and layouts[weights].panels:
                value = weights.attrs["value"]
                fitting = (x for x in candidates if value.size >= MIN_ELEMENTS and _fits(value, x))
                if name := next(fitting, None):
                    layouts[weights] = replace(layouts[weights], dtype=dtypes.named(name))
    return replace(fused, layouts=layouts)


def _fits(value: Array, dtype: str) -> bool:
    return all(_piece_fits(value[piece], dtype) for piece in pieces_of(value))


def _piece_fits(value: Array, dtype: str) -> bool:
    flags = ("external_loop", "buffered")
    with np.errstate(all="ignore"):
        for stretch in np.nditer(value, flags, buffersize=STRETCH):  # type: ignore[arg-type]
            bits = np.asarray(stretch).view(np.uint32)
            if dtype == "bfloat16":
                is_exact = not np.bitwise_or.reduce(bits) & 0xFFFF
            else:
                again = np.asarray(stretch).astype(dtype).astype(np.float32)
                is_exact = np.array_equal(again.view(np.uint32), bits)
            if not is_exact:
                return False
    return True
