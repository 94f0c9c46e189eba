"""Gives matmuls and convolutions a faster algorithm where one applies.

The choice depends on the weights and on fixed sizes, never on the batch, so a row's result doesn't.
"""

import numpy as np

from tensorkiln import dtypes, ops
from tensorkiln.backends.cpu import operators
from tensorkiln.backends.cpu.integer_dot import multiply_bytes, pair_small_integers
from tensorkiln.graph import Graph, Node
from tensorkiln.passes.rewriting import Declined, Rules, rewrite
from tensorkiln.symbolic import product, prove_at_most, prove_below
from tensorkiln.targets import Target

# Below this many channels, Winograd's transforms cost more than its fewer products save.
MIN_WINOGRAD_CHANNELS = 24
# F(4, 3) has four times the weights. On an image this small, reading them takes all its gain.
LARGEST_IMAGE_FOR_SMALL_TILES = 8
WINOGRAD_CHUNK = 64  # output channels that are multiplied together; whole panels on every target
MAX_GEMV_ROWS = 4
# With fewer channels than this, a window's taps are too short to multiply one at a time.
FEW_CHANNELS = 8
MAX_DECODING_NODES = 64  # a thin product repeats their code for each line that it reads at once


def choose_algorithms(graph: Graph, target: Target) -> Graph:
    rules = Rules()
    rules(ops.MATMUL, ops.CONV)(lambda node: multiply_bytes(node, target))
    rules(ops.MATMUL, ops.CONV)(pair_small_integers)
    rules(ops.MATMUL)(use_gemv)
    rules(ops.CONV)(lambda node: use_winograd(node, target))
    rules(*operators.CONVS)(pad_short_rows)
    return rewrite(graph, rules)


def keep_four_bit_weights(graph: Graph) -> Graph:
    """Comes before simplifying, which would fold them into float32."""
    rules = Rules()
    rules(ops.MATMUL)(multiply_by_blocks)
    return rewrite(graph, rules) if any(x.dtype.name == "int4" for x in graph.nodes) else graph


def multiply_by_blocks(node: Node) -> Node | Declined:
    """The weights are `reshape(cast(codes) * scales)`, with a scale for each block of a column."""
    x, weights = node.inputs
    if node.dtype != dtypes.float32 or weights.op is not ops.RESHAPE or weights.rank != 2:
        return Declined("its weights are not a reshaped float32 matrix")
    (scaled,) = weights.inputs
    if scaled.op.name != "mul" or scaled.shape[1:] != (operators.BLOCK, weights.shape[1]):
        return Declined("its weights are not scaled in blocks")
    widened, spread = scaled.inputs
    codes = ops.known(widened.inputs[0]) if widened.op is ops.CAST else None
    scales = ops.known(spread)
    if codes is None or codes.dtype.name != "int4" or scales is None or scales.strides[1]:
        return Declined("they are not constant 4-bit codes, with one scale for each block")
    return operators.BLOCK_MATMUL(x, ops.constant(operators.block_words(codes, scales[:, :1])))


def use_winograd(node: Node, target: Target) -> Node | Declined:
    x, weights = node.inputs
    window = ops.window_of(node)
    if node.dtype != dtypes.float32 or window != operators.winograd_window(window.pads):
        return Declined("it is not a plain 3x3 convolution in float32")
    if weights.op is not ops.CONSTANT or weights.shape[0] != 1 or x.shape[1] != weights.shape[2]:
        return Declined("its weights are grouped, or not constant")
    (taps,) = weights.attrs["value"]
    if min(taps.shape[:2]) < MIN_WINOGRAD_CHANNELS or not np.isfinite(taps).all():
        return Declined("it has few channels, or a weight that isn't finite")
    if any(prove_at_most(size, 2) for size in node.shape[2:]):
        return Declined("the image is smaller than a tile")
    is_small = all(prove_at_most(size, LARGEST_IMAGE_FOR_SMALL_TILES) for size in node.shape[2:])
    tile, width = 2 if is_small else 4, target.panel_width(node.dtype)
    chunks = -(-len(taps) // WINOGRAD_CHUNK)
    chunk = -(-len(taps) // (chunks * width)) * width
    transformed = ops.constant(operators.winograd_weights(taps, tile, chunk))
    return operators.WINOGRAD(x, transformed, tile=tile, outputs=len(taps), pads=window.pads)


def use_gemv(node: Node) -> Node | Declined:
    x, weights = node.inputs
    rows = product(node.shape[weights.rank - 2 : -1])
    if weights.op is ops.CONSTANT or not dtypes.is_float(node.dtype):
        return Declined("its right operand is packed when compiling, or is of integers")
    if not isinstance(rows, int) or not 0 < rows <= MAX_GEMV_ROWS:
        return Declined("it may have enough rows to repay the packing")
    swapped = (*range(weights.rank - 2), weights.rank - 1, weights.rank - 2)
    if weights.op is ops.TRANSPOSE and weights.attrs["order"] == swapped:
        return operators.GEMV(x, weights.inputs[0], transposed=True, fused=False)
    return operators.GEMV(x, weights, transposed=False, fused=_is_decoded(weights))


def _is_decoded(weights: Node) -> bool:
    """Whether they are made element by element from constants, as a chosen expert's are."""
    behind = [weights]
    for node in behind:
        is_cheap = node.op.kind in ("view", "elementwise") and node.op is not ops.TRANSPOSE
        if not (is_cheap or node.op is ops.CONSTANT) or len(behind) > MAX_DECODING_NODES:
            return False
        behind += node.inputs
    return True


def pad_short_rows(node: Node) -> Node | Declined:
    """With real padding along the rows, the kernel can treat a row of taps as one."""
    (x, weights), (*others, last) = node.inputs, node.attrs["pads"]
    if last == (0, 0) or ops.is_channelwise(node) or not prove_below(x.shape[1], FEW_CHANNELS):
        return Declined("its rows aren't padded, or its taps are long enough")
    padded = ops.pad(x, [(0, 0)] * (node.rank - 1) + [last])
    return node.op(padded, weights, **{**node.attrs, "pads": (*others, (0, 0))})
