"""The attention template. Scores exist only for a few rows at a time, and never leave the cache.

A task takes some queries of one head. It packs that head's keys and values through the load hook,
so transposes, repeated heads and rotations cost no kernel of their own.
"""

from collections.abc import Callable, Sequence
from functools import partial

from tensorkiln import dtypes
from tensorkiln.abi import THREADS
from tensorkiln.backends.cpu.block_multiply import Left, Right, Sums, multiply
from tensorkiln.backends.cpu.blocking import BLOCK_QUERIES, attention_blocks, attention_tasks
from tensorkiln.backends.cpu.context import CpuContext
from tensorkiln.backends.cpu.register_tiles import Tiling
from tensorkiln.backends.cpu.simd import Total, sweep, sweep_widths, transpose
from tensorkiln.backends.kernels import math
from tensorkiln.backends.kernels.index_maps import split
from tensorkiln.backends.kernels.kernel import Schedule
from tensorkiln.graph import Node
from tensorkiln.loops import Value
from tensorkiln.symbolic import Dim, Shape, ceil_div, minimum, product, round_up


def attention(k: CpuContext) -> Schedule:
    b, node = k.b, k.anchor
    tiling = Tiling.plain(node.dtype, k.target)
    queries, keys, values = node.inputs[:3]
    *batch, length, depth = queries.shape
    kv_length, width = values.shape[-2:]
    # The queries of heads that share their keys and values are taken as rows of one head.
    sharing = _heads_sharing(k, batch)
    heads, rows = (*batch[:-1], *(size // sharing for size in batch[-1:])), sharing * length

    chunks = attention_tasks(product(heads), rows, THREADS)
    *position, chunk = split(b, k.task, (*heads, chunks.count))
    first, count = chunks.piece(b.let, chunk)

    def head(member: Dim) -> Shape:
        return (*position[:-1], *(last * sharing + member for last in position[-1:]))

    key_panels = _pack_keys(k, tiling, keys, head(0))
    value_panels = _pack_values(k, tiling, values, head(0))
    table = k.scratch(dtypes.int64, BLOCK_QUERIES)
    blocks = attention_blocks(b.let, count)
    with b.range(blocks.count, name="block") as block:
        start, height = blocks.piece(b.let, block)

        def query(row: Dim) -> Shape:
            member, number = split(b, first + start + row, (sharing, length))
            return (*head(member), number)

        def times(left: Sums, inner: Dim, right: Right) -> Sums:
            stride = right.panels * tiling.width
            sums = Sums(k.scratch(node.dtype, minimum(rows, BLOCK_QUERIES) * stride), stride)
            with b.range(height, name="row") as row:
                b.store(table, row, b.address(b.offset(left.first, row * left.row_stride)))
            multiply(b, tiling, Left(table, height, 1, inner), right, sums)
            return sums

        loaded = Sums(k.scratch(node.dtype, BLOCK_QUERIES * depth), depth)
        with b.range(height, name="row") as row:
            index = query(row)
            for step in sweep(b, depth, tiling.lanes):
                element = k.load(queries, (*index, step.position))
                b.store(loaded.first, row * depth + step.position, element)

        scores = times(loaded, depth, key_panels)
        scales = _softmax(k, scores, height, query)
        results = times(scores, kv_length, value_panels)

        with b.range(height, name="row") as row:
            index, scale = query(row), scales(row)
            for step in sweep(b, width, tiling.lanes):
                result = b.load(results.first, row * results.row_stride + step.position)
                k.finish((*index, step.position), result if scale is None else result * scale)
        k.allow_stop(height * kv_length * (depth + width) // tiling.lanes)

    packed = product(heads) * kv_length * (depth + width)
    flops = 2 * rows * packed
    return Schedule(product(heads) * chunks.count, cost=flops // tiling.lanes + packed, flops=flops)


def _heads_sharing(k: CpuContext, batch: Sequence[Dim]) -> int:
    """How many neighbouring heads read the very same keys and values."""
    if not batch or not isinstance(heads := batch[-1], int):
        return 1
    for sharing in (n for n in range(heads, 1, -1) if heads % n == 0):
        trial = k.trial()
        member = trial.b.let("member", 0, limit=sharing)
        for operand in k.anchor.inputs[1:3]:
            index = [trial.b.let("i", 0, limit=size) for size in operand.shape]
            group = trial.b.let("group", 0, limit=heads // sharing)
            if trial.depends_on(
                member, operand, (*index[:-3], group * sharing + member, *index[-2:])
            ):
                break
        else:
            return sharing
    return 1


def _pack_keys(k: CpuContext, tiling: Tiling, keys: Node, head: Shape) -> Right:
    """Keys nearly always lie one after another, so squares of them are transposed in registers."""
    b, lanes, width = k.b, tiling.lanes, tiling.width
    depth, kv_length = keys.shape[-2:]
    stride = round_up(depth, lanes) * width
    panels = k.scratch(tiling.dtype, ceil_div(kv_length, width) * stride)
    with b.range(round_up(kv_length, width), step=lanes, name="key") as first:
        picks = [
            b.let("key", minimum(first + n, kv_length - 1), limit=kv_length) for n in range(lanes)
        ]
        corner = b.offset(panels, first // width * stride + first % width)
        with b.range(depth, step=lanes, name="feature") as feature:
            features = b.lanes(feature, lanes, depth)
            with b.masked(None if depth % lanes == 0 else b.lanes_below(feature, lanes, depth)):
                square = [k.load(keys, (*head, features, key)) for key in picks]
            for n, line in enumerate(transpose(b, square)):
                b.store(corner, b.lanes((feature + n) * width, lanes), line)
    return Right(panels, stride, ceil_div(kv_length, width))


def _pack_values(k: CpuContext, tiling: Tiling, values: Node, head: Shape) -> Right:
    b, width = k.b, tiling.width
    kv_length, columns = values.shape[-2:]
    stride = kv_length * width
    panels = k.scratch(tiling.dtype, ceil_div(columns, width) * stride)
    with b.range(kv_length, name="value") as value:
        for step in sweep(b, columns, tiling.lanes):
            place = step.position // width * stride + value * width + step.position % width
            b.store(panels, place, k.load(values, (*head, value, step.position)))
    return Right(panels, stride, ceil_div(columns, width))


def _softmax(
    k: CpuContext, scores: Sums, height: Dim, query: Callable[[Dim], Shape]
) -> Callable[[Dim], Value | None]:
    """Turn rows of products into rows of weights, in place. Gives what is left to scale each by.

    Each pass goes through all the rows, since within one it would wait for the pass before.
    """
    b, node, lanes = k.b, k.anchor, k.target.lanes(k.anchor.dtype)
    kv_length, extras, weight = node.inputs[1].shape[-1], node.inputs[3:], node.attrs["weight"]
    widths, notes = sweep_widths(lanes, unroll=2), k.scratch(node.dtype, BLOCK_QUERIES)

    with b.range(height, name="row") as row:
        line, index = b.offset(scores.first, row * scores.row_stride), query(row)
        # A NaN that the maximum drops still reaches every weight, through the sum.
        lowest = b.constant(dtypes.lowest(node.dtype), node.dtype)
        peak = Total(partial(b.apply, "max"), lowest, widths)
        for step in sweep(b, kv_length, lanes):
            raw = b.load(line, step.position)
            score = k.elements().apply(node.attrs["score"], raw, extras, (*index, step.position))
            b.store(line, step.position, score)
            peak.add(step, score)
        b.store(notes, row, peak.result())

    with b.range(height, name="row") as row:
        line, highest = b.offset(scores.first, row * scores.row_stride), b.load(notes, row)
        total = Total(Value.__add__, b.constant(0, node.dtype), widths)
        for step in sweep(b, kv_length, lanes):
            power = math.exp_of_negative(b.load(line, step.position) - highest)
            b.store(line, step.position, power)
            total.add(step, power)
        b.store(notes, row, b.select(b.below(0, kv_length), 1 / total.result(), 0))

    if weight.is_identity:
        return partial(b.load, notes)
    with b.range(height, name="row") as row:
        line, index = b.offset(scores.first, row * scores.row_stride), query(row)
        scale = b.load(notes, row)
        for step in sweep(b, kv_length, lanes):
            raw = b.load(line, step.position) * scale
            b.store(
                line,
                step.position,
                k.elements().apply(weight, raw, extras, (*index, step.position)),
            )
    return lambda _: None
