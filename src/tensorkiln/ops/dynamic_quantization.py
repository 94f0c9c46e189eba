"""Activations that are rounded to 8 bits as a model runs, so that products can be of integers."""

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array
from tensorkiln.graph import Node, Op
from tensorkiln.ops import elementwise as ew
from tensorkiln.ops.movement import reshape
from tensorkiln.ops.reductions import reduce
from tensorkiln.ops.type_rules import Inferred, check

LARGEST_CODE = 127
LEAST_PEAK = 2.0**-100  # a block of zeros has a scale too, and no reciprocal overflows


def _infer(x: Node, *, block: int) -> Inferred:
    is_whole = x.rank > 0 and block > 0 and x.shape[-1] % block == 0
    check(x.dtype == dtypes.float32 and is_whole, "only whole blocks of float32 can be rounded")
    return x.type, ()


def codes_and_scales(x: Array, block: int) -> tuple[Array, Array]:
    """Both are floats, with an axis for the blocks and one within them."""
    blocks = x.reshape(*x.shape[:-1], x.shape[-1] // block, block)
    peaks = np.abs(blocks).max(-1, keepdims=True, initial=LEAST_PEAK)
    return np.rint(blocks * (LARGEST_CODE / peaks)), peaks / LARGEST_CODE


def _evaluate(x: Array, *, block: int) -> Array:
    codes, scales = codes_and_scales(x, block)
    return np.asarray(codes * scales).reshape(x.shape)


def _decompose(x: Node, *, block: int) -> Node:
    blocks = reshape(x, (*x.shape[:-1], x.shape[-1] // block, block))
    peaks = ew.maximum(reduce(ew.absolute(blocks), "maximum", [-1]), LEAST_PEAK)
    return reshape(ew.rint(blocks * (LARGEST_CODE / peaks)) * (peaks / LARGEST_CODE), x.shape)


ROUND_BLOCKS = Op("round_blocks", "other", _infer, _evaluate, _decompose)
"""Each `block` along the last axis becomes whole multiples of 1/127 of its largest magnitude."""
