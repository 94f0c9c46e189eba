"""The template for reductions, with the softmaxes and norms made of them.

Short rows take one launch. Long ones take two stages for each reduction, and one to store rows.
"""

from collections.abc import Mapping

from tensorkiln import ops
from tensorkiln.backends.gpu.grid import GpuContext
from tensorkiln.backends.gpu.rows import Rows
from tensorkiln.backends.kernels.context import Schedule
from tensorkiln.backends.kernels.index_maps import as_index
from tensorkiln.graph import Node
from tensorkiln.loops import Value
from tensorkiln.symbolic import Dim


def reduce(k: GpuContext) -> Schedule:
    b, reductions = k.b, [node for node in k.group.nodes if node.op is ops.REDUCE]
    shape = reductions[0].inputs[0].shape
    rows = Rows(k, shape, reductions[0].attrs["axes"])
    totals: dict[Node, Value] = {}
    for number, node in enumerate(reductions):
        totals[node] = _row_total(k, rows, node, totals, stage=2 * number)

    is_per_row = k.group.root.shape == reductions[0].shape
    last_stage = 2 * len(reductions) - is_per_row
    with b.when(rows.is_busy & (~rows.is_split | rows.is_stage(last_stage))):
        if is_per_row:
            with b.when(rows.is_leader):
                k.store(as_index(len(shape), rows.row), totals)
        else:
            with rows.share(rows.start, rows.stop) as i:
                k.store(rows.index(i), totals)
    return rows.schedule(last_stage)


def _row_total(
    k: GpuContext, rows: Rows, node: Node, earlier: Mapping[Node, Value], stage: int
) -> Value:
    """For a row in pieces, it takes this stage and the next, and later ones read it back."""

    def element(i: Dim) -> Value:
        return k.elements(earlier).at(node.inputs[0], rows.index(i))

    if not rows.may_split:
        return rows.total(node, rows.start, rows.stop, element)
    b, partials = k.b, rows.partials(node, extra=1)
    total = b.variable(b.constant(0, node.dtype))
    with b.when(~rows.is_split | rows.is_stage(stage)):
        total.set(rows.total(node, rows.start, rows.stop, element))
        with b.when(rows.is_split & rows.is_leader):
            b.store(partials, rows.place(rows.piece), total.get())
    with b.when(rows.is_stage(stage + 1)):
        total.set(rows.total(node, 0, rows.pieces, lambda i: b.load(partials, rows.place(i))))
        with b.when(rows.is_leader):
            b.store(partials, rows.place(rows.pieces), total.get())
    with b.when(b.below(stage + 1, rows.stage)):
        total.set(b.load(partials, rows.place(rows.pieces)))
    return total.get()
