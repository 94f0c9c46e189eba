"""How the CPU's templates want their operands to lie in memory."""

from tensorkiln import ops
from tensorkiln.backends.cpu.operators import GEMV, WINOGRAD
from tensorkiln.backends.cpu.register_tiles import Tiling
from tensorkiln.graph import Layout, Node
from tensorkiln.graph.layout import Panels
from tensorkiln.targets import Target


def operand_layouts(node: Node, target: Target) -> list[Layout]:
    x, *others = node.inputs
    if node.op is GEMV:
        return [Layout.row_major(y.rank) for y in node.inputs[: 1 if node.attrs["fused"] else 2]]
    if node.op is ops.MATMUL:
        *batch, rows, columns = range(others[0].rank)
        return [
            Layout.row_major(x.rank),
            Layout((*batch, columns, rows), _panels(node, target, columns, rows)),
        ]
    if node.op is WINOGRAD:
        panels = Panels(3, target.panel_width(node.dtype))
        return [Layout.channels_last(x.rank), Layout((0, 1, 3, 2), panels)]
    if node.op is ops.CONV:
        groups, outputs, inputs, *taps = range(others[0].rank)
        if ops.is_channelwise(node):
            return [Layout.channels_last(x.rank), Layout((outputs, inputs, *taps, groups))]
        weights = Layout((groups, outputs, *taps, inputs), _panels(node, target, outputs, inputs))
        return [Layout.channels_last(x.rank), weights]
    return [Layout.channels_last(x.rank)] if node.op is ops.POOL else []


def _panels(node: Node, target: Target, columns: int, summed: int) -> Panels:
    tiling = Tiling.of(node, target)
    interleave = tiling.microkernel.group // tiling.encoding.codes_per_byte
    return Panels(columns, tiling.width, summed, interleave)
