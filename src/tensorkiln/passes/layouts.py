"""Decides which tensors must be in memory in a particular layout.

Matmuls and windows read their operands by address, and callers expect row-major outputs. Such a
demand goes back through reshapes and transposes to the node that computes the values, which then
writes them in the right places. Only where two demands conflict is a copy made.
"""

from dataclasses import dataclass, replace

from tensorkiln import ops
from tensorkiln.graph import Graph, Layout, Node, topological
from tensorkiln.graph.layout import Panels
from tensorkiln.ops.specialized import CONVS, MATMULS, THIN_MATMUL, WINOGRAD
from tensorkiln.passes.orders import ANCHORS, UPDATES, is_alias, order_before
from tensorkiln.symbolic import Dim, prove_below
from tensorkiln.targets import Target

# With fewer channels than this, a window's taps are too short to multiply one at a time.
FEW_CHANNELS = 8


@dataclass(frozen=True)
class LaidOut:
    """`pinned` nodes must be stored, each in its layout. `outputs` says which holds each output.

    Those that are `addressed` were pinned for another node's sake, and not only as outputs.
    """

    graph: Graph
    pinned: dict[Node, Layout]
    outputs: dict[str, Node]
    addressed: frozenset[Node]


def choose_layouts(graph: Graph, target: Target, *, in_place: bool = False) -> LaidOut:
    """`in_place` prepares scatters to write over inputs."""
    pins = _Pins()
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        operands = [new[x] for x in node.inputs]
        if in_place and node.op is ops.SCATTER:
            operands = _settled_first(operands, node.attrs["axis"], pins)
        new[node] = _with_stored_operands(node, operands, pins, target)
    addressed = frozenset(pins.layouts)
    outputs: dict[str, Node] = {}
    buffers: dict[str, Node] = {}
    for name, node in graph.outputs.items():
        layout = Layout.row_major(node.rank)
        output = buffer = pins.demand(new[node], layout)
        while buffer not in pins.layouts:
            buffer = buffer.inputs[0]
        if buffer.op in (ops.INPUT, ops.CONSTANT, ops.RESULT) or buffer in buffers.values():
            output = buffer = pins.copy(output, layout)
        outputs[name], buffers[name] = output, buffer
    return LaidOut(
        replace(graph.with_nodes(new), outputs=outputs), pins.layouts, buffers, addressed
    )


class _Pins:
    def __init__(self) -> None:
        self.layouts: dict[Node, Layout] = {}
        self._copies: dict[tuple[Node, Layout], Node] = {}

    def demand(self, node: Node, layout: Layout) -> Node:
        """A node with the same values, which lie in memory as `layout` says."""
        if layout.panels is None and node.op is not ops.CONSTANT and self._claim(node, layout):
            return node
        if (node, layout) not in self._copies:
            is_weight = node.op is ops.CONSTANT  # it is simply packed that way
            copy = ops.constant(node.attrs["value"]) if is_weight else self.copy(node, layout)
            self.layouts[copy] = layout
            self._copies[node, layout] = copy
        return self._copies[node, layout]

    def copy(self, node: Node, layout: Layout) -> Node:
        copy = ops.COPY(node)
        copy.origin = node.origin
        self.layouts[copy] = layout
        return copy

    def _claim(self, node: Node, layout: Layout) -> bool:
        while is_alias(node):
            order = order_before(node, layout.order)
            if order is None:
                return False
            node, layout = node.inputs[0], Layout(order)
        wanted = Layout.row_major(node.rank) if node.op is ops.INPUT else layout
        return self.layouts.setdefault(node, wanted).agrees_with(layout, node.shape)


def _with_stored_operands(node: Node, operands: list[Node], pins: _Pins, target: Target) -> Node:
    if node.op.kind == "control" or node.op in UPDATES:
        return _with_row_major_operands(node, operands, pins)
    attrs = dict(node.attrs)
    width = target.panel_width(node.dtype)
    if node.op in MATMULS:
        rank, is_packed = operands[1].rank, not target.wave and node.op is not THIN_MATMUL
        right = _in_panels(rank, width) if is_packed else Layout.row_major(rank)
        layouts = [Layout.row_major(operands[0].rank), right][: 1 if attrs.get("fused") else 2]
    elif node.op is WINOGRAD:
        layouts = [Layout.channels_last(node.rank), _in_panels(operands[1].rank, width)]
    elif node.op in (*CONVS, ops.POOL):
        layouts = [Layout.channels_last(node.rank)]
    else:
        return node.with_inputs(operands)
    if node.op in CONVS:
        groups, outputs, inputs, *taps = range(operands[1].rank)
        if ops.is_channelwise(node):
            layouts.append(Layout((outputs, inputs, *taps, groups)))
        elif target.wave:
            layouts.append(Layout((groups, *taps, inputs, outputs)))
        else:
            layouts.append(Layout((groups, outputs, *taps, inputs), Panels(outputs, width)))
            if prove_below(operands[0].shape[1], FEW_CHANNELS):
                # With real padding along the rows, the kernel can treat a row of taps as one.
                *others, last = attrs["pads"]
                operands[0] = ops.pad(operands[0], [(0, 0)] * (node.rank - 1) + [last])
                attrs["pads"] = (*others, (0, 0))
    result = node.op(*map(pins.demand, operands, layouts), *operands[len(layouts) :], **attrs)
    result.origin = node.origin
    return result


def _in_panels(rank: int, width: int) -> Layout:
    *batch, rows, columns = range(rank)
    return Layout((*batch, columns, rows), Panels(columns, width))


def _with_row_major_operands(node: Node, operands: list[Node], pins: _Pins) -> Node:
    if node.op in UPDATES:  # it writes over its first operand, so that must be its own
        operands[0] = pins.copy(operands[0], Layout.row_major(node.rank))
    if node.op not in (ops.SCATTER, ops.RESULT):
        operands = [pins.demand(operand, Layout.row_major(operand.rank)) for operand in operands]
    result = node.with_inputs(operands)
    pins.layouts[result] = Layout.row_major(node.rank)
    return result


def _settled_first(operands: list[Node], axis: int, pins: _Pins) -> list[Node]:
    """A scatter's operands, such that it neither reads what it writes nor meets a bad index."""
    data, updates, *indices = operands
    source = data
    while is_alias(source):
        source = source.inputs[0]

    def settled(node: Node, size: Dim | None = None) -> Node:
        if node.op is ops.BROADCAST:
            return node.with_inputs([settled(node.inputs[0], size)])
        fused = topological([node], known=pins.layouts)
        read = {node, *(x for each in fused if each.op not in ANCHORS for x in each.inputs)}
        if size is not None and any(x.op is ops.INPUT or x in pins.layouts for x in read):
            node = ops.GATHER(ops.iota(size), node, axis=0)
        elif source not in read and not any(x.op is ops.GATHER for x in fused):
            return node
        return pins.copy(node, Layout.row_major(node.rank))

    return [data, settled(updates), *map(settled, indices, data.shape[axis:])]
