"""The template for convolutions and pools whose vectors run along an image's rows.

It suits few channels, which would leave a vector across them mostly empty. A task copies what its
band of outputs reads into scratch, with real padding, and with each phase of a stride in a plane of
its own. Every tap is then one offset from the output, for the whole band as one long row. The few
places between two rows are computed too, and thrown away. A depthwise tile has no other channels
to share its loads with, so it is a *stack* of rows instead.
"""

import math
from collections.abc import Callable

from tensorkiln import ops
from tensorkiln.backends.cpu.blocking import planar_bands, planar_tile, stacked_tile
from tensorkiln.backends.cpu.context import CpuContext
from tensorkiln.backends.cpu.operators import PLANAR_CONV
from tensorkiln.backends.cpu.simd import sweep
from tensorkiln.backends.kernels.context import Schedule
from tensorkiln.backends.kernels.index_maps import is_inside, nest, split
from tensorkiln.backends.kernels.scalar_functions import SCALARS
from tensorkiln.graph import flatten
from tensorkiln.loops import Builder, Value
from tensorkiln.symbolic import Dim, Shape, ceil_div, clamp, hint, minimum, product, round_up

MAX_UNROLLED_STEPS = 96  # for a row of taps, over a whole tile


def planar_window(k: CpuContext) -> Schedule:
    node, band = k.anchor, _Band(k)
    band.stage()
    (_in_stacks if band.tile.rows > 1 else _in_one_row)(k, band)
    work = node.size * band.inputs * product(band.window.sizes)
    return Schedule(product(band.grid), (work + 16 * node.size) // band.lanes, flops=2 * work)


def _in_one_row(k: CpuContext, band: "_Band") -> None:
    b, node, tile = k.b, k.anchor, band.tile
    span = band.lanes * tile.vectors
    results_stride = band.capacity + span
    results = k.scratch(node.dtype, tile.outputs * results_stride)
    with b.range(band.outputs, step=tile.outputs, name="channel") as channel:
        mode = b.swap_float_mode("flush") if node.op is PLANAR_CONV else None
        with b.range((band.rows - 1) * band.pitch + band.columns, step=span, name="tile") as first:
            _store(b, band.slide(channel, first), b.offset(results, first), results_stride)
        if mode is not None:
            b.swap_float_mode(mode)
        with b.range(minimum(band.outputs - channel, tile.outputs), name="member") as member:
            band.finish(channel + member, b.offset(results, member * results_stride), band.pitch)
        k.allow_stop(band.capacity * band.inputs * math.prod(band.window.sizes))


def _in_stacks(k: CpuContext, band: "_Band") -> None:
    """With one output channel, it is the rows of a tile that share each load."""
    b, tile, span = k.b, band.tile, band.lanes * band.tile.vectors
    rows, pitch = round_up(band.most_rows, tile.rows), round_up(band.most_columns, span)
    results, mode = k.scratch(k.anchor.dtype, rows * pitch), b.swap_float_mode("flush")
    with b.range(band.rows, step=tile.rows) as row, b.range(band.columns, step=span) as column:
        totals = band.slide_stack(row * band.pitch + column)
        _store(b, totals, b.offset(results, row * pitch + column), pitch)
    b.swap_float_mode(mode)
    band.finish(0, results, pitch)


def _store(b: Builder, totals: list[list[Value]], corner: Value, stride: Dim) -> None:
    for n, line in enumerate(totals):
        for v, total in enumerate(line):
            b.store(corner, b.lanes(n * stride + v * total.lanes, total.lanes), total)


class _Band:
    """Some rows and columns of one group's outputs. An image of one axis has one row."""

    def __init__(self, k: CpuContext) -> None:
        self.k, self.b, node = k, k.b, k.anchor
        self.lanes, self.is_line = k.target.lanes(node.dtype), node.rank == 3
        self.window = ops.window_of(node)
        self.sizes, self.source_sizes = node.shape[2:], node.inputs[0].shape[2:]
        if self.is_line:
            self.window = self.window.in_one_more_axis()
            self.sizes, self.source_sizes = (1, *self.sizes), (1, *self.source_sizes)
        groups, *channels = node.inputs[1].shape[:3] if node.inputs[1:] else (node.shape[1], 1, 1)
        self.outputs, self.inputs = map(hint, channels)
        self.identity = ops.identity_of(node.attrs.get("combine", "add"), node.dtype)
        self.tile = planar_tile(k.target, self.outputs)
        window = self.window
        is_dense = (*window.strides, *window.dilations) == (1, 1, 1, 1)
        if node.op is PLANAR_CONV and self.outputs == 1 and is_dense:
            self.tile = (
                stacked_tile(k.target, self.lanes, window.sizes[0], hint(self.sizes[-1]))
                or self.tile
            )

        axes = list(zip(window.extents, window.strides, strict=True))[-2:]
        self.halos = tuple((extent - 1) // stride for extent, stride in axes)
        # Taps along any further axes are staged as if they were channels.
        self.planes = (self.inputs, *window.sizes[:-2], *(min(pair) for pair in axes))
        unit, planes = 2 * self.lanes, math.prod(self.planes)
        rows, columns = planar_bands(k.target, self.sizes[-2:], self.halos, planes, unit)
        self.grid = (node.shape[0], groups, *self.sizes[:-2], rows.count, columns.count)
        self.image, self.group, *self.outer, row, column = split(k.b, k.task, self.grid)
        self.top, self.rows = rows.piece(k.b.let, row)
        self.left, self.columns = columns.piece(k.b.let, column)
        self.pitch, widest = self.columns + self.halos[1], columns.capacity + self.halos[1]
        self.capacity = rows.capacity * widest
        self.most_rows, self.most_columns = rows.capacity, columns.capacity
        self.plane_stride = self.capacity + self.halos[0] * widest + self.lanes
        spare = (self.tile.rows - 1) * widest + unit * self.tile.vectors  # that a last tile reads
        self.staged = k.scratch(node.dtype, planes * self.plane_stride + spare)

    def _own(self, position: Shape) -> Shape:
        return position[1:] if self.is_line else position

    def stage(self) -> None:
        b, window, lanes = self.b, self.window, self.lanes
        width, stride, (before, _) = self.source_sizes[-1], window.strides[-1], window.pads[-1]
        with nest(b, self.planes) as plane:
            channel, *taps, row_phase, phase = plane
            first = self.left * stride + phase - before
            low = b.let("low", clamp(ceil_div(-first, stride), 0, self.pitch))
            high = b.let("high", clamp(ceil_div(width - first, stride), low, self.pitch))
            start = b.offset(self.staged, flatten(plane, self.planes) * self.plane_stride)
            with b.range(self.rows + self.halos[0], name="row") as row:
                *outer, y, _ = window.source((*self.outer, self.top + row, 0), (*taps, 0, 0))
                at, line = (*outer, y + row_phase), b.offset(start, row * self.pitch)
                is_real = is_inside(b, at, self.source_sizes[:-1], [True] * len(at))
                # A vector of padding may run over, into what is written next.
                self._pad(line, 0, low)
                with b.when(is_real):
                    sizes = zip(at, self.source_sizes, strict=False)
                    inside = tuple(b.let("i", i, limit=size) for i, size in sizes)
                    head = (self.image, self.group * self.inputs + channel, *self._own(inside))

                    def copy(j: Dim, count: int) -> None:
                        column = b.let("column", first + j * stride, limit=width)
                        x = column + stride * b.lanes(0, count)
                        element = self.k.load(self.k.anchor.inputs[0], (*head, x))
                        b.store(line, b.lanes(j, count), element)

                    self._in_vectors(low, high, lanes, copy)
                self._pad(line, b.let("end", b.select(is_real, high, low)), self.pitch)

    def _pad(self, line: Value, start: Dim, stop: Dim) -> None:
        with self.b.range(stop, start=start, step=self.lanes, name="padding") as j:
            self.b.store(line, self.b.lanes(j, self.lanes), self.identity)

    def _in_vectors(
        self, start: Dim, stop: Dim, lanes: int, emit: Callable[[Dim, int], None]
    ) -> None:
        """The last vector overlaps the one before, since a strided load with a mask is slow."""
        b = self.b
        with b.when(b.below(stop - start, lanes)), b.range(stop, start=start) as j:
            emit(j, 1)
        with b.otherwise(), b.range(stop, start=start, step=lanes) as j:
            emit(b.let("j", minimum(j, stop - lanes)), lanes)

    def slide(self, channel: Dim, first: Dim) -> list[list[Value]]:
        """For each of a tile's output channels, its vectors from the place `first` on."""
        k, b, window, tile, lanes = self.k, self.b, self.window, self.tile, self.lanes
        start = b.constant(self.identity, k.anchor.dtype, lanes)
        totals = [[b.variable(start) for _ in range(tile.vectors)] for _ in range(tile.outputs)]
        *looped, last = window.sizes
        unrolled = last if last * tile.outputs * tile.vectors <= MAX_UNROLLED_STEPS else 1
        with nest(b, (self.inputs, *looped, last // unrolled)) as (source, *taps, base):
            for tap in ((*taps, base + n) for n in range(unrolled)):
                axes = list(zip(tap, window.dilations, window.strides, strict=True))[-2:]
                (down, row_phase), (right, phase) = ((t * d // s, t * d % s) for t, d, s in axes)
                plane = flatten((source, *tap[:-2], row_phase, phase), self.planes)
                run = b.offset(self.staged, plane * self.plane_stride + down * self.pitch + first)
                lines = [
                    b.load(run, b.lanes(right + v * lanes, lanes)) for v in range(tile.vectors)
                ]
                for n, mine in enumerate(totals):
                    combine = self._combiner(channel, n, source, tap)
                    for total, line in zip(mine, lines, strict=True):
                        total.set(combine(total.get(), line))
        return [[total.get() for total in mine] for mine in totals]

    def slide_stack(self, first: Dim) -> list[list[Value]]:
        """For each of a tile's rows, its vectors. Taps are taken a column at a time."""
        b, tile, lanes, (height, width) = self.b, self.tile, self.lanes, self.window.sizes
        start = b.constant(0, self.k.anchor.dtype, lanes)
        totals = [[b.variable(start) for _ in range(tile.vectors)] for _ in range(tile.rows)]
        with nest(b, (self.inputs, width)) as (source, right):
            corner, taps = b.offset(self.staged, source * self.plane_stride + first + right), []
            for down in range(height + tile.rows - 1):
                if down < height:
                    taps.append(self._combiner(0, 0, source, (down, right)))
                for v in range(tile.vectors):
                    line = b.load(corner, b.lanes(down * self.pitch + v * lanes, lanes))
                    for row in range(max(down - height + 1, 0), min(down + 1, tile.rows)):
                        totals[row][v].set(taps[down - row](totals[row][v].get(), line))
                b.keep_order()  # or LLVM loads the next lines early, and spills sums for them
        return [[total.get() for total in mine] for mine in totals]

    def _combiner(
        self, channel: Dim, member: int, source: Dim, tap: Shape
    ) -> Callable[[Value, Value], Value]:
        k, b = self.k, self.b
        if k.anchor.op is not PLANAR_CONV:
            return SCALARS[k.anchor.attrs["combine"]]
        panel = k.locate(k.anchor.inputs[1], (self.group, channel, source, *self._own(tap)))
        weight = b.load(panel, member)
        return lambda total, line: b.fma(line, weight, total)

    def finish(self, channel: Dim, results: Value, pitch: Dim) -> None:
        k, b = self.k, self.b
        channel = b.let("channel", self.group * self.outputs + channel, limit=k.anchor.shape[1])
        with b.range(self.rows, name="row") as row:
            y = b.let("y", self.top + row, limit=self.sizes[-2])
            part = self.left, self.left + self.columns
            for step in sweep(b, self.sizes[-1], self.lanes, unroll=1, part=part):
                total = b.load(results, row * pitch + step.position - self.left)
                k.finish((self.image, channel, *self._own((*self.outer, y)), step.position), total)
