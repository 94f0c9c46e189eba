"""Other algorithms for matmul and convolution. They never appear in a portable graph."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array, DType
from tensorkiln.graph import Node, Op, Region, Type
from tensorkiln.ops.contractions import MATMUL
from tensorkiln.ops.convolution import CONV, POOL, Window, window_of
from tensorkiln.ops.dynamic_quantization import codes_and_scales
from tensorkiln.ops.evaluation import evaluate_region
from tensorkiln.ops.movement import PAD, Padding
from tensorkiln.ops.type_rules import Inferred, check
from tensorkiln.platforms import system
from tensorkiln.symbolic import hint


def _infer_gemv(x: Node, y: Node, *, transposed: bool, fused: bool) -> Inferred:
    shape = (*y.shape[:-2], y.shape[-1], y.shape[-2]) if transposed else y.shape
    return MATMUL.infer(x, Node(y.op, (), {}, y.dtype, shape))


def _evaluate_gemv(x: Array, y: Array, *, transposed: bool, fused: bool) -> Any:
    return MATMUL.evaluate(x, y.swapaxes(-1, -2) if transposed else y)


GEMV = Op("gemv", "product", _infer_gemv, _evaluate_gemv)
"""A matmul of few rows, whose right operand isn't packed. If `fused`, it isn't even stored."""

PACKING_MATMUL = Op("packing_matmul", "product", _infer_gemv, _evaluate_gemv)
"""The same for any number of rows. Each task packs the columns that it needs."""


@dataclass(frozen=True)
class RowPacking:
    """How a row of codes lies in int32 words, to meet weights that have `group` in each of theirs.

    A microkernel takes `step_words` of them at a time.
    After each block's codes come its scale, their sum times `-zero`, and that sum as a float.
    """

    dtype: DType
    block: int
    group: int
    zero: int
    step_words: int = 1

    @property
    def terms(self) -> int:
        return 4 // self.dtype.itemsize

    @property
    def words(self) -> int:
        return self.block // self.terms + 3

    def order(self, count: int) -> list[int]:
        """One shift and mask of 8 nibbles gives the even ones as bytes, and the next the odd."""
        step = self.terms * self.step_words
        positions = np.arange(count).reshape(-1, step, self.group // step)
        return list(map(int, positions.swapaxes(1, 2).flat))


def _infer_quantize_rows(x: Node, *, packing: RowPacking) -> Inferred:
    return Type(dtypes.int32, (*x.shape[:-1], x.shape[-1] // packing.block * packing.words)), ()


def _evaluate_quantize_rows(x: Array, *, packing: RowPacking) -> Array:
    codes, scales = codes_and_scales(x, packing.block)
    sums = codes.sum(-1, keepdims=True)
    ordered = np.take(codes, packing.order(packing.block), -1).astype(packing.dtype)
    parts = ordered, scales, (sums * -packing.zero).astype(np.int32), sums
    words = np.concatenate([part.view(np.int32) for part in parts], -1)
    return words.reshape(*x.shape[:-1], codes.shape[-2] * packing.words)


QUANTIZE_ROWS = Op("quantize_rows", "row", _infer_quantize_rows, _evaluate_quantize_rows)
"""The codes and scales of `ops.ROUND_BLOCKS`, packed."""


def _infer_quantized(rows: Node, weights: Node, *, packing: RowPacking) -> Inferred:
    return Type(weights.dtype, (*rows.shape[:-1], weights.shape[1])), ()


def _evaluate_quantized(rows: Array, weights: Array, *, packing: RowPacking) -> Any:
    blocks = rows.reshape(*rows.shape[:-1], len(weights) // packing.block, packing.words)
    ordered, scales = blocks[..., :-3].view(packing.dtype), blocks[..., -3:-2].view(np.float32)
    values = np.take(ordered, np.argsort(packing.order(packing.block)), -1) * scales
    return MATMUL.evaluate(values.reshape(*rows.shape[:-1], len(weights)), weights)


QUANTIZED_MATMUL = Op("quantized_matmul", "product", _infer_quantized, _evaluate_quantized)
"""Packed rows times weights in blocks. Each block is summed in integers, and then scaled."""


class Transforms(NamedTuple):
    """Winograd's F(m, 3): m outputs are `outputs @ ((weights @ w) * (inputs @ x))`."""

    inputs: Array
    weights: Array
    outputs: Array


# Below this many channels, Winograd's transforms cost more than its fewer products save.
MIN_WINOGRAD_CHANNELS = 24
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

    def transform(number: int, piece: Array) -> None:
        taps = weights[number * chunk : (number + 1) * chunk].reshape(-1, inputs, 9)
        # Small products stay in the cache, and don't set NumPy's threads spinning beside LLVM's.
        for first in range(0, inputs, 16):
            some = taps[:, first : first + 16].transpose(1, 2, 0).astype(np.float64, order="C")
            piece[:, first : first + 16, : len(taps)] = (both_ways @ some).swapaxes(0, 1)

    with ThreadPoolExecutor(min(system.usable_cores(), len(result))) as pool:
        list(pool.map(transform, range(len(result)), result))
    return result


def winograd_window(pads: Padding) -> Window:
    return Window((3, 3), (1, 1), (1, 1), pads)


def suits_winograd(node: Node) -> bool:
    (x, weights), window = node.inputs, window_of(node)
    is_plain = node.dtype == dtypes.float32 and window == winograd_window(window.pads)
    is_whole = weights.shape[0] == 1 and x.shape[1] == weights.shape[2]
    return is_plain and is_whole and min(map(hint, weights.shape[1:3])) >= MIN_WINOGRAD_CHANNELS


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


DIRECT_CONV = Op("direct_conv", "window", CONV.infer, CONV.evaluate)
"""A convolution whose groups have too few outputs to fill a panel, made a vector at a time."""


PLANAR_CONV = Op("planar_conv", "product", CONV.infer, CONV.evaluate)
PLANAR_POOL = Op("planar_pool", "product", POOL.infer, POOL.evaluate)
"""The same windows, with vectors along the rows of their images, which want no layout."""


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
