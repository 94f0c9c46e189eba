"""Convolution and pooling. Each takes one, two or three spatial axes, whatever its name says."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal, Self

from tensorkiln import dtypes, ops
from tensorkiln.graph import Node
from tensorkiln.ops import Window, pooling
from tensorkiln.ops.type_rules import check
from tensorkiln.symbolic import Shape, maximum, product
from tensorkiln.tensor.layers.base import Base, Sizes, as_tuple, per_channel

Padding = Sizes | Sequence[tuple[int, int]] | Literal["same", "valid"]


def _window(kernel: Shape, stride: Sizes, dilation: Sizes, padding: Padding) -> Window:
    rank = len(kernel)
    sizes = tuple(size for size in kernel if isinstance(size, int))
    check(sizes == kernel and rank > 0, f"a kernel needs fixed spatial sizes, not {kernel}")
    strides, dilations = as_tuple(stride, rank), as_tuple(dilation, rank)
    check(len(strides) == len(dilations) == rank, f"stride and dilation don't fit {rank} axes")
    check(min(sizes + strides + dilations) > 0, "kernel, stride and dilation must be positive")
    window = Window(sizes, strides, dilations, ())
    return replace(window, pads=_pads(padding, window))


def _pads(padding: Any, window: Window) -> tuple[tuple[int, int], ...]:
    """Two numbers for each axis come last axis first, as `pad` takes them."""
    rank = len(window.sizes)
    if padding == "same":
        check(max(window.strides) == 1, "padding='same' needs a stride of 1")
        return tuple(((extent - 1) // 2, extent // 2) for extent in window.extents)
    padding = 0 if padding == "valid" else padding
    check(not isinstance(padding, str), f"padding can be 'same' or 'valid', not {padding!r}")
    amounts = list(padding) if isinstance(padding, Sequence) else [padding] * rank
    if len(amounts) == 2 * rank:
        amounts = list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    check(len(amounts) == rank, f"padding {padding} doesn't fit {rank} axes")
    return tuple((before, after) for before, after in (as_tuple(n, 2) for n in amounts))


def _batched(x: Node, weight: Node, bias: Node | None, convolve: Callable[[Node], Node]) -> Node:
    """An image may come without a batch."""
    is_alone = x.rank == weight.rank - 1
    check(is_alone or x.rank == weight.rank, f"can't convolve {x.type} with {weight.type}")
    y = convolve(ops.unsqueeze(x, [0]) if is_alone else x)
    y = y if bias is None else y + per_channel(bias, y)
    return ops.squeeze(y, [0]) if is_alone else y


def _pooled(x: Node, window: Window, pool: Callable[[Node], Node]) -> Node:
    """Any axes may come before the spatial ones."""
    outer = x.rank - len(window.sizes)
    check(outer >= 0, f"{x.type} doesn't have {len(window.sizes)} axes to pool")
    leading = x.shape[:outer]
    y = pool(ops.reshape(x, (product(leading[:-1]), product(leading[-1:]), *x.shape[outer:])))
    return ops.reshape(y, leading + y.shape[2:])


def _max_pool(rank: int) -> Callable[..., Any]:
    def max_pool(
        self: Base,
        kernel_size: Sizes = 2,
        stride: Sizes | None = None,
        *,
        padding: Padding = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
    ) -> Base:
        """The stride is the kernel's size unless it is given. Padding takes no part."""

        def build(x: Node) -> Node:
            kernel = as_tuple(kernel_size, rank)
            window = _window(kernel, kernel if stride is None else stride, dilation, padding)

            def pool(images: Node) -> Node:
                reach = pooling.rounded_up(images, window) if ceil_mode else window
                return ops.pool(images, "maximum", **vars(reach))

            return _pooled(x, window, pool)

        return self._layer(build) if dtypes.is_float(self.dtype) else self._apply(build, self)

    return max_pool


def _avg_pool(rank: int) -> Callable[..., Any]:
    def avg_pool(
        self: Base,
        kernel_size: Sizes = 2,
        stride: Sizes | None = None,
        *,
        padding: Padding = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> Base:
        """The stride is the kernel's size unless it is given."""

        def build(x: Node) -> Node:
            kernel = as_tuple(kernel_size, rank)
            window = _window(kernel, kernel if stride is None else stride, dilation, padding)
            counted = window.pads if count_include_pad else ((0, 0),) * len(kernel)

            def pool(images: Node) -> Node:
                reach = pooling.rounded_up(images, window) if ceil_mode else window
                return pooling.average(images, reach, counted)

            return _pooled(x, window, pool)

        return self._layer(build)

    return avg_pool


class Windows(Base):
    def conv2d(
        self,
        weight: Self,
        bias: Self | None = None,
        *,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Self:
        """The weight is (outputs, channels per group, *kernel)."""

        def build(x: Node, weight: Node, bias: Node | None) -> Node:
            window = _window(weight.shape[2:], stride, dilation, padding)

            steps = {"strides": window.strides, "dilations": window.dilations}
            pads = tuple((maximum(a, 0), maximum(b, 0)) for a, b in window.pads)

            def convolve(images: Node) -> Node:
                cropped = ops.crop(images, [(0, 0), (0, 0), *window.pads])
                return ops.conv(cropped, weight, pads=pads, groups=groups, **steps)

            return _batched(x, weight, bias, convolve)

        return self._layer(build, weight, bias)

    def conv_transpose2d(
        self,
        weight: Self,
        bias: Self | None = None,
        *,
        stride: Sizes = 1,
        padding: Padding = 0,
        output_padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Self:
        """The weight is (channels, outputs per group, *kernel)."""

        def build(x: Node, weight: Node, bias: Node | None) -> Node:
            window = _window(weight.shape[2:], stride, dilation, padding)
            extras = as_tuple(output_padding, len(window.sizes))
            check(len(extras) == len(window.sizes), "output_padding doesn't fit the kernel's axes")
            cuts = tuple((a, b - extra) for (a, b), extra in zip(window.pads, extras, strict=True))
            window = replace(window, pads=cuts)
            return _batched(
                x, weight, bias, lambda y: ops.conv_transpose(y, weight, window, groups)
            )

        return self._layer(build, weight, bias)

    conv1d = conv3d = conv2d
    conv_transpose1d = conv_transpose3d = conv_transpose2d
    max_pool1d, max_pool2d, max_pool3d = _max_pool(1), _max_pool(2), _max_pool(3)
    avg_pool1d, avg_pool2d, avg_pool3d = _avg_pool(1), _avg_pool(2), _avg_pool(3)
