"""Forms of matmul and convolution that suit processors. They never appear in a portable graph."""

from fractions import Fraction
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array, DType
from tensorkiln.graph import Node, Op, Region, Type
from tensorkiln.ops.contractions import MATMUL
from tensorkiln.ops.convolution import CONV, Window
from tensorkiln.ops.evaluation import evaluate_region
from tensorkiln.ops.movement import PAD, Padding
from tensorkiln.ops.type_rules import Inferred, check
from tensorkiln.symbolic import Shape


def in_words(values: Array, axis: int, word: DType = dtypes.int32) -> Array:
    """As many neighbours along `axis` as fill each word."""
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(values, axis, -1)).view(word), -1, axis)


def pair_up(weights: Array, axis: int) -> Array:
    """Each two neighbours along `axis` in one int16 if they fit in it, or else in one int32."""
    if np.array_equal(weights, narrow := weights.astype(np.int8)):
        return in_words(narrow, axis, dtypes.int16)
    return in_words(weights.astype(np.int16), axis)


def _grouped(name: str, op: Op, axis: int, count: int) -> Op:
    """`op` in int32, with `count` narrow weights along the summed axis in each word."""

    def as_int32(node: Node, shape: Shape) -> Node:
        return Node(node.op, (), {}, dtypes.int32, shape)

    def infer(x: Node, words: Node, **attrs: Any) -> Inferred:
        check(count * x.dtype.itemsize == 4, f"{count} of {x.dtype} don't fill a word")
        shape = list(words.shape)
        shape[axis] *= count
        return op.infer(as_int32(x, x.shape), as_int32(words, tuple(shape)), **attrs)

    def evaluate(x: Array, words: Array, **attrs: Any) -> Any:
        weights = in_words(words, axis, np.dtype(f"i{words.itemsize // count}"))
        return op.evaluate(x.astype(np.int32), weights.astype(np.int32), **attrs)

    return Op(f"{name}_{op.name}", op.kind, infer, evaluate)


PAIRED_MATMUL, PAIRED_CONV = _grouped("paired", MATMUL, -2, 2), _grouped("paired", CONV, 2, 2)
QUAD_MATMUL, QUAD_CONV = _grouped("quad", MATMUL, -2, 4), _grouped("quad", CONV, 2, 4)


def _infer_gemv(x: Node, y: Node, *, transposed: bool, fused: bool) -> Inferred:
    shape = (*y.shape[:-2], y.shape[-1], y.shape[-2]) if transposed else y.shape
    return MATMUL.infer(x, Node(y.op, (), {}, y.dtype, shape))


def _evaluate_gemv(x: Array, y: Array, *, transposed: bool, fused: bool) -> Any:
    return MATMUL.evaluate(x, y.swapaxes(-1, -2) if transposed else y)


GEMV = Op("gemv", "product", _infer_gemv, _evaluate_gemv)
"""A matmul of few rows, whose right operand isn't packed. If `fused`, it isn't even stored."""


BLOCK = 32  # weights along the summed axis that share a scale
NIBBLES = 8  # in a word
BLOCK_WORDS = BLOCK // NIBBLES + 1


def block_words(codes: Array, scales: Array) -> Array:
    """For each block of (BLOCK, columns) 4-bit codes, its words of nibbles and then its scales."""
    blocks, _, columns = codes.shape
    words = np.zeros((blocks, BLOCK_WORDS, columns), np.uint32)
    for n in range(NIBBLES):
        words[:, :-1] |= (codes[:, n::NIBBLES].view(np.uint8) & 15).astype(np.uint32) << 4 * n
    words[:, -1:] = np.ascontiguousarray(scales).view(np.uint32)
    return words.view(np.int32).reshape(blocks * BLOCK_WORDS, columns)


def _infer_block_matmul(x: Node, words: Node) -> Inferred:
    shape = (words.shape[0] // BLOCK_WORDS * BLOCK, words.shape[1])
    return MATMUL.infer(x, Node(words.op, (), {}, dtypes.float32, shape))


def _evaluate_block_matmul(x: Array, words: Array) -> Any:
    blocks = words.reshape(-1, BLOCK_WORDS, 1, words.shape[1])
    codes = blocks[:, :-1] << np.arange(28, -1, -4, dtype=np.int32)[:, None] >> 28
    weights = codes * np.ascontiguousarray(blocks[:, -1:]).view(np.float32)
    return MATMUL.evaluate(x, weights.reshape(-1, words.shape[1]))


BLOCK_MATMUL = Op("block_matmul", "product", _infer_block_matmul, _evaluate_block_matmul)
"""A matmul by 4-bit weights, as `block_words` holds them."""


class Transforms(NamedTuple):
    """Winograd's F(m, 3): m outputs are `outputs @ ((weights @ w) * (inputs @ x))`."""

    inputs: Array
    weights: Array
    outputs: Array


# The points at which the polynomials are evaluated, besides infinity. Pairs of opposites make the
# matrices sparse, and ones near 1 lose the fewest digits.
WINOGRAD_POINTS = {2: (0, 1, -1), 4: (0, 5 / 8, -5 / 8, 3 / 2, -3 / 2)}


@cache
def winograd_transforms(tile: int) -> Transforms:
    """By Toom and Cook's method: evaluate, multiply pointwise, and interpolate."""
    points = [Fraction(point) for point in WINOGRAD_POINTS[tile]]
    others = [[q for q in points if q != p] for p in points]

    def powers(count: int) -> Array:
        at_infinity = [n == count - 1 for n in range(count)]
        return np.array([*([p**n for n in range(count)] for p in points), at_infinity], float)

    def with_roots(roots: list[Fraction]) -> list[float]:
        coefficients = np.polynomial.polynomial.polyfromroots(np.array(roots, float)).tolist()
        return [*coefficients, 0.0][: len(points) + 1]

    scales = [np.prod([float(p - q) for q in rest]) for p, rest in zip(points, others, strict=True)]
    return Transforms(
        inputs=np.array([*map(with_roots, others), with_roots(points)]),
        weights=powers(3) / np.array([*scales, 1])[:, None],
        outputs=powers(tile).T,
    )


def winograd_weights(weights: Array, tile: int, chunk: int) -> Array:
    """From (outputs, inputs, 3, 3) to (chunks of outputs, points, inputs, outputs in a chunk)."""
    outputs, inputs = weights.shape[:2]
    matrix = winograd_transforms(tile).weights
    both_ways = np.kron(matrix, matrix)
    result = np.zeros((-(-outputs // chunk), len(both_ways), inputs, chunk), weights.dtype)
    for number, piece in enumerate(result):
        taps = weights[number * chunk : (number + 1) * chunk].transpose(2, 3, 1, 0)
        transformed = both_ways @ taps.reshape(9, -1).astype(np.float64)
        piece[..., : taps.shape[-1]] = transformed.reshape(len(piece), inputs, -1)
    return result


def winograd_window(pads: Padding) -> Window:
    return Window((3, 3), (1, 1), (1, 1), pads)


def _infer_winograd(x: Node, weights: Node, *, tile: int, outputs: int, pads: Padding) -> Inferred:
    check(weights.shape[1:3] == ((tile + 2) ** 2, x.shape[1]), "the weights don't fit the input")
    return Type(
        x.dtype, (x.shape[0], outputs, *winograd_window(pads).output_sizes(x.shape[2:]))
    ), ()


def _evaluate_winograd(x: Array, weights: Array, *, tile: int, outputs: int, pads: Any) -> Array:
    height, width = (n + a + b - 2 for n, (a, b) in zip(x.shape[2:], pads, strict=True))
    spare = [(a, b + -n % tile) for n, (a, b) in zip((height, width), pads, strict=True)]
    padded = PAD.evaluate(x.astype(np.float64), pads=((0, 0), (0, 0), *spare), value=0)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (tile + 2,) * 2, (2, 3))
    into, _, back = winograd_transforms(tile)
    points = into @ windows[:, :, ::tile, ::tile] @ into.T
    by_point = weights.transpose(0, 3, 2, 1).reshape(-1, x.shape[1], tile + 2, tile + 2)[:outputs]
    tiles = back @ np.einsum("ncyxij,ocij->noyxij", points, by_point) @ back.T
    rows, columns = (count * tile for count in tiles.shape[2:4])
    image = tiles.swapaxes(3, 4).reshape(len(x), outputs, rows, columns)
    return np.asarray(image[..., :height, :width], x.dtype)


WINOGRAD = Op("winograd", "window", _infer_winograd, _evaluate_winograd)
"""A 3x3 convolution, with `winograd_weights`, that makes `tile` by `tile` outputs at a time."""


def _infer_fed(
    x: Node, weights: Node, taps: Node, *_: Node, first: Any, between: Region, **attrs: Any
) -> Inferred:
    return CONV.infer(CONV(x, weights, **dict(first)), taps, **attrs)


def _evaluate_fed(
    x: Array, weights: Array, taps: Array, *extras: Array, first: Any, between: Region, **attrs: Any
) -> Any:
    fed = evaluate_region(between, CONV.evaluate(x, weights, **dict(first)), *extras)
    return CONV.evaluate(fed, taps, **attrs)


CONV_DEPTHWISE = Op("conv_depthwise", "window", _infer_fed, _evaluate_fed)
"""`depthwise(between(conv(x, weights), *extras), taps)`. `first` has the inner one's attributes."""

MATMULS = (MATMUL, PAIRED_MATMUL, QUAD_MATMUL, BLOCK_MATMUL, GEMV)
CONVS = (CONV, PAIRED_CONV, QUAD_CONV)
