"""Stores a product's weights in fewer bytes where that loses no bit. Kernels widen them again.

Many float32 files hold values that were trained in a 16-bit format, and a decoder's speed is the
speed at which its weights can be read.
"""

from dataclasses import replace

import ml_dtypes
import numpy as np

from tensorkiln import dtypes, ops
from tensorkiln.compiler.weights import forget_source
from tensorkiln.dtypes import Array, DType
from tensorkiln.graph import FusedGraph
from tensorkiln.targets import Target

# Smaller weights stay in the caches, and aren't worth another set of tile functions.
LEAST_ELEMENTS = 1 << 16
PIECE = 1 << 16  # elements that are checked at a time, so that a misfit is found at once


def narrow_weights(fused: FusedGraph, target: Target) -> FusedGraph:
    # Every processor with fused multiply-add can also convert float16.
    halves = [np.dtype(np.float16)] * target.fused_multiply_add
    candidates = [dtypes.int8, np.dtype(ml_dtypes.bfloat16), *halves]
    layouts = dict(fused.layouts)
    for anchor in (group.anchor for group in fused.groups):
        if anchor and anchor.op in (ops.MATMUL, ops.CONV) and anchor.dtype == dtypes.float32:
            weights = anchor.inputs[1]
            if weights.op is ops.CONSTANT and layouts[weights].panels:
                value = weights.attrs["value"]
                fitting = (
                    x for x in candidates if value.size >= LEAST_ELEMENTS and _fits(value, x)
                )
                layouts[weights] = replace(layouts[weights], dtype=next(fitting, None))
                forget_source(value)
    return replace(fused, layouts=layouts)


def _fits(value: Array, dtype: DType) -> bool:
    flags = ("external_loop", "buffered")
    with np.errstate(all="ignore"):
        for piece in np.nditer(value, flags, buffersize=PIECE):  # type: ignore[arg-type]
            bits = np.asarray(piece).view(np.uint32)
            if dtype.name == "bfloat16":
                is_exact = not np.bitwise_or.reduce(bits) & 0xFFFF
            else:
                again = np.asarray(piece).astype(dtype).astype(np.float32)
                is_exact = np.array_equal(again.view(np.uint32), bits)
            if not is_exact:
                return False
    return True
