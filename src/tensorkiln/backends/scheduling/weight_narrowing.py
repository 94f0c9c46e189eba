"""Stores a product's weights in fewer bytes where that loses no bit. Kernels widen them again.

Many float32 files hold values that were trained in a 16-bit format, and a decoder's speed is the
speed at which its weights can be read.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np

from tensorkiln import dtypes, ops
from tensorkiln.dtypes import Array
from tensorkiln.formats.mapped_arrays import pieces_of
from tensorkiln.graph import Graph, Node
from tensorkiln.passes.rewriting import Declined, Rules, rewrite
from tensorkiln.symbolic import hint

# Smaller weights stay in the caches, and aren't worth another set of tile functions.
MIN_NARROW_ELEMENTS = 1 << 16
STRETCH = 1 << 14  # elements that are checked at a time, so that a misfit is found at once


def narrow_weights(
    graph: Graph, elements: Sequence[str] = ("int8", "bfloat16", "float16")
) -> Graph:
    """The first of `elements` that fits is taken. They are names, to spare importing bfloat16."""
    rules = Rules()

    @cache
    def encoded(weights: Node) -> Node | None:
        element = next((x for x in elements if _fits(weights.attrs["value"], x)), None)
        if element is None:
            return None
        return ops.DECODE(weights, encoding=ops.Encoding(element), dtype=weights.dtype)

    @rules(ops.MATMUL, ops.CONV)
    def narrow(node: Node) -> Node | Declined:
        x, weights = node.inputs
        if weights.op is not ops.CONSTANT or weights.dtype != dtypes.float32:
            return Declined("its weights are not a float32 constant")
        if hint(weights.size) < MIN_NARROW_ELEMENTS or (
            node.op is ops.CONV and ops.is_channelwise(node)
        ):
            return Declined("its weights are few")
        narrow = encoded(weights)
        return node.with_inputs([x, narrow]) if narrow else Declined("a weight would lose a bit")

    return rewrite(graph, rules)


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
