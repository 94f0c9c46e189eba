"""The templates for windows that keep channels apart: depthwise convolution and pooling.

Vectors run across channels. A tile is a few neighbouring pixels of an output row, which share most
of what they read.
"""

from collections.abc import Callable

from tensorkiln import dtypes, ops
from tensorkiln.graph import Node, unflatten
from tensorkiln.kernels.context import Context
from tensorkiln.kernels.cpu.padding import filled_run, tap_address
from tensorkiln.kernels.cpu.tasks import count_tasks, rows_of_task
from tensorkiln.kernels.cpu.vectors import sweep
from tensorkiln.kernels.kernel import Schedule
from tensorkiln.kernels.scalars import SCALARS
from tensorkiln.loops import Value
from tensorkiln.symbolic import Dim, Shape, ceil_div, hint, minimum, product

# Enough independent sums to hide a multiply-add's latency, with registers left for the weights.
TILE_PIXELS = (7, 8, 6, 5, 4)
# A wider window than this is looped over, not unrolled.
MOST_TAPS_UNROLLED = 9

Accumulate = Callable[[Value, Value], Value]  # takes a running total and an element
ForTap = Callable[[Dim, Shape], Accumulate]  # takes a channel and a tap


def depthwise(k: Context) -> Schedule:
    node = k.anchor

    def for_tap(channel: Dim, tap: Shape) -> Accumulate:
        weight = k.load(node.inputs[1], (channel, 0, 0, *tap))
        return lambda total, element: k.b.fma(element, weight, total)

    mode = k.b.swap_float_mode("flush")
    schedule = _slide(k, node, 0, for_tap)
    k.b.swap_float_mode(mode)
    return schedule


def pool(k: Context) -> Schedule:
    node = k.anchor
    combine = node.attrs["combine"]
    return _slide(k, node, ops.identity_of(combine, node.dtype), lambda *_: SCALARS[combine])


def _tile_pixels(width: Dim) -> int:
    if isinstance(width, int) and width <= max(TILE_PIXELS):
        return max(width, 1)
    return next((pixels for pixels in TILE_PIXELS if width % pixels == 0), TILE_PIXELS[0])


def _slide(k: Context, node: Node, identity: float, for_tap: ForTap) -> Schedule:
    b, x, window = k.b, node.inputs[0], ops.window_of(node)
    images, channels, *heights, width = node.shape
    lanes, pixels = k.target.lanes(node.dtype), _tile_pixels(width)
    unrolled = window.sizes[-1] if window.sizes[-1] <= MOST_TAPS_UNROLLED else 1
    looped = (*window.sizes[:-1], window.sizes[-1] // unrolled)

    # A tile reads these columns, counted from its first, in each line of its windows.
    stride, gap = window.strides[-1], window.dilations[-1]
    reads = [(pixel, tap) for pixel in range(pixels) for tap in range(unrolled)]
    columns = sorted({pixel * stride + tap * gap for pixel, tap in reads})
    table = k.scratch(dtypes.int64, product(looped) * len(columns))
    padded = window.padded_axes
    filler = filled_run(k, channels, identity) if any(padded) else None

    grid = (images, *heights, ceil_div(width, pixels))
    tile_size = pixels * channels * 2
    with rows_of_task(b, k.task, grid, tile_size) as (image, *position, tile):
        # The spare pixels of a last tile read the last column, and are thrown away.
        count = minimum(width - tile * pixels, pixels) if width % pixels != 0 else pixels
        with b.range(product(looped), name="line") as line:
            *source, first = window.source((*position, tile * pixels), unflatten(line, looped))
            for number, column in enumerate(columns):
                last = x.shape[-1] + window.pads[-1][1] - 1
                i = first + column if count == pixels else minimum(first + column, last)
                address = tap_address(k, x, (image, 0, *source, i), padded, filler)
                b.store(table, line * len(columns) + number, address)

        for step in sweep(b, channels, lanes, unroll=1):
            start = b.constant(identity, node.dtype, step.lanes)
            totals = [b.variable(start) for _ in range(pixels)]
            with b.range(product(looped), name="line") as line:
                *outer_tap, first_tap = unflatten(line, looped)
                taps = [
                    for_tap(step.position, (*outer_tap, first_tap + t)) for t in range(unrolled)
                ]
                for number, column in enumerate(columns):
                    run = b.pointer(b.load(table, line * len(columns) + number), node.dtype)
                    element = b.load(run, step.position)
                    for pixel, tap in reads:
                        if pixel * stride + tap * gap == column:
                            totals[pixel].set(taps[tap](totals[pixel].get(), element))
            for pixel, total in enumerate(totals):
                with b.when(b.below(pixel, count)):
                    k.finish((image, step.position, *position, tile * pixels + pixel), total.get())

    steps = node.size * hint(product(window.sizes))
    return Schedule(count_tasks(grid, tile_size), cost=2 * steps // lanes, flops=2 * steps)
