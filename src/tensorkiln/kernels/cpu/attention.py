"""The attention template. Scores exist only for a few rows at a time, and never leave the cache.

A task takes some queries of one head. It packs that head's keys and values through the load hook,
so transposes, repeated heads and rotations cost no kernel of their own.
"""

from tensorkiln import dtypes
from tensorkiln.abi import THREADS
from tensorkiln.graph import Node
from tensorkiln.kernels import math
from tensorkiln.kernels.context import Context
from tensorkiln.kernels.cpu.tasks import share, split
from tensorkiln.kernels.cpu.tiles import TILE_ROWS, Tiling
from tensorkiln.kernels.cpu.vectors import Total, sweep, sweep_widths, transpose
from tensorkiln.kernels.kernel import Schedule
from tensorkiln.loops import Value
from tensorkiln.symbolic import Dim, Shape, ceil_div, maximum, minimum, product, round_up

# Packing costs as much as a dozen queries, so a task takes many if there are heads to go round.
MOST_TASK_ROWS = 512
BLOCK_ROWS = 8 * TILE_ROWS


def attention(k: Context) -> Schedule:
    node = k.anchor
    b, tiling = k.b, Tiling(node.dtype, k.target)
    queries, keys, values = node.inputs[:3]
    *heads, length, depth = queries.shape
    memory, width = values.shape[-2:]

    wanted = ceil_div(2 * THREADS - 1, maximum(product(heads), 1))
    chunks = maximum(ceil_div(length, MOST_TASK_ROWS), minimum(wanted, length // BLOCK_ROWS))
    *position, chunk = split(b, k.task, (*heads, chunks))
    head = tuple(position)
    first, count = share(b, length, chunks, chunk)

    key_panels, key_stride = _pack_keys(k, tiling, keys, head)
    value_panels, value_stride = _pack_values(k, tiling, values, head)
    table = k.scratch(dtypes.int64, BLOCK_ROWS)

    def multiply(
        left: Value, stride: Dim, inner: Dim, right: Value, panel_stride: Dim, columns: Dim
    ) -> tuple[Value, Dim]:
        """The product of the current block's rows, in scratch, and the stride of its rows."""
        row_stride = round_up(columns, tiling.width)
        sums = k.scratch(node.dtype, minimum(length, BLOCK_ROWS) * row_stride)
        with b.range(rows, name="row") as row:
            b.store(table, row, b.address(b.offset(left, row * stride)))
        tiling.multiply(
            b,
            table=table,
            rows=rows,
            taps=1,
            depth=inner,
            right=right,
            panel_stride=panel_stride,
            panels=ceil_div(columns, tiling.width),
            sums=sums,
            row_stride=row_stride,
        )
        return sums, row_stride

    blocks = b.let("blocks", ceil_div(count, BLOCK_ROWS))
    with b.range(blocks, name="block") as block:
        start, rows = share(b, count, blocks, block)

        def query(row: Dim) -> Shape:
            return (*head, b.let("query", first + start + row, limit=length))

        block_queries = k.scratch(node.dtype, BLOCK_ROWS * depth)
        with b.range(rows, name="row") as row:
            for step in sweep(b, depth, tiling.lanes):
                element = k.load(queries, (*query(row), step.position))
                b.store(block_queries, row * depth + step.position, element)

        scores, stride = multiply(block_queries, depth, depth, key_panels, key_stride, memory)
        with b.range(rows, name="row") as row:
            _softmax(k, node, b.offset(scores, row * stride), query(row))
        results, stride = multiply(scores, stride, memory, value_panels, value_stride, width)

        with b.range(rows, name="row") as row:
            for step in sweep(b, width, tiling.lanes):
                k.finish(
                    (*query(row), step.position), b.load(results, row * stride + step.position)
                )

    flops = 2 * product(heads) * length * memory * (depth + width)
    packed = product(heads) * memory * (depth + width)
    return Schedule(product(heads) * chunks, cost=flops // tiling.lanes + packed, flops=flops)


def _pack_keys(k: Context, tiling: Tiling, keys: Node, head: Shape) -> tuple[Value, Dim]:
    """Keys nearly always lie one after another, so squares of them are transposed in registers."""
    b, lanes, width = k.b, tiling.lanes, tiling.width
    depth, memory = keys.shape[-2:]
    stride = round_up(depth, lanes) * width
    panels = k.scratch(tiling.dtype, ceil_div(memory, width) * stride)
    with b.range(round_up(memory, width), step=lanes, name="key") as first:
        picks = [b.let("key", minimum(first + n, memory - 1), limit=memory) for n in range(lanes)]
        corner = b.offset(panels, first // width * stride + first % width)
        with b.range(depth, step=lanes, name="feature") as feature:
            features = b.lanes(feature, lanes, depth)
            with b.masked(None if depth % lanes == 0 else b.lanes_below(feature, lanes, depth)):
                square = [k.load(keys, (*head, features, key)) for key in picks]
            for n, line in enumerate(transpose(b, square)):
                b.store(corner, b.lanes((feature + n) * width, lanes), line)
    return panels, stride


def _pack_values(k: Context, tiling: Tiling, values: Node, head: Shape) -> tuple[Value, Dim]:
    b, width = k.b, tiling.width
    memory, columns = values.shape[-2:]
    stride = memory * width
    panels = k.scratch(tiling.dtype, ceil_div(columns, width) * stride)
    with b.range(memory, name="value") as value:
        for step in sweep(b, columns, tiling.lanes):
            place = step.position // width * stride + value * width + step.position % width
            b.store(panels, place, k.load(values, (*head, value, step.position)))
    return panels, stride


def _softmax(k: Context, node: Node, row: Value, query: Shape) -> None:
    """Turn a row of products into a row of weights, in place."""
    b, lanes = k.b, k.target.lanes(node.dtype)
    memory, extras = node.inputs[1].shape[-1], node.inputs[3:]
    widths = sweep_widths(lanes, unroll=2)

    # A NaN that the maximum drops still reaches every weight, through the sum.
    peak = Total(
        lambda a, c: b.apply("max", a, c), b.constant(dtypes.lowest(node.dtype), node.dtype), widths
    )
    for step in sweep(b, memory, lanes):
        raw = b.load(row, step.position)
        score = k.elements().apply(node.attrs["score"], raw, extras, (*query, step.position))
        b.store(row, step.position, score)
        peak.add(step, score)

    highest = peak.result()
    total = Total(lambda a, c: a + c, b.constant(0, node.dtype), widths)
    for step in sweep(b, memory, lanes):
        power = math.exp_of_negative(b.load(row, step.position) - highest)
        b.store(row, step.position, power)
        total.add(step, power)

    scale = 1 / total.result()
    for step in sweep(b, memory, lanes):
        raw = b.load(row, step.position) * scale
        weight = k.elements().apply(node.attrs["weight"], raw, extras, (*query, step.position))
        b.store(row, step.position, weight)
