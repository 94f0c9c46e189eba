"""The template for a depthwise convolution together with the convolution that feeds it.

A task takes a band of rows and some channels. It makes what they read in its scratch, so the large
tensor between the two never reaches memory. The rows where two bands meet are made by both.
"""

from tensorkiln import ops
from tensorkiln.abi import THREADS
from tensorkiln.backends.cpu.block_multiply import Sums
from tensorkiln.backends.cpu.blocking import band_channels, band_rows
from tensorkiln.backends.cpu.context import CpuContext
from tensorkiln.backends.cpu.gemm import multiply_block, window_rows
from tensorkiln.backends.cpu.microkernels import TILE_ROWS
from tensorkiln.backends.cpu.register_tiles import Tiling
from tensorkiln.backends.cpu.simd import sweep
from tensorkiln.backends.cpu.sliding_window import Source, slide, tile_pixels, weighted
from tensorkiln.backends.cpu.window_padding import filled_run
from tensorkiln.backends.kernels.context import Schedule
from tensorkiln.backends.kernels.gemm_view import Gemm
from tensorkiln.backends.kernels.index_maps import split
from tensorkiln.loops import Value
from tensorkiln.symbolic import Dim, Shape, ceil_div, clamp, hint, minimum, product


def conv_depthwise(k: CpuContext) -> Schedule:
    b, node = k.b, k.anchor
    (x, weights, taps, *extras), attrs = node.inputs, dict(node.attrs)
    first, between = ops.CONV(x, weights, **dict(attrs.pop("first"))), attrs.pop("between")
    window, gemm = ops.window_of(ops.CONV(first, taps, **attrs)), Gemm.of(first)
    left, tiling = window_rows(k, gemm), Tiling.of(first, k.target)
    (images, channels, height, width), (*_, rows, columns) = node.shape, first.shape

    chunks, stride, extent = band_channels(tiling, channels), window.strides[0], window.extents[0]
    pitch, others = hint(chunks.step), images * chunks.count
    bands = band_rows(tiling, height, columns * pitch, stride, extent, others, THREADS)
    image, band, chunk = split(b, k.task, (images, bands.count, chunks.count))
    top, count = bands.piece(b.let, band)
    span = chunk * pitch, minimum((chunk + 1) * pitch, channels)

    start = b.let("start", clamp(top * stride - window.pads[0][0], 0, rows))
    stop = clamp((top + count - 1) * stride + extent - window.pads[0][0], 0, rows)
    pixels = b.let("pixels", (stop - start) * columns)
    band_pixels = minimum((bands.capacity - 1) * stride + extent, rows) * columns
    fed = k.scratch(node.dtype, band_pixels * pitch)

    # A block's sums are still in L1 when they are finished.
    most = max(k.target.l1_bytes // 2 // (pitch * node.dtype.itemsize) // TILE_ROWS, 1) * TILE_ROWS
    with b.range(pixels, step=most, name="block") as block:
        size = b.let("size", minimum(pixels - block, most))
        origin = b.let("origin", (image * rows + start) * columns + block)
        sums = b.offset(fed, block * pitch)
        multiply_block(k, tiling, gemm, left, (0,), (origin, size, most), span, Sums(sums, pitch))
        with b.range(size, name="pixel") as pixel:
            number = b.let("row", origin + pixel, limit=gemm.rows)
            for step in sweep(b, channels, tiling.lanes, part=span):
                place = pixel * pitch + step.position - span[0]
                index = gemm.index((0,), number, step.position)
                b.store(
                    sums, place, k.elements().apply(between, b.load(sums, place), extras, index)
                )

    def address(_: Dim, at: Shape) -> Value:
        return b.address(b.offset(fed, ((at[0] - start) * columns + at[1]) * pitch))

    source, zeros = Source(window, first.shape, address), filled_run(k, pitch, 0)
    mode = b.swap_float_mode("flush")
    with b.range(count, name="row") as row, b.range(ceil_div(width, tile_pixels(width))) as tile:
        line = b.let("line", top + row, limit=height)
        slide(k, source, (image, line, tile), span, zeros, 0, weighted(k, taps))
    b.swap_float_mode(mode)

    steps = first.size * left.taps * left.depth + node.size * product(window.sizes)
    return Schedule(others * bands.count, cost=steps // tiling.lanes, flops=2 * steps)
