"""Convolution and pooling: a window slides over every axis after batch and channels."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import UnsupportedError
from tensorkiln.graph import Node, Op, Type
from tensorkiln.ops.contractions import accumulated
from tensorkiln.ops.movement import PAD, Padding, reshape
from tensorkiln.ops.reductions import UFUNCS, Combiner, check_combiner, identity_of, widened
from tensorkiln.ops.type_rules import Inferred, check, require_sizes
from tensorkiln.symbolic import Condition, Dim, Shape, require_at_most, require_equal

Ints = tuple[int, ...]


@dataclass(frozen=True)
class Window:
    sizes: Ints
    strides: Ints
    dilations: Ints
    pads: Padding

    @property
    def extents(self) -> Ints:
        """How far the window reaches along each axis, gaps included."""
        return tuple((n - 1) * gap + 1 for n, gap in zip(self.sizes, self.dilations, strict=True))

    @property
    def taps(self) -> list[Ints]:
        return list(itertools.product(*map(range, self.sizes)))

    @property
    def padded_axes(self) -> list[bool]:
        return [pair != (0, 0) for pair in self.pads]

    def in_one_more_axis(self) -> "Window":
        """The same window, for an image with a new first axis of size 1."""
        return Window(
            (1, *self.sizes), (1, *self.strides), (1, *self.dilations), ((0, 0), *self.pads)
        )

    def output_sizes(self, sizes: Shape) -> Shape:
        axes = zip(sizes, self.pads, self.extents, self.strides, strict=True)
        return tuple((n + a + b - extent) // stride + 1 for n, (a, b), extent, stride in axes)

    def source(self, position: Sequence[Dim], tap: Sequence[Dim]) -> Shape:
        """The input position that a tap reads for an output position. It may lie in the padding."""
        axes = zip(position, tap, self.strides, self.dilations, self.pads, strict=True)
        return tuple(i * stride + k * gap - before for i, k, stride, gap, (before, _) in axes)


def window_of(node: Node) -> Window:
    attrs = node.attrs
    sizes = attrs["sizes"] if "sizes" in attrs else node.inputs[1].shape[3:]
    return Window(_fixed(sizes), attrs["strides"], attrs["dilations"], attrs["pads"])


def is_channelwise(node: Node) -> bool:
    """Whether each channel of a pool or convolution is made from that channel alone."""
    return node.op is POOL or (node.op is CONV and node.inputs[1].shape[1:3] == (1, 1))


def _fixed(sizes: Shape) -> Ints:
    fixed = tuple(size for size in sizes if isinstance(size, int))
    if fixed != sizes:
        raise UnsupportedError("a convolution's groups and kernel size must be fixed")
    return fixed


def _infer_window(x: Node, window: Window, is_pool: bool = False) -> tuple[Shape, list[Condition]]:
    described = (window.sizes, window.strides, window.dilations, window.pads)
    check(
        x.rank > 2 and all(len(values) == x.rank - 2 for values in described),
        f"the window's sizes, strides, dilations and pads don't fit {x.rank - 2} spatial axes",
    )
    positive = window.sizes + window.strides + window.dilations
    check(min(positive) > 0, "a window's sizes, strides and dilations must be positive")
    needs = require_sizes(tuple(n for pair in window.pads for n in pair))
    axes = zip(x.shape[2:], window.pads, window.extents, window.strides, strict=True)
    for size, (a, b), extent, stride in axes:
        # A pool may come out empty. With longer strides, ONNX and its runtime disagree on when.
        least = extent - (is_pool and stride == 1)
        needs += require_at_most(least, size + a + b, "the window must fit in the padded input")
    return window.output_sizes(x.shape[2:]), needs


def _tap_views(x: Array, window: Window, fill: float) -> Iterator[tuple[Ints, Array]]:
    """For each tap, what it reads at every output position."""
    counts = window.output_sizes(x.shape[2:])
    padded = PAD.evaluate(x, pads=((0, 0), (0, 0), *window.pads), value=fill)
    for tap in window.taps:
        axes = zip(tap, window.dilations, window.strides, counts, strict=True)
        picks = (slice(k * gap, k * gap + n * stride, stride) for k, gap, stride, n in axes)
        yield tap, padded[(np.s_[:], np.s_[:], *picks)]


def _infer_conv(x: Node, weights: Node, accumulator: DType | None = None, **attrs: Any) -> Inferred:
    dtype = accumulated(x, weights, accumulator)
    _fixed(weights.shape[:1])
    sizes, needs = _infer_window(x, Window(_fixed(weights.shape[3:]), **attrs))
    groups, outputs, inputs = weights.shape[:3]
    needs += require_equal(x.shape[1], groups * inputs, "input channels must match the weights")
    return Type(dtype, (x.shape[0], groups * outputs, *sizes)), needs


def _evaluate_conv(
    x: Array, weights: Array, accumulator: DType | None = None, **attrs: Any
) -> Array:
    x = x.astype(weights.dtype, copy=False)
    groups, outputs, inputs = weights.shape[:3]
    by_tap = np.moveaxis(weights, (0, 1, 2), (-3, -2, -1))
    total: Any = 0
    for tap, view in _tap_views(widened(x), Window(weights.shape[3:], **attrs), 0):
        batch, _, *sizes = view.shape
        columns = view.reshape(batch, groups, inputs, int(np.prod(sizes)))
        total = total + widened(by_tap[tap]) @ columns
    return np.asarray(total, x.dtype).reshape(batch, groups * outputs, *sizes)


CONV = Op("conv", "window", _infer_conv, _evaluate_conv)
"""Its weights are (groups, outputs per group, inputs per group, *kernel)."""


def conv(
    x: Node, weights: Node, *, strides: Ints, dilations: Ints, pads: Padding, groups: int = 1
) -> Node:
    """`x` is (batch, channels, ...), and `weights` (outputs, channels per group, *kernel)."""
    check(weights.rank == x.rank > 2, f"can't convolve {x.type} with {weights.type}")
    check(groups > 0, f"there can't be {groups} groups")
    grouped = reshape(weights, (groups, weights.shape[0] // groups, *weights.shape[1:]))
    return CONV(x, grouped, strides=strides, dilations=dilations, pads=pads)


def _infer_pool(x: Node, *, combine: Combiner, **attrs: Any) -> Inferred:
    check_combiner(combine, x.dtype)
    sizes, needs = _infer_window(x, Window(**attrs), is_pool=True)
    return Type(x.dtype, x.shape[:2] + sizes), needs


def _evaluate_pool(x: Array, *, combine: Combiner, **attrs: Any) -> Array:
    total: Any = identity_of(combine, x.dtype)
    for _, view in _tap_views(widened(x), Window(**attrs), total):
        total = UFUNCS[combine](total, view)
    return np.asarray(total, x.dtype)


POOL = Op("pool", "window", _infer_pool, _evaluate_pool)


def pool(
    x: Node, combine: Combiner, *, sizes: Ints, strides: Ints, dilations: Ints, pads: Padding
) -> Node:
    """Combine the elements under each window. Padding takes no part."""
    return POOL(x, combine=combine, sizes=sizes, strides=strides, dilations=dilations, pads=pads)
