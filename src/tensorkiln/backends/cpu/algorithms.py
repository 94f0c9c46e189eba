"""Gives matmuls and convolutions a faster algorithm where one applies.

The choice depends on the weights and on fixed sizes, never on the batch, so a row's result doesn't.
"""

import math
from collections.abc import Sequence

import numpy as np

from tensorkiln import dtypes, ops
from tensorkiln.backends.cpu import operators
from tensorkiln.backends.cpu.integer_dot import (
    center_in_int16,
    keep_codes_integers,
    match_sign_of_codes,
    merge_zero_points,
    use_integer_blocks,
    use_integer_dot,
)
from tensorkiln.backends.cpu.microkernels import find_microkernel
from tensorkiln.backends.scheduling.weight_narrowing import MIN_NARROW_ELEMENTS
from tensorkiln.graph import Graph, Node, Op
from tensorkiln.passes import decompose, simplify
from tensorkiln.passes.rewriting import Declined, Rules, rewrite
from tensorkiln.symbolic import hint, product, prove_at_most, prove_below
from tensorkiln.targets import Target

# F(4, 3) has four times the weights. On an image this small, reading them takes all its gain.
MAX_SIDE_FOR_SMALL_TILES = 8
WINOGRAD_CHUNK = 64  # output channels that are multiplied together; whole panels on every target
MAX_GEMV_ROWS = 4
MIN_GEMV_DEPTH = 16
# With fewer channels than this, a window's taps are too short to multiply one at a time.
FEW_CHANNELS = 8
MAX_PADDED_BYTES = 64  # the same for a pixel of quantized codes
PASS_STEPS = 12  # what storing a vector and reading it again is worth
MAX_DECODING_NODES = 64  # a thin product repeats their code for each line that it reads at once


def choose_algorithms(graph: Graph, target: Target, composites: Sequence[Op]) -> Graph:
    rules = Rules()
    if any(node.op is ops.DECODE for node in graph.nodes):
        rules(ops.CAST, target=target)(match_sign_of_codes)
        rules(ops.SCALAR_OPS["sub"])(merge_zero_points)
        rules(ops.SCALAR_OPS["sub"], target=target)(center_in_int16)
    rules(ops.MATMUL, ops.CONV)(scale_the_sums)
    rules(ops.MATMUL, ops.CONV, target=target)(keep_codes_integers)
    rules(ops.CONV, target=target)(use_winograd)
    rules(ops.MATMUL)(use_gemv_for_few_columns)
    rules(ops.MATMUL)(read_where_it_lies)
    rules(ops.MATMUL, target=target)(use_integer_blocks)
    rules(ops.MATMUL, ops.CONV, target=target)(use_integer_dot)
    rules(ops.MATMUL, ops.CONV, target=target)(widen_weights)
    rules(ops.CONV)(pad_short_rows)
    graph = rewrite(graph, rules)
    if any(node.op is ops.ROUND_BLOCKS for node in graph.nodes):  # no product took it as codes
        kept = [op for op in composites if op is not ops.ROUND_BLOCKS]
        return simplify(decompose(graph, kept=kept))
    return graph


def separate_pools(graph: Graph) -> Graph:
    rules = Rules()
    rules(ops.POOL)(pool_axis_by_axis)
    return rewrite(graph, rules) if any(x.op is ops.POOL for x in graph.nodes) else graph


def pool_axis_by_axis(node: Node) -> Node | Declined:
    """Where windows overlap much, a pass along each axis takes far fewer steps than the taps."""
    (x,), window = node.inputs, ops.window_of(node)
    # The first axis goes first, since vectors along a row can skip whole rows for nothing.
    steps = sum(n * math.prod(window.strides[axis + 1 :]) for axis, n in enumerate(window.sizes))
    if math.prod(window.sizes) <= steps + PASS_STEPS * (len(window.sizes) - 1):
        return Declined("its window is small, or overlaps little")
    still = ops.Window((1,), (1,), (1,), ((0, 0),))
    for axis in range(len(window.sizes)):
        attrs = {
            name: tuple(own if n == axis else vars(still)[name][0] for n, own in enumerate(values))
            for name, values in vars(window).items()
        }
        x = ops.pool(x, node.attrs["combine"], **attrs)
    return x


def scale_the_sums(node: Node) -> Node | Declined:
    """A scale that is the same all along a sum can wait for the epilogue."""
    x, weights = node.inputs
    if weights.op is not ops.DECODE or len(weights.inputs) == 1 or weights.attrs["encoding"].block:
        return Declined("its weights have no scales, or one for each block")
    codes, scales = weights.inputs[0], weights.inputs[1].attrs["value"]
    summed = scales.shape[2:] if node.op is ops.CONV else scales.shape[-2:-1]
    if product(summed) != 1:
        return Declined("the scale changes along the sum")
    if node.op is ops.CONV:
        scales = np.broadcast_to(scales.reshape(scales.shape[:2]), codes.attrs["value"].shape[:2])
        scales = scales.reshape(1, -1, *[1] * (node.rank - 2))
    scales = scales.reshape(*[1] * (node.rank - scales.ndim), *scales.shape)
    return node.with_inputs([x, weights.with_inputs([codes])]) * ops.constant(scales)


def widen_weights(node: Node, target: Target) -> Node | Declined:
    """Weights that no microkernel takes are decoded now. So are those that stay cached anyway."""
    x, weights = node.inputs
    if weights.op is not ops.DECODE or x.dtype != node.dtype:
        return Declined("its weights are plain, or already have their microkernel")
    encoding, wide = weights.attrs["encoding"], ops.Encoding(node.dtype.name)
    if encoding.block:
        suits = node.op is ops.MATMUL and (weights.rank, encoding.axis) == (2, 0)
    else:
        suits = len(weights.inputs) == 1 and hint(weights.size) >= MIN_NARROW_ELEMENTS
        suits &= node.op is ops.MATMUL or not ops.is_channelwise(node)
    if suits and find_microkernel(target, x.dtype, encoding, node.dtype):
        return Declined("a microkernel widens them as it reads")
    if len(weights.inputs) > 1:
        return node.with_inputs([x, ops.constant(ops.known(weights))])
    if encoding == wide:
        return Declined("they are packed wide already")
    return node.with_inputs([x, weights.with_inputs(weights.inputs, encoding=wide)])


def use_winograd(node: Node, target: Target) -> Node | Declined:
    (x, weights), window = node.inputs, ops.window_of(node)
    if not operators.suits_winograd(node):
        return Declined("it is not a plain 3x3 convolution of many channels in float32")
    if (values := ops.known(weights)) is None or not np.isfinite(values).all():
        return Declined("its weights are not constant, or not finite")
    (taps,) = values
    if any(prove_at_most(size, 2) for size in node.shape[2:]):
        return Declined("the image is smaller than a tile")
    is_small = all(prove_at_most(size, MAX_SIDE_FOR_SMALL_TILES) for size in node.shape[2:])
    tile, width = 2 if is_small else 4, target.panel_width(node.dtype)
    chunks = -(-len(taps) // WINOGRAD_CHUNK)
    chunk = -(-len(taps) // (chunks * width)) * width
    transformed = ops.constant(operators.winograd_weights(taps, tile, chunk))
    return operators.WINOGRAD(x, transformed, tile=tile, outputs=len(taps), pads=window.pads)


def read_where_it_lies(node: Node) -> Node | Declined:
    """A matrix that is only known at run time is never packed whole, which would cost a pass."""
    x, weights = node.inputs
    rows = product(node.shape[weights.rank - 2 : -1])
    if weights.op in (ops.CONSTANT, ops.DECODE) or not dtypes.is_float(node.dtype):
        return Declined("its right operand is packed when compiling, or is of integers")
    is_gemv = rows in range(1, MAX_GEMV_ROWS + 1)
    op = operators.GEMV if is_gemv else operators.PACKING_MATMUL
    if weights.op is ops.TRANSPOSE and (order := weights.attrs["order"])[-2] == weights.rank - 1:
        columns = ops.transpose(weights.inputs[0], (*order[:-2], order[-1], order[-2]))
        return op(x, columns, transposed=True, fused=False)
    return op(x, weights, transposed=False, fused=is_gemv and _is_decoded(weights))


def use_gemv_for_few_columns(node: Node) -> Node | Declined:
    """A panel would be nearly empty, so the product is transposed. Its sums stay as they are."""
    x, weights = node.inputs
    if weights.rank != 2 or weights.op is ops.DECODE or not dtypes.is_float(node.dtype):
        return Declined("it is not a product with one matrix of plain floats")
    if node.shape[-1] not in range(1, MAX_GEMV_ROWS + 1) or prove_below(
        x.shape[-1], MIN_GEMV_DEPTH
    ):
        return Declined("it has many columns, or short sums")
    rows = ops.reshape(x, (product(x.shape[:-1]), x.shape[-1]))
    columns = operators.GEMV(ops.fold(ops.swap_last(weights)), rows, transposed=True, fused=False)
    return ops.reshape(ops.swap_last(columns), node.shape)


def _is_decoded(weights: Node) -> bool:
    """Whether they are made element by element from constants, as a chosen expert's are."""
    behind = [weights]
    for node in behind:
        is_cheap = node.op.kind in ("view", "elementwise") and node.op is not ops.TRANSPOSE
        if (
            not (is_cheap or node.op in (ops.CONSTANT, ops.DECODE))
            or len(behind) > MAX_DECODING_NODES
        ):
            return False
        behind += node.inputs
    return True


def pad_short_rows(node: Node) -> Node | Declined:
    """With real padding along the rows, the kernel can treat a row of taps as one."""
    (x, weights), (*others, last) = node.inputs, node.attrs["pads"]
    is_narrow = x.dtype != node.dtype  # then a copy is cheap, and a step takes several channels
    few = MAX_PADDED_BYTES // x.dtype.itemsize + 1 if is_narrow else FEW_CHANNELS
    if last == (0, 0) or ops.is_channelwise(node) or not prove_below(x.shape[1], few):
        return Declined("its rows aren't padded, or its taps are long enough")
    padded = ops.pad(x, [(0, 0)] * (node.rank - 1) + [last])
    return node.with_inputs([padded, weights], pads=(*others, (0, 0)))
