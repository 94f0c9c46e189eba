"""The templates for pools, and for convolutions that are depthwise or have narrow groups.

Vectors run across channels. A tile is a few neighbouring pixels of an output row, which share most
of what they read.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from tensorkiln import dtypes, ops
from tensorkiln.backends.cpu.context import CpuContext
from tensorkiln.backends.cpu.operators import DIRECT_CONV
from tensorkiln.backends.cpu.partitions import count_tasks, rows_of_task
from tensorkiln.backends.cpu.simd import VectorStep, sweep
from tensorkiln.backends.cpu.window_padding import filled_run, or_filler
from tensorkiln.backends.kernels.context import Schedule
from tensorkiln.backends.kernels.scalar_functions import SCALARS
from tensorkiln.graph import Node, unflatten
from tensorkiln.loops import Value
from tensorkiln.symbolic import Dim, Shape, ceil_div, hint, minimum, product
from tensorkiln.targets import Target

# Enough independent sums to hide a multiply-add's latency, with registers left for the weights.
TILE_PIXELS = (7, 8, 6, 5, 4)
# A wider window than this is looped over, not unrolled.
MAX_TAPS_UNROLLED = 9
TAPS_PER_ELEMENT = 16  # that take as long as an element of simple work, by which tasks are sized

Accumulate = Callable[[Value, Value], Value]  # takes a running total and an element
ForTap = Callable[[Dim, Dim, Shape], Accumulate]  # takes a channel, one of its inputs and a tap
Fetch = Callable[[Value], Value]  # takes a pixel's channels


@dataclass(frozen=True)
class Source:
    """What the windows slide over. `address` gives that of the first channel in use of a pixel."""

    window: ops.Window
    shape: Shape
    address: Callable[[Dim, Shape], Value]  # takes an image and a position


def depthwise(k: CpuContext) -> Schedule:
    mode = k.b.swap_float_mode("flush")
    schedule = _over_tensor(k, 0, weighted(k, k.anchor.inputs[1]))
    k.b.swap_float_mode(mode)
    return schedule


def direct_conv(k: CpuContext) -> Schedule:
    """As a depthwise convolution, but each output reads all the channels of its group."""
    return depthwise(k)


def spans_groups(conv: Node, target: Target) -> bool:
    """Whether a vector of outputs has several groups, each with as many inputs as outputs."""
    groups, outputs = conv.inputs[1].shape[:2]
    return groups != 1 and hint(outputs) < target.lanes(conv.dtype)


def _inputs_of(k: CpuContext, step: VectorStep, origin: Dim) -> Iterator[tuple[Dim, Fetch]]:
    """Each input of the step's outputs, by its number in their group, and how to load it."""
    b, node = k.b, k.anchor
    if node.op is not DIRECT_CONV:
        yield 0, lambda run: b.load(run, step.position - origin)
        return
    outputs, inputs = map(hint, node.inputs[1].shape[1:3])
    if not spans_groups(node, k.target):
        with b.range(inputs, name="input") as member:
            yield member, lambda run: b.load(run, step.position // outputs * inputs + member)
        return

    def spread(member: int, run: Value) -> Value:
        whole = b.load(run, step.position)
        return b.shuffle(whole, whole, [n - n % inputs + member for n in range(step.lanes)])

    yield from ((member, partial(spread, member)) for member in range(inputs))


def weighted(k: CpuContext, weights: Node) -> ForTap:
    def for_tap(channel: Dim, member: Dim, tap: Shape) -> Accumulate:
        weight = k.load(weights, (*unflatten(channel, weights.shape[:2]), member, *tap))
        return lambda total, element: k.b.fma(element, weight, total)

    return for_tap


def pool(k: CpuContext) -> Schedule:
    combine = k.anchor.attrs["combine"]
    return _over_tensor(k, ops.identity_of(combine, k.anchor.dtype), lambda *_: SCALARS[combine])


def _over_tensor(k: CpuContext, identity: float, for_tap: ForTap) -> Schedule:
    node, x = k.anchor, k.anchor.inputs[0]
    images, channels, *heights, width = node.shape
    window, pixels = ops.window_of(node), tile_pixels(width)
    source = Source(window, x.shape, lambda image, at: k.b.address(k.locate(x, (image, 0, *at))))
    filler = filled_run(k, x.shape[1], identity) if any(window.padded_axes) else None
    grid = (images, *heights, ceil_div(width, pixels))
    taps = hint(product(node.inputs[1].shape[2:] if node.inputs[1:] else window.sizes))
    tile_size = pixels * channels * max(taps // TAPS_PER_ELEMENT, 2)
    with rows_of_task(k.b, k.task, grid, tile_size) as place:
        slide(k, source, place, (0, channels), filler, identity, for_tap)
    steps = node.size * taps
    cost = 2 * steps // k.target.lanes(node.dtype)
    return Schedule(count_tasks(grid, tile_size), cost, flops=2 * steps)


def tile_pixels(width: Dim) -> int:
    if isinstance(width, int) and width <= max(TILE_PIXELS):
        return max(width, 1)
    return next((pixels for pixels in TILE_PIXELS if width % pixels == 0), TILE_PIXELS[0])


def slide(
    k: CpuContext,
    source: Source,
    place: Shape,
    channels: tuple[Dim, Dim],
    filler: Value | None,
    identity: float,
    for_tap: ForTap,
) -> None:
    """Make some channels of one tile, whose `place` is an image, a row and its number in that."""
    b, node, window, (image, *position, tile) = k.b, k.anchor, source.window, place
    width, pixels = node.shape[-1], tile_pixels(node.shape[-1])
    unrolled = window.sizes[-1] if window.sizes[-1] <= MAX_TAPS_UNROLLED else 1
    looped = (*window.sizes[:-1], window.sizes[-1] // unrolled)

    # A tile reads these columns, counted from its first, in each line of its windows.
    stride, gap = window.strides[-1], window.dilations[-1]
    reads = [(pixel, tap) for pixel in range(pixels) for tap in range(unrolled)]
    columns = sorted({pixel * stride + tap * gap for pixel, tap in reads})
    table = k.scratch(dtypes.int64, product(looped) * len(columns))

    # The spare pixels of a last tile read the last column, and are thrown away.
    count = minimum(width - tile * pixels, pixels) if width % pixels != 0 else pixels
    with b.range(product(looped), name="line") as line:
        *outer, first = window.source((*position, tile * pixels), unflatten(line, looped))
        for number, column in enumerate(columns):
            last = source.shape[-1] + window.pads[-1][1] - 1
            i = first + column if count == pixels else minimum(first + column, last)
            address = source.address(image, at := (*outer, i))
            address = or_filler(address, at, source.shape[2:], window.padded_axes, filler)
            b.store(table, line * len(columns) + number, address)

    for step in sweep(b, node.shape[1], k.target.lanes(node.dtype), unroll=1, part=channels):
        start = b.constant(identity, node.dtype, step.lanes)
        totals = [b.variable(start) for _ in range(pixels)]
        with b.range(product(looped), name="line") as line:
            *outer_tap, first_tap = unflatten(line, looped)
            addresses = (b.load(table, line * len(columns) + n) for n in range(len(columns)))
            runs = [b.pointer(address, node.dtype) for address in addresses]
            for member, fetch in _inputs_of(k, step, channels[0]):
                places = ((*outer_tap, first_tap + t) for t in range(unrolled))
                taps = [for_tap(step.position, member, place) for place in places]
                for run, column in zip(runs, columns, strict=True):
                    element = fetch(run)
                    for pixel, tap in reads:
                        if pixel * stride + tap * gap == column:
                            totals[pixel].set(taps[tap](totals[pixel].get(), element))
        for pixel, total in enumerate(totals):
            with b.when(b.below(pixel, count)):
                k.finish((image, step.position, *position, tile * pixels + pixel), total.get())
