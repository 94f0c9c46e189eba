"""Gives each product and look-up its encoded weights.

    float16, bfloat16   matmul(x, decode(halves))
    int8-weights        matmul(x, decode(codes)) * scales
    int4-weights        matmul(x, decode(codes, scales)), with a scale for each block
    int8                cast(matmul(cast(counts, int32), decode(codes))) * scales
    w8a8, w4a8          matmul(round_blocks(x), decode(codes, scales))

A convolution is spelled like a matmul. A table's rows are gathered before they are widened.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import numpy as np

from tensorkiln import dtypes, ops
from tensorkiln.dtypes import Array
from tensorkiln.graph import Graph, Node
from tensorkiln.passes.quantization.calibration import in_steps, safe_levels
from tensorkiln.passes.quantization.candidates import OnRead, Weight, find_weights, with_new_bodies
from tensorkiln.passes.quantization.rounding import (
    BLOCK,
    Scaled,
    to_half,
    to_int4,
    to_int8,
    to_packed_blocks,
)
from tensorkiln.passes.rewriting import rewrite

T = TypeVar("T")

BLOCK_BITS = {"w8a8": 8, "w4a8": 4}


def quantize(
    graph: Graph, mode: str, peaks: Mapping[Node, float], on_read: OnRead = lambda _: None
) -> Graph:
    """`peaks` has the largest magnitude of each activation that is to become an integer."""
    return _Quantizer(mode, peaks, on_read).quantize(graph)


class _Quantizer:
    """Rounds each weight once, so that whatever shared it before still does, even across bodies."""

    def __init__(self, mode: str, peaks: Mapping[Node, float], on_read: OnRead) -> None:
        self._mode, self._peaks, self._on_read = mode, peaks, on_read
        self._rounded: dict[Hashable, Any] = {}
        self._tables: set[Hashable] = set()

    def quantize(self, graph: Graph) -> Graph:
        weights = find_weights(graph, self._on_read)
        self._tables |= {x.identity for node, x in weights.items() if node.op is ops.GATHER}
        new = with_new_bodies(graph, self.quantize) | self._integer_products(weights)
        for node, weight in weights.items():
            if node not in new and (narrowed := self._with_narrow_weight(node, weight)):
                new[node] = narrowed
        return rewrite(graph, replacements=new)

    def _once(self, weight: Weight, rounding: Callable[..., T], *options: Hashable) -> T:
        key = (weight.identity, rounding)
        if key not in self._rounded:
            self._rounded[key] = rounding(weight.values, *options)
            self._on_read(weight.values)
        rounded: T = self._rounded[key]
        return rounded

    def _int8(self, weight: Weight) -> Scaled:
        return self._once(weight, to_int8, weight.axes)

    def _with_narrow_weight(self, node: Node, weight: Weight) -> Node | None:
        if self._mode in dtypes.HALVES.names:
            halves = self._once(weight, to_half, dtypes.named(self._mode))
            if halves is None:
                return None
            return _look_up(node, halves) if node.op is ops.GATHER else _product(node, halves)
        if self._mode == "int4-weights" and self._suits_int4(weight):
            return node.with_inputs([node.inputs[0], self._once(weight, _in_int4_blocks)])
        if self._mode in BLOCK_BITS and (product := self._in_blocks(node, weight)):
            return product
        codes, scales = self._int8(weight)
        if node.op is ops.GATHER:
            return _look_up(node, codes) * _look_up(node, scales)
        return _product(node, codes) * _by_channel(node, scales)

    def _in_blocks(self, node: Node, weight: Weight) -> Node | None:
        """A table keeps 8 bits, and so does a head that is tied to it."""
        is_table, spare = weight.identity in self._tables, -len(weight.values) % BLOCK
        if weight.values.ndim != 2 or (is_table and spare):
            return None
        weights = self._once(weight, _in_blocks, 8 if is_table else BLOCK_BITS[self._mode])
        if node.op is ops.GATHER:
            return node.with_inputs([ops.swap_last(weights), node.inputs[1]])
        if is_table and self._mode == "w8a8":  # rounding its input would be a seventh of all loss
            return node.with_inputs([node.inputs[0], weights])
        x = ops.pad(node.inputs[0], [(0, 0)] * (node.rank - 1) + [(0, spare)])
        return node.with_inputs([ops.ROUND_BLOCKS(x, block=BLOCK), weights])

    def _suits_int4(self, weight: Weight) -> bool:
        """A language model's head that is tied to its table shares the table's int8 codes.

        It is the most sensitive of the weights, and a copy in int4 would only add to the file.
        """
        has_blocks = weight.values.ndim == 2 and len(weight.values) % BLOCK == 0
        return has_blocks and weight.identity not in self._tables

    def _integer_products(self, weights: Mapping[Node, Weight]) -> dict[Node, Node]:
        """An activation is rounded once, in a way that suits every product that takes it."""
        products: dict[Node, dict[Node, Scaled]] = defaultdict(dict)
        for node, weight in weights.items():
            if node.op is not ops.GATHER and node.inputs[0] in self._peaks:
                products[node.inputs[0]][node] = self._int8(weight)
        new = {}
        for x, users in products.items():
            limits = (safe_levels(codes, weights[node].axes) for node, (codes, _) in users.items())
            if steps := in_steps(x, self._peaks[x], limits):
                for node, (codes, scales) in users.items():
                    sums = node.with_inputs([steps.counts, ops.decode(codes, dtype=dtypes.int32)])
                    factors = _by_channel(node, scales * np.float32(steps.size))
                    new[node] = ops.cast(sums, dtypes.float32) * factors
        return new


def _in_int4_blocks(matrix: Array) -> Node:
    codes, scales = to_int4(matrix)
    return ops.decode_blocks(codes.reshape(matrix.shape), scales[:, 0], axis=0, block=BLOCK)


def _in_blocks(matrix: Array, bits: int) -> Node:
    if spare := -len(matrix) % BLOCK:
        matrix = np.pad(matrix, [(0, spare), (0, 0)])
    encoding = ops.Encoding(f"uint{bits}", 0, BLOCK, zero=1 << bits - 1)
    return ops.decode_packed(*to_packed_blocks(matrix, bits), None, encoding)


def _product(node: Node, narrow: Array) -> Node:
    return node.with_inputs([node.inputs[0], ops.decode(narrow)])


def _look_up(node: Node, columns: Array) -> Node:
    rows = node.with_inputs([ops.constant(columns.T), node.inputs[1]])
    return ops.cast(rows, dtypes.float32)


def _by_channel(node: Node, scales: Array) -> Node:
    """The scales, shaped to broadcast over the product's result."""
    if node.op is ops.CONV:
        return ops.constant(scales.reshape(1, -1, *[1] * (node.rank - 2)))
    return ops.constant(scales.reshape(*[1] * (node.rank - scales.ndim), *scales.shape))
