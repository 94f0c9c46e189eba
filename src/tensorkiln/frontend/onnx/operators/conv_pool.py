"""Convolution, its transpose, and pooling."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from tensorkiln import ops
from tensorkiln.frontend.onnx.operators.common import check_float, check_rank
from tensorkiln.frontend.onnx.operators.registry import Ints, converts, forwards_attributes
from tensorkiln.graph import Node
from tensorkiln.ops import Window, pooling
from tensorkiln.ops.movement import Padding
from tensorkiln.ops.nn.norms import affine_by_channel
from tensorkiln.ops.reductions import Combiner
from tensorkiln.ops.type_rules import check, require_same_shape
from tensorkiln.symbolic import (
    Dim,
    Shape,
    Symbol,
    ceil_div,
    maximum,
    minimum,
    product,
    prove_at_most,
    require_at_most,
)

AutoPad = Literal["NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"]


def explicit_window(x: Node, sizes: Ints, strides: Ints, dilations: Ints, pads: Ints) -> Window:
    """The window that the attributes describe, with defaults for those that are empty."""
    check_rank(x, at_least=3)
    rank = x.rank - 2
    strides, dilations = strides or (1,) * rank, dilations or (1,) * rank
    pads = pads or (0,) * (2 * rank)
    check(
        len(sizes) == len(strides) == len(dilations) == rank and len(pads) == 2 * rank,
        f"its kernel, strides, dilations and pads don't fit {rank} spatial axes",
    )
    check(
        min(sizes + strides + dilations) > 0, "its kernel, strides and dilations must be positive"
    )
    return Window(sizes, strides, dilations, tuple(zip(pads[:rank], pads[rank:], strict=True)))


def _split_padding(total: Dim, auto_pad: AutoPad) -> tuple[Dim, Dim]:
    """SAME_UPPER puts an odd element at the end."""
    half = total // 2
    return (half, total - half) if auto_pad == "SAME_UPPER" else (total - half, half)


def _auto_padded(x: Node, window: Window, auto_pad: AutoPad, extents: Shape = ()) -> Window:
    if auto_pad in ("NOTSET", ""):
        return window
    pads = []
    axes = zip(x.shape[2:], extents or window.extents, window.strides, strict=True)
    for size, extent, stride in axes:
        total = 0 if auto_pad == "VALID" else (ceil_div(size, stride) - 1) * stride + extent - size
        # Only a window that is shorter than its stride can stop before the input does.
        is_short = not prove_at_most(stride, extent)
        pads.append(_split_padding(maximum(total, 0) if is_short else total, auto_pad))
    return replace(window, pads=tuple(pads))


def _with_kernel(weights: Node, kernel_shape: Ints) -> Node:
    """The attribute can fix a kernel size that the weights' own shape leaves symbolic."""
    if not kernel_shape or not _has_free_kernel(weights):
        return weights
    check(len(kernel_shape) == weights.rank - 2, "kernel_shape doesn't fit the weights")
    sizes = require_same_shape(weights.shape[2:], kernel_shape, "kernel_shape must be the weights'")
    return ops.reshape(ops.requiring(weights, sizes), weights.shape[:2] + kernel_shape)


def _has_free_kernel(weights: Node) -> bool:
    return not all(isinstance(size, int) for size in weights.shape[2:])


def _kernel_of(weights: Node, kernel_shape: Ints) -> Ints:
    """A window's sizes are numbers, so 1 stands in for one that is free. See `_extents_of`."""
    sizes = tuple(size if isinstance(size, int) else 1 for size in weights.shape[2:])
    check(kernel_shape in ((), sizes), f"kernel_shape {list(kernel_shape)} isn't the weights'")
    return sizes


def _extents_of(weights: Node, window: Window) -> Shape:
    """How far a kernel reaches along each axis, even if its size is free."""
    axes = zip(weights.shape[2:], window.dilations, strict=True)
    return tuple((taps - 1) * gap + 1 for taps, gap in axes)


def add_bias(y: Node, bias: Node | None) -> Node:
    return affine_by_channel(y, None, bias)


@converts("Conv")
def conv(
    x: Node,
    weights: Node,
    bias: Node | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Node:
    weights = _with_kernel(weights, kernel_shape)
    window = explicit_window(x, _kernel_of(weights, kernel_shape), strides, dilations, pads)
    window = _auto_padded(x, window, auto_pad, _extents_of(weights, window))
    if _has_free_kernel(weights):
        return add_bias(_conv_by_taps(x, weights, window, group), bias)
    y = ops.conv(
        x,
        weights,
        strides=window.strides,
        dilations=window.dilations,
        pads=window.pads,
        groups=group,
    )
    return add_bias(y, bias)


def _conv_by_taps(x: Node, weights: Node, window: Window, groups: int) -> Node:
    """For a kernel of free size: a loop that adds up one pointwise convolution for each tap."""
    x = ops.pad(x, ((0, 0), (0, 0), *window.pads))
    kernel, ones = weights.shape[2:], (1,) * (x.rank - 2)
    needs, places = [], []
    axes = zip(x.shape[2:], kernel, _extents_of(weights, window), window.strides, strict=True)
    for size, taps, extent, stride in axes:
        needs += require_at_most(1, taps, "a kernel can't be empty")
        needs += require_at_most(extent, size, "the window must fit in the padded input")
        places.append((size - extent) // stride + 1)
    x = ops.requiring(x, needs)

    def add_tap(trip: Symbol, state: list[Node]) -> list[Node]:
        seen, factors = x, weights
        for k, (gap, stride) in enumerate(zip(window.dilations, window.strides, strict=True)):
            tap = trip // product(kernel[k + 1 :]) % kernel[k]
            seen = ops.narrow(seen, 2 + k, tap * gap, places[k], stride)
            factors = ops.narrow(factors, 2 + k, tap, 1)
        pads = ((0, 0),) * len(ones)
        term = ops.conv(seen, factors, strides=ones, dilations=ones, pads=pads, groups=groups)
        return [state[0] + ops.reshape(term, state[0].shape)]

    zeros = ops.full((x.shape[0], weights.shape[0], *places), 0, x.dtype)
    return ops.loop(add_tap, [zeros], limit=product(kernel))[0]


def _pool(x: Node, combine: Combiner, window: Window) -> Node:
    return ops.pool(x, combine, **vars(window))


def _pool_window(
    x: Node,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> tuple[Window, Padding]:
    """The window, and the padding that it had before `ceil_mode` added any."""
    window = _auto_padded(x, explicit_window(x, kernel_shape, strides, dilations, pads), auto_pad)
    rounds_up = ceil_mode and not auto_pad.startswith("SAME")
    return pooling.rounded_up(x, window) if rounds_up else window, window.pads


@converts("MaxPool")
@forwards_attributes(_pool_window)
def max_pool(
    x: Node, *, storage_order: int = 0, output_count: int, **attributes: Any
) -> Sequence[Node]:
    window, _ = _pool_window(x, **attributes)
    peaks = _pool(x, "maximum", window)
    if output_count < 2:
        return [peaks]
    return peaks, pooling.peak_indices(x, peaks, window, column_major=bool(storage_order))


@converts("AveragePool")
@forwards_attributes(_pool_window)
def average_pool(x: Node, *, count_include_pad: int = 0, **attributes: Any) -> Node:
    check_float(x)
    window, pads = _pool_window(x, **attributes)
    return pooling.average(x, window, pads if count_include_pad else ((0, 0),) * (x.rank - 2))


def _to_power(x: Node, p: float) -> Node:
    check_float(x)
    check(p > 0, f"p can't be {p}")
    return x * x if p == 2 else ops.power(ops.absolute(x), p)


def _root(x: Node, p: float) -> Node:
    return ops.sqrt(x) if p == 2 else ops.power(x, 1 / p)


@converts("LpPool")
@forwards_attributes(_pool_window)
def lp_pool(x: Node, *, p: float = 2, **attributes: Any) -> Node:
    window, _ = _pool_window(x, **attributes)
    return _root(_pool(_to_power(x, p), "add", window), p)


@converts("GlobalAveragePool")
def global_average_pool(x: Node) -> Node:
    return ops.mean(x, range(2, x.rank))


@converts("GlobalMaxPool")
def global_max_pool(x: Node) -> Node:
    return ops.reduce(x, "maximum", range(2, x.rank))


@converts("GlobalLpPool")
def global_lp_pool(x: Node, *, p: float = 2) -> Node:
    return _root(ops.reduce(_to_power(x, p), "add", range(2, x.rank)), p)


@converts("ConvTranspose")
def conv_transpose(
    x: Node,
    weights: Node,
    bias: Node | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Node:
    weights = _with_kernel(weights, kernel_shape)
    window = explicit_window(x, _kernel_of(weights, kernel_shape), strides, dilations, pads)
    rank = x.rank - 2
    output_padding, output_shape = output_padding or (0,) * rank, output_shape[-rank:]
    check(len(output_padding) == rank, f"output_padding doesn't fit {rank} spatial axes")
    check(len(output_shape) in (0, rank), f"output_shape doesn't fit {rank} spatial axes")

    cuts, extents = [], _extents_of(weights, window)
    for axis, (size, stride) in enumerate(zip(x.shape[2:], window.strides, strict=True)):
        length = (size - 1) * stride + extents[axis] + output_padding[axis]
        before, after = (0, 0) if auto_pad == "VALID" else window.pads[axis]
        if output_shape or auto_pad.startswith("SAME"):
            excess = length - (output_shape[axis] if output_shape else size * stride)
            before, after = _split_padding(maximum(excess, 0), auto_pad)
            after += minimum(excess, 0)  # an output that falls short is extended at its end
        cuts.append((before, after - output_padding[axis]))
    transposed = _with_free_kernel if _has_free_kernel(weights) else ops.conv_transpose
    return add_bias(transposed(x, weights, replace(window, pads=tuple(cuts)), group), bias)


def _with_free_kernel(x: Node, weights: Node, window: Window, groups: int) -> Node:
    """Spreads the input out by its strides, and convolves that with the reversed kernel."""
    check(groups > 0, f"there can't be {groups} groups")
    margins: list[tuple[Dim, Dim]] = [(0, 0), (0, 0)]
    axes = zip(window.strides, _extents_of(weights, window), window.pads, strict=True)
    for axis, (stride, extent, (before, after)) in enumerate(axes, 2):
        gaps = [(0, stride - 1 if other == axis + 1 else 0) for other in range(x.rank + 1)]
        spread = ops.pad(ops.unsqueeze(x, [axis + 1]), gaps)
        x = ops.reshape(spread, ops.with_size(x.shape, axis, x.shape[axis] * stride))
        margins.append((extent - 1 - before, extent - stride - after))
        weights = ops.flip(weights, axis)
    inputs, outputs, kernel = weights.shape[0] // groups, weights.shape[1], weights.shape[2:]
    grouped = ops.reshape(weights, (groups, inputs, outputs, *kernel))
    swapped = ops.transpose(grouped, (0, 2, 1, *range(3, grouped.rank)))
    weights = ops.reshape(swapped, (groups * outputs, inputs, *kernel))
    plain = replace(window, strides=(1,) * len(kernel), pads=((0, 0),) * len(kernel))
    return _conv_by_taps(ops.pad_or_crop(x, margins), weights, plain, groups)
