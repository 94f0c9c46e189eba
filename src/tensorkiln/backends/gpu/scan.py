"""The template for scans. Long rows go by reduce-then-scan, in three stages.

The first totals each piece, the second scans those totals, and the last scans each piece from the
total of those before it. No group waits for another, so the order of the sums is fixed.
"""

from collections.abc import Callable

from tensorkiln.backends.gpu.grid import GpuContext, only_if
from tensorkiln.backends.gpu.rows import Rows
from tensorkiln.backends.kernels.context import Schedule
from tensorkiln.backends.kernels.row_operations import combiner_of
from tensorkiln.loops import Value
from tensorkiln.symbolic import Dim

Store = Callable[[Dim, Value], None]


def scan(k: GpuContext) -> Schedule:
    b, node = k.b, k.anchor
    rows, (combine, identity) = Rows(k, node.shape, [node.attrs["axis"]]), combiner_of(b, node)

    def element(i: Dim) -> Value:
        return k.load(node.inputs[0], rows.index(i))

    def finish(i: Dim, value: Value) -> None:
        k.finish(rows.index(i), value)

    def sweep(
        start: Dim, stop: Dim, span: Dim, carry: Value, load: Callable[[Dim], Value], store: Store
    ) -> None:
        """All teams make the trips of a whole `span`, because they share its barriers."""
        running = b.variable(carry)
        with b.range(span, step=rows.teams.size) as offset:
            i = b.let("i", start + offset + rows.member)
            is_inside = rows.is_busy & b.below(i, stop)
            value = only_if(is_inside, lambda: load(i), identity)
            prefix, total = rows.teams.scan(value, combine, rows.thread, k.target.wave)
            with b.when(is_inside):
                store(i, combine(running.get(), prefix))
            running.set(combine(running.get(), total))

    carry = identity
    if rows.may_split:
        partials = rows.partials(node)

        def partial(piece: Dim) -> Value:
            return b.load(partials, rows.place(piece))

        def set_partial(piece: Dim, value: Value) -> None:
            b.store(partials, rows.place(piece), value)

        with b.when(rows.is_split & rows.is_stage(0)):
            total = rows.total(node, rows.start, rows.stop, element)
            with b.when(rows.is_leader):
                set_partial(rows.piece, total)
        with b.when(rows.is_stage(1)):
            sweep(0, rows.pieces, rows.pieces, identity, partial, set_partial)
        has_carry = rows.is_stage(2) & b.below(0, rows.piece)
        carry = only_if(has_carry, lambda: partial(rows.piece - 1), identity)
    with b.when(~rows.is_split | rows.is_stage(2)):
        sweep(rows.start, rows.stop, rows.piece_length, carry, element, finish)
    return rows.schedule(last_stage=2)
