"""Decides which tensors must be in memory in a particular layout.

Matmuls and windows read their operands by address, and callers expect row-major outputs. Such a
demand goes back through reshapes and transposes to the node that computes the values, which then
writes them in the right places. Only where two demands conflict is a copy made.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tensorkiln import dtypes, ops
from tensorkiln.backends.scheduling.axis_orders import is_alias, order_before
from tensorkiln.graph import Graph, Layout, Node, rebuild, topological
from tensorkiln.graph.layout import Panels, memory_key
from tensorkiln.symbolic import Dim, hint, product

OperandLayouts = Callable[[Node], Sequence[Layout | None]]

# An image with at least this many of each is transposed by a kernel of its own.
MIN_CHANNELS, MIN_PIXELS = 32, 512
MAX_SOURCES = 64  # how far back to look for what makes an output


@dataclass(frozen=True)
class LaidOut:
    """`pinned` nodes must be stored, each in its layout. `outputs` says which holds each output.

    Those that are `addressed` are read by address, and so can't have gaps.
    """

    graph: Graph
    pinned: dict[Node, Layout]
    outputs: dict[str, Node]
    addressed: frozenset[Node]


def assign_layouts(graph: Graph, wanted: OperandLayouts, *, is_model: bool = True) -> LaidOut:
    """A model's inputs are its caller's, so a bad index must be found before they are written."""
    pins, in_place, enlarging = _Pins(), _scatters_over_inputs(graph), _enlarging_gathers(graph)

    def with_stored_operands(node: Node, operands: list[Node]) -> Node:
        if node in in_place:
            operands = _settled_first(operands, node.attrs["axis"], pins, is_model)
        if node.op.kind in ("control", "update"):
            return _with_row_major_operands(node, operands, pins)
        if _takes_transposed_rows(node) or node in enlarging:
            operands[0] = pins.demand(operands[0], Layout.row_major(operands[0].rank))
        for position, layout in enumerate(wanted(node) if node.op.is_anchor else ()):
            is_encoded = position == 1 and operands[1].op.kind == "encoded"
            demand = pins.demand_codes if is_encoded else pins.demand
            if layout:
                operands[position] = demand(operands[position], layout)
        return node.with_inputs(operands)

    new = rebuild(graph.nodes, with_stored_operands)
    pins.share_tables([x.inputs[0] for x in new.values() if x.op is ops.GATHER])
    addressed = frozenset(pins.addressed)
    outputs: dict[str, Node] = {}
    buffers: dict[str, Node] = {}
    for name, node in graph.outputs.items():
        layout = Layout.row_major(node.rank)
        output = buffer = pins.demand(new[node], layout, is_made_channels_last(node))
        while buffer not in pins.layouts:
            buffer = buffer.inputs[0]
        if buffer.op in (ops.INPUT, ops.CONSTANT, ops.RESULT) or buffer in buffers.values():
            output = buffer = pins.copy(output, layout)
        outputs[name], buffers[name] = output, buffer
    return LaidOut(
        replace(graph.with_nodes(new), outputs=outputs), pins.layouts, buffers, addressed
    )


def _takes_transposed_rows(node: Node) -> bool:
    """Whether it is a gather of whole rows that lie across memory, and reads as much as all do."""
    if node.op is not ops.GATHER or (table := node.inputs[0]).op is not ops.TRANSPOSE:
        return False
    is_of_rows = node.attrs["axis"] + len(node.inputs) - 1 < table.rank
    is_across = table.attrs["order"][-1] != table.rank - 1
    is_large = hint(node.shape[-1]) >= MIN_CHANNELS // 2 and 4 * hint(node.size) >= hint(table.size)
    return is_of_rows and is_across and is_large


def is_made_channels_last(node: Node) -> bool:
    """Whether a window or such a gather makes it, and whole squares of it could be transposed."""
    if node.rank < 3 or hint(product(node.shape[2:])) < MIN_PIXELS:
        return False
    is_turned = node.op is ops.TRANSPOSE and node.attrs["order"][1] == node.rank - 1
    sources = _elementwise_sources(node.inputs[0] if is_turned else node)
    if is_turned:
        return any(map(_takes_transposed_rows, sources))
    return hint(node.shape[1]) >= MIN_CHANNELS and any(x.op.kind == "window" for x in sources)


def _elementwise_sources(node: Node) -> list[Node]:
    sources = [node]
    for source in sources:
        if source.op.kind == "elementwise" and len(sources) < MAX_SOURCES:
            sources += (x for x in source.inputs if x not in sources)
    return sources


def _enlarging_gathers(graph: Graph) -> set[Node]:
    """Those that resize an image into an output. It had best be in rows while it is still small."""
    return {
        x
        for output in graph.outputs.values()
        for x in _elementwise_sources(output)
        if x.op is ops.GATHER and [index.rank for index in x.inputs[1:]] == [1]
        if 2 <= x.attrs["axis"] < x.rank - 1 and hint(x.size) >= 2 * hint(x.inputs[0].size)
        if x.inputs[0].op.kind == "elementwise"
    }


def _scatters_over_inputs(graph: Graph) -> set[Node]:
    """Those that lead from an input to an output, and so may end up writing the input's memory."""
    found: set[Node] = set()
    for node in graph.outputs.values():
        scatters = []
        while node.op.kind == "update" or is_alias(node):
            scatters += [node] * (node.op is ops.SCATTER)
            node = node.inputs[0]
        found.update(scatters if node.op in (ops.INPUT, ops.MAY_ALIAS) else ())
    return found


class _Pins:
    def __init__(self) -> None:
        self.layouts: dict[Node, Layout] = {}
        self.addressed: set[Node] = set()
        self._copies: dict[tuple[Node, Layout], Node] = {}

    def demand(self, node: Node, layout: Layout, has_channels_last: bool = False) -> Node:
        """A node with the same values, which lie in memory as `layout` says."""
        is_plain = layout == Layout.row_major(node.rank)
        is_open = is_plain and self.layouts.get(node) != layout
        if is_open and (has_channels_last or is_made_channels_last(node)):
            # Its own kernel would store each lane alone.
            node = self.demand(node, Layout.channels_last(node.rank))
        elif layout.panels is None and node.op is not ops.CONSTANT and self._claim(node, layout):
            return node
        if _merges_transposed_axes(node) and is_plain:
            # Copying while the axes are still apart shows a kernel how they interleave.
            (apart,) = node.inputs
            return node.with_inputs([self.demand(apart, Layout.row_major(apart.rank))])
        if (node, layout) not in self._copies:
            is_weight = node.op is ops.CONSTANT  # it is simply packed that way
            copy = ops.constant(node.attrs["value"]) if is_weight else self.copy(node, layout)
            self.layouts[copy] = layout
            self._copies[node, layout] = copy
        return self._copies[node, layout]

    def demand_codes(self, weights: Node, layout: Layout) -> Node:
        """Encoded weights stay so in memory. Their scales lie as their codes do."""
        (codes, *parameters), encoding = weights.inputs, weights.attrs["encoding"]
        plain = replace(layout, panels=layout.panels and Panels(*layout.panels[:2]))
        codes = self.demand(codes, replace(layout, dtype=encoding.stored))
        return weights.op(codes, *(self.demand(x, plain) for x in parameters), **weights.attrs)

    def share_tables(self, tables: list[Node]) -> None:
        """An embedding that is tied to an output layer is read where that one is packed."""
        pinned = (x for x in self.layouts if x.op is ops.CONSTANT and x.rank == 2)
        packed = {memory_key(x.attrs["value"].T): x for x in pinned}
        for x in (x for y in tables for x in (y.inputs if y.op is ops.DECODE else [y])):
            if x.op is ops.CONSTANT and (twin := packed.get(memory_key(x.attrs["value"]))):
                layout = self.layouts[twin].transposed()
                if layout.dtype in (None, twin.dtype):
                    self.layouts.setdefault(x, replace(layout, dtype=None))
                elif x.dtype == twin.dtype == dtypes.float32:
                    self.layouts.setdefault(x, layout)

    def copy(self, node: Node, layout: Layout) -> Node:
        copy = ops.COPY(node)
        copy.origins = node.origins
        self.layouts[copy] = layout
        return copy

    def _claim(self, node: Node, layout: Layout) -> bool:
        while is_alias(node):
            order = order_before(node, layout.order)
            if order is None:
                return False
            node, layout = node.inputs[0], Layout(order)
        self.addressed.add(node)
        wanted = Layout.row_major(node.rank) if node.op is ops.INPUT else layout
        return self.layouts.setdefault(node, wanted).agrees_with(layout, node.shape)


def _merges_transposed_axes(node: Node) -> bool:
    is_reshaped = node.op is ops.RESHAPE and node.inputs[0].op is ops.TRANSPOSE
    return is_reshaped and node.rank < node.inputs[0].rank


def _with_row_major_operands(node: Node, operands: list[Node], pins: _Pins) -> Node:
    if node.op.kind == "update":  # it writes over its first operand, so that must be its own
        operands[0] = pins.copy(operands[0], Layout.row_major(node.rank))
    if node.op not in (ops.SCATTER, ops.RESULT):
        operands = [pins.demand(operand, Layout.row_major(operand.rank)) for operand in operands]
    result = node.with_inputs(operands)
    pins.layouts[result] = Layout.row_major(node.rank)
    return result


def _settled_first(
    operands: list[Node], axis: int, pins: _Pins, checks_indices: bool
) -> list[Node]:
    """A scatter's operands, such that it doesn't read what it writes, or meet a bad index."""
    data, updates, *indices = operands
    source = data
    while is_alias(source) or source.op is ops.MAY_ALIAS:
        source = source.inputs[-1]

    def settled(node: Node, size: Dim | None = None) -> Node:
        if node.op is ops.BROADCAST:
            return node.with_inputs([settled(node.inputs[0], size)])
        fused = topological([node], known=pins.layouts)
        read = {node, *(x for each in fused if not each.op.is_anchor for x in each.inputs)}
        if (
            checks_indices
            and size is not None
            and any(x.op is ops.INPUT or x in pins.layouts for x in read)
        ):
            node = ops.GATHER(ops.iota(size), node, axis=0)
        elif source not in read and not (checks_indices and any(x.op is ops.GATHER for x in fused)):
            return node
        return pins.copy(node, Layout.row_major(node.rank))

    return [data, settled(updates), *map(settled, indices, data.shape[axis:])]
