"""The template for reductions, with the softmaxes and norms made of them. A team takes a row."""

from collections.abc import Iterator
from contextlib import contextmanager

from tensorkiln import ops
from tensorkiln.backends.gpu.block_reduce import Teams
from tensorkiln.backends.gpu.grid import GROUP, index_at, thread_of
from tensorkiln.backends.kernels.context import Context
from tensorkiln.backends.kernels.index_maps import Index, as_index
from tensorkiln.backends.kernels.kernel import Schedule
from tensorkiln.backends.kernels.row_operations import LONGEST_CHAIN, combiner_of
from tensorkiln.graph import Node
from tensorkiln.loops import Value
from tensorkiln.symbolic import Dim, ceil_div, hint, maximum, minimum, product, prove_at_most

# With fewer elements for each thread, combining their totals would cost more than making them.
MIN_SHARE = 8
# This many neighbours' accesses make one transaction.
COALESCED = 32


def _teams(length: Dim, is_contiguous: bool) -> Teams:
    """Neighbouring threads read neighbouring elements: of one row if those are, or else of many."""
    wanted = 1 << max(hint(length) // MIN_SHARE, 1).bit_length() - 1
    if not is_contiguous:
        return Teams(min(wanted, GROUP // COALESCED), gap=COALESCED)
    return Teams(min(wanted if isinstance(length, int) else max(wanted, COALESCED), GROUP))


def reduce(k: Context) -> Schedule:
    b, root = k.b, k.group.root
    reductions = [node for node in k.group.nodes if node.op is ops.REDUCE]
    shape, row_axes = reductions[0].inputs[0].shape, reductions[0].attrs["axes"]
    order = k.output.layout.order if root.rank == len(shape) else range(len(shape))
    axes = [axis for axis in order if shape[axis] != 1]
    within, outer = ([a for a in axes if (a in row_axes) == side] for side in (True, False))
    length, rows = (product(shape[axis] for axis in some) for some in (within, outer))

    teams, thread = _teams(length, is_contiguous=axes[-1:] == within[-1:]), thread_of(b)
    member, number = teams.member_of(thread), k.task * teams.count + teams.team_of(thread)
    # A team that has no row repeats the last, since every thread must come to the exchanges.
    row = index_at(b.let("row", minimum(number, rows - 1), limit=rows), shape, outer)

    @contextmanager
    def elements(start: Dim, stop: Dim) -> Iterator[Index]:
        with b.range(stop, start=start + member, step=teams.size) as i:
            position = b.let("position", i, limit=length)
            yield as_index(len(shape), row | index_at(position, shape, within))

    totals: dict[Node, Value] = {}
    most = LONGEST_CHAIN * teams.size
    pieces = 1 if prove_at_most(length, most) else maximum(ceil_div(length, most), 0)
    for node in reductions:
        combine, identity = combiner_of(b, node)
        total = b.variable(identity)
        with b.range(pieces, name="piece") as piece:
            partial = b.variable(identity)
            with elements(piece * most, minimum((piece + 1) * most, length)) as index:
                partial.set(combine(partial.get(), k.elements(totals).at(node.inputs[0], index)))
            total.set(combine(total.get(), partial.get()))
        totals[node] = teams.total(total.get(), combine, thread, k.target.wave)

    with b.when(b.below(number, rows)):
        if root.shape == reductions[0].shape:
            with b.when(b.below(member, 1)):
                k.store(as_index(len(shape), row), totals)
        else:
            with elements(0, length) as index:
                k.store(index, totals)
    return Schedule(ceil_div(rows, teams.count))
