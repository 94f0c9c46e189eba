"""Chooses how the vectors of each convolution and pool run: across channels or along rows.

Windows that feed one another had best agree, since changing over moves every element singly. So a
connected run of them is judged as a whole first. Costs are rough counts of vector instructions for
one image, and so the choice never depends on the batch.
"""

import math
from collections import defaultdict
from collections.abc import Iterator

from tensorkiln import dtypes, ops
from tensorkiln.backends.cpu.algorithms import FEW_CHANNELS
from tensorkiln.backends.cpu.integer_dot import bytes_in_a_step
from tensorkiln.backends.cpu.operators import DIRECT_CONV, PLANAR_CONV, PLANAR_POOL, suits_winograd
from tensorkiln.backends.cpu.sliding_window import spans_groups, tile_pixels
from tensorkiln.backends.scheduling.weight_narrowing import MIN_NARROW_ELEMENTS
from tensorkiln.graph import Graph, Node, Op
from tensorkiln.loops.builder import MAX_SHUFFLED_STRIDE
from tensorkiln.passes.rewriting import rewrite
from tensorkiln.symbolic import hint, product, round_up
from tensorkiln.targets import Target

TRANSPOSING = 1.5  # for each element
ADDRESSING = 5  # for each entry in a table of addresses
MOVING = 5  # for each vector that is staged or finished
WINOGRAD_GAIN = 2.5
DIRECT, SPREADING = 1.25, 1.5  # a direct tile has a load for nearly each step, or a shuffle too
BUSY_PIXELS = 7  # with fewer in a tile, its sums wait on themselves
UNALIGNED = 1.25  # a planar tile's loads straddle cache lines


def choose_window_layouts(graph: Graph, target: Target) -> Graph:
    chosen: dict[Node, Op] = {}
    for windows, edges in _runs(graph):
        costs = {x: (_across_channels(x, target), _direct(x, target)) for x in windows}
        gains = {x: min(costs[x]) - _along_rows(x, target) for x in windows}
        alone = {x: max(gains[x] - TRANSPOSING * _elements(x, x.inputs[0]), 0) for x in windows}
        are_planar = sum(gains.values()) + TRANSPOSING * edges > sum(alone.values())
        for x, (usual, direct) in costs.items():
            if are_planar or alone[x]:
                chosen[x] = PLANAR_POOL if x.op is ops.POOL else PLANAR_CONV
            elif direct < usual:
                chosen[x] = DIRECT_CONV
    if not chosen:
        return graph
    return rewrite(graph, replacements={node: _as(op, node) for node, op in chosen.items()})


def _as(op: Op, node: Node) -> Node:
    x, *weights = node.inputs
    plain = (ops.constant(ops.known(w)) if w.op is ops.DECODE else w for w in weights)
    return op(x, *plain, **node.attrs)


def _runs(graph: Graph) -> Iterator[tuple[list[Node], int]]:
    """Each run's windows, and how many more elements cross its edge by rows than by channels."""
    leaders: dict[Node, Node] = {}

    def leader(node: Node) -> Node:
        while (parent := leaders[node]) is not node:
            leaders[node] = node = leaders[parent]
        return node

    for node in graph.nodes:
        if node.op.kind == "window":
            leaders[node] = node
        if node.op.kind == "window" or (_keeps_layout(node) and node.rank > 2):
            for operand in filter(leaders.__contains__, node.inputs):
                leaders[leader(operand)] = leader(leaders.setdefault(node, node))
    windows, edges = defaultdict[Node, list[Node]](list), defaultdict[Node, int](int)
    outputs = set(graph.outputs.values())
    for node in leaders:
        if node.op.kind == "window":
            windows[leader(node)].append(node)
            x = node.inputs[0]
            if x not in leaders:
                edges[leader(node)] += _elements(x) * (-1 if _is_transposed(x) else 1)
        users = [x for x in graph.users[node] if x not in leaders]
        if node in outputs or users:
            is_turned = node not in outputs and all(map(_puts_channels_last, users))
            edges[leader(node)] += _elements(node) * (-1 if is_turned else 1)
    return ((windows[run], edges[run]) for run in windows)


def _keeps_layout(node: Node) -> bool:
    if node.op is ops.RESHAPE:  # of the pixels alone, or of the channels alone
        old, new = node.inputs[0].shape, node.shape
        return old[:2] == new[:2] or (min(len(old), len(new)) > 3 and old[-2:] == new[-2:])
    if node.op is ops.TRANSPOSE:
        return tuple(node.attrs["order"]) == (0, 2, 1, 3, 4)  # a shuffle of channels
    keeping = (ops.CONCAT, ops.PAD, ops.SLICE, ops.BROADCAST, ops.REDUCE, ops.GATHER)
    return node.op.kind == "elementwise" or node.op in keeping


def _is_transposed(x: Node) -> bool:
    """Whether it comes from a tensor that may well have its channels last."""
    while x.inputs and (_keeps_layout(x) or x.op is ops.RESHAPE):
        x = x.inputs[0]
    return x.op is ops.TRANSPOSE


def _puts_channels_last(node: Node) -> bool:
    return node.op is ops.TRANSPOSE and node.attrs["order"][-1] == 1


def _elements(*nodes: Node) -> int:
    return sum(hint(product(node.shape[1:])) for node in nodes)


def _channels(node: Node) -> tuple[int, ...]:
    """The groups, and the outputs and the inputs of each."""
    sizes = node.inputs[1].shape[:3] if node.op is ops.CONV else (node.shape[1], 1, 1)
    return tuple(map(hint, sizes))


def _across_channels(node: Node, target: Target) -> float:
    (groups, outputs, inputs), window = _channels(node), ops.window_of(node)
    lanes, taps = target.lanes(node.dtype), math.prod(window.sizes)
    if ops.is_channelwise(node):
        addresses = taps // window.sizes[-1] * window.strides[-1] * 2
        each: float = -(-groups // lanes) * (taps + MOVING) + ADDRESSING * addresses
    else:
        vectors = hint(round_up(outputs, target.panel_width(node.dtype))) // lanes
        gain = max(WINOGRAD_GAIN if suits_winograd(node) else 1, bytes_in_a_step(node, target))
        steps = taps * inputs / gain
        addresses = taps // window.sizes[-1] if groups == 1 and inputs < FEW_CHANNELS else taps
        each = groups * (vectors * (steps + MOVING) + ADDRESSING * addresses)
    return hint(product(node.shape[2:])) * each


def _direct(node: Node, target: Target) -> float:
    (groups, outputs, inputs), window = _channels(node), ops.window_of(node)
    lanes, width = target.lanes(node.dtype), max(hint(node.shape[-1]), 1)
    if ops.is_channelwise(node) or not _may_be_planar(node):
        return math.inf
    if is_spread := spans_groups(node, target):
        suits = inputs == outputs and lanes % outputs == groups * outputs % lanes == 0
    else:  # quantized weights do better in a panel's integers
        suits = (groups == 1 or outputs % lanes == 0) and node.inputs[1].op is not ops.DECODE
    if not suits:
        return math.inf
    taps, pixels = math.prod(window.sizes), tile_pixels(node.shape[-1])
    steps = taps * inputs * (SPREADING if is_spread else DIRECT) * max(BUSY_PIXELS / pixels, 1)
    addresses = taps // window.sizes[-1] * window.strides[-1]
    each = -(-groups * outputs // lanes) * (steps + MOVING) + ADDRESSING * addresses
    return hint(product(node.shape[2:-1]) * round_up(width, pixels)) * each


def _along_rows(node: Node, target: Target) -> float:
    (groups, outputs, inputs), window = _channels(node), ops.window_of(node)
    if not _may_be_planar(node):
        return math.inf
    lanes, width, stride = (
        target.lanes(node.dtype),
        max(hint(node.shape[-1]), 1),
        window.strides[-1],
    )
    rows, pitch = hint(product(node.shape[2:-1])), width + (window.extents[-1] - 1) // stride
    places = max(rows * pitch, 4 * lanes) / lanes
    steps = places * outputs * inputs * math.prod(window.sizes) * UNALIGNED
    phases = math.prod(map(min, window.extents, window.strides))
    is_vector = width >= lanes and stride <= MAX_SHUFFLED_STRIDE
    staging = inputs * phases * (-(-width // lanes) * (MOVING + stride) if is_vector else 2 * width)
    finishing = outputs * -(-width // lanes) * MOVING
    return groups * (
        steps + rows * (staging + finishing + 2 * MOVING * (inputs * phases + outputs))
    )


def _may_be_planar(node: Node) -> bool:
    """Integers and large narrow weights have microkernels that run across channels."""
    if node.op is ops.POOL:
        return node.dtype != dtypes.bool_
    weights = node.inputs[1]
    is_fixed = all(isinstance(size, int) and size for size in weights.shape)
    is_narrow = weights.op is ops.DECODE and hint(weights.size) >= MIN_NARROW_ELEMENTS
    return is_fixed and not is_narrow and (dtypes.is_float(node.dtype) or ops.is_channelwise(node))
