"""How the CPU's templates want their operands to lie in memory."""

from tensorkiln import ops
from tensorkiln.backends.cpu.operators import CONVS, GEMV, MATMULS, WINOGRAD
from tensorkiln.graph import Layout, Node
from tensorkiln.graph.layout import Panels
from tensorkiln.targets import Target


def operand_layouts(node: Node, target: Target) -> list[Layout]:
    width, (x, *others) = target.panel_width(node.dtype), node.inputs
    if node.op is GEMV:
        return [Layout.row_major(y.rank) for y in node.inputs[: 1 if node.attrs["fused"] else 2]]
    if node.op in MATMULS:
        return [Layout.row_major(x.rank), _in_panels(others[0].rank, width)]
    if node.op is WINOGRAD:
        return [Layout.channels_last(x.rank), _in_panels(others[0].rank, width)]
    if node.op in CONVS:
        groups, outputs, inputs, *taps = range(others[0].rank)
        weights = Layout((groups, outputs, *taps, inputs), Panels(outputs, width))
        if ops.is_channelwise(node):
            weights = Layout((outputs, inputs, *taps, groups))
        return [Layout.channels_last(x.rank), weights]
    return [Layout.channels_last(x.rank)] if node.op is ops.POOL else []


def _in_panels(rank: int, width: int) -> Layout:
    *batch, rows, columns = range(rank)
    return Layout((*batch, columns, rows), Panels(columns, width))
