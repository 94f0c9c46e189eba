"""Decides which tensors are written over the memory of an earlier one, and orders groups to suit.

A scatter, or a user's kernel, updates a copy of its operand. Where the operand's other readers can
go first, the copy is dropped. A caller may also ask for an output to end up in an input's memory.
"""

import heapq
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from tensorkiln import ops
from tensorkiln.backends.scheduling.axis_orders import is_alias, order_before
from tensorkiln.graph import FusedGraph, Group, Layout, Node


def write_in_place(fused: FusedGraph, overwrites: Mapping[str, str]) -> FusedGraph:
    """`overwrites` gives, for some outputs, the input of the same type that each is to replace."""
    updates = [group for group in fused.groups if group.root.op.kind == "update"]
    if not updates and not overwrites:
        return fused
    plan = _Plan(fused)
    for group in updates:
        copy = plan.aliases[group.root] = group.root.inputs[0]
        source = plan.copied_by(copy)
        if source in plan.makers and plan.makers[source].is_kernel:
            plan.drop_copy(copy, source)
    inputs = {x.attrs["name"]: x for x in fused.graph.nodes if x.op is ops.INPUT}
    for port in fused.graph.inputs:
        inputs.setdefault(port.name, ops.graph_input(port.name, port.dtype, port.shape))
    for output, name in overwrites.items():
        plan.overwrite(output, inputs[name])
    return plan.finished()


class _Plan:
    def __init__(self, fused: FusedGraph) -> None:
        self.fused, self.layouts, self.outputs = fused, dict(fused.layouts), dict(fused.outputs)
        self.makers = {group.root: group for group in fused.groups}
        self.aliases: dict[Node, Node] = {}
        self._dropped: set[Node] = set()
        self._last: list[Group] = []
        # Groups go by their roots. Each waits for its operands, and for the sizes measured so far.
        self._readers: dict[Node, list[Node]] = defaultdict(list)
        self._waits: dict[Node, set[Node]] = {}
        measured: tuple[Node, ...] = ()
        for group in fused.groups:
            self._waits[group.root] = {*filter(self.makers.__contains__, group.inputs), *measured}
            measured = (group.root,) if group.root.defines else measured
            for operand in group.inputs:
                self._readers[operand].append(group.root)
        for group in fused.groups:
            if group.root.op.kind == "update":
                self._waits[group.root.inputs[0]] |= self._waits[group.root] - {
                    group.root.inputs[0]
                }

    def copied_by(self, copy: Node) -> Node | None:
        """The tensor in memory, if there is one, whose bytes a copy only repeats."""
        if copy.op is not ops.COPY:
            return None
        order, node = self.layouts[copy].order, copy.inputs[0]
        while node not in self.layouts:
            if not is_alias(node) or (before := order_before(node, order)) is None:
                return None
            order, node = before, node.inputs[0]
        layout = self.layouts[node]
        return node if not layout.room and layout.agrees_with(Layout(order), node.shape) else None

    def drop_copy(self, copy: Node, source: Node) -> bool:
        is_dropped = source not in self.outputs.values() and self._take_over(copy, source)
        if is_dropped:
            self._dropped.add(copy)
        return is_dropped

    def overwrite(self, output: str, target: Node) -> None:
        self.layouts.setdefault(target, Layout.row_major(target.rank))
        last = first = self.outputs[output]
        while first in self.aliases:
            first = self.aliases[first]
        if self.copied_by(first) is target:
            is_in_place = self.drop_copy(first, target)
        else:
            is_in_place = self._may_replace(first, target) and self._take_over(first, target)
        if not is_in_place:
            copy = self.outputs[output] = ops.COPY(last)
            self.layouts[copy], self.aliases[copy] = self.layouts[last], target
            self._last.append(Group((last,), (copy,), None))

    def _may_replace(self, node: Node, target: Node) -> bool:
        """A kernel that may meet a bad index would leave its target half written."""
        group = self.makers[node]
        if not group.is_kernel or any(x.op is ops.GATHER for x in group.nodes):
            return False
        is_alike = (node.shape, self.layouts[node]) == (target.shape, self.layouts[target])
        return target not in group.inputs or (is_alike and target in group.aligned_inputs)

    def _take_over(self, node: Node, source: Node) -> bool:
        """Has every other reader of `source` go first, unless one of them has to go later."""
        readers = set(self._readers[source]) - {node}
        # What the driver does with a tensor, such as a branch's passing it on, may outlast it.
        if not all(self.makers[reader].is_kernel for reader in readers):
            return False
        seen, pending = set(readers), list(readers)
        while pending:
            waits = self._waits[pending.pop()] - seen
            seen |= waits
            pending += waits
        if node in seen:
            return False
        self._waits[node] |= readers
        self.aliases[node] = source
        return True

    def finished(self) -> FusedGraph:
        """Inputs are overwritten as late as can be, so that a run that fails leaves them whole."""
        ranks = {
            root: (root in self.aliases and self.aliases[root].op is ops.INPUT, number)
            for number, root in enumerate(self.makers)
        }
        followers = defaultdict(list)
        for root, waits in self._waits.items():
            for earlier in waits:
                followers[earlier].append(root)
        ready = sorted(ranks[root] for root, waits in self._waits.items() if not waits)
        groups = []
        while ready:
            group = self.fused.groups[heapq.heappop(ready)[1]]
            groups += [group] * (group.root not in self._dropped)
            for root in followers[group.root]:
                self._waits[root].remove(group.root)
                if not self._waits[root]:
                    heapq.heappush(ready, ranks[root])
        return replace(
            self.fused,
            groups=(*groups, *self._last),
            layouts=self.layouts,
            outputs=self.outputs,
            aliases=self.aliases,
        )
