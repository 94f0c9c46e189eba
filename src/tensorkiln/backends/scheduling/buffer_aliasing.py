"""Decides which tensors take the memory of an earlier one, and orders the groups to suit.

This is the one way in which anything is updated in place: a scatter's operand, a residual, a loop's
state, a traced function's argument, a key/value cache. A node may take a tensor's memory once every
other reader of that tensor has gone before it.
"""

import heapq
from collections import defaultdict
from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace

from tensorkiln import dtypes, ops
from tensorkiln.abi import Alias
from tensorkiln.backends.scheduling.axis_orders import is_alias, order_before
from tensorkiln.graph import FusedGraph, Graph, Group, Layout, Node
from tensorkiln.graph.layout import Capacity
from tensorkiln.symbolic import Dim, minimum, symbols_of


@dataclass(frozen=True)
class WantedAliases:
    """Each mapping gives, for some outputs, the input whose memory it is to have."""

    required: Mapping[str, str] = field(default_factory=dict)  # even if that takes a copy
    carried: Mapping[str, str] = field(default_factory=dict)  # wherever that saves one
    model: Graph | None = None  # as it was given. A caller may share the buffers of its updates


def alias_buffers(
    fused: FusedGraph, wanted: WantedAliases, addressed: Set[Node], has_capacities: bool
) -> FusedGraph:
    """Templates that know layouts' capacities skip what a shared buffer already holds."""
    plan = _Plan(fused)
    for group in (group for group in fused.groups if group.root.op.kind == "update"):
        copy = plan.aliases[group.root] = group.root.inputs[0]
        source = plan.copied_by(copy)
        if source in plan.makers and plan.makers[source].is_kernel:
            plan.drop_copy(copy, source)
    inputs = {x.attrs["name"]: x for x in fused.graph.nodes if x.op is ops.INPUT}
    for port in fused.graph.inputs:
        inputs.setdefault(port.name, ops.graph_input(port.name, port.dtype, port.shape))

    aliases = {y: Alias(x, y, is_required=True) for y, x in wanted.required.items()}
    for output, name in wanted.required.items():
        if not plan.overwrite(output, inputs[name]):
            plan.copy_last(output, inputs[name])
    for output, name in wanted.carried.items():
        if fused.graph.outputs[output].type == inputs[name].type:
            plan.overwrite(output, inputs[name])
    if wanted.model and not aliases:
        # Passes may have made an update plain to see, or else have hidden it.
        candidates = _updates_in(wanted.model) | _updates_in(fused.graph)
        given = set(fused.graph.input_symbols)
        # Code is made for one update of each input: its namesake, or else one that makes it grow.
        order = sorted(candidates.items(), key=lambda x: (x[0] != x[1][0], x[1][1] is None))
        taken: set[str] = set()
        for output, (name, axis) in order:
            is_late = not symbols_of(*fused.graph.outputs[output].shape) <= given
            alias = Alias(name, output, axis, is_native=False, is_late=is_late)
            if name not in taken and plan.offer(alias, inputs[name], addressed, has_capacities):
                alias = replace(alias, is_native=True)
                taken.add(name)
            aliases[output] = alias
    return _with_reused_operands(replace(plan.finished(), output_aliases=tuple(aliases.values())))


def _updates_in(graph: Graph) -> dict[str, tuple[str, int | None]]:
    """For each output that updates an input, that input and any axis along which it grows.

    An output with the name and the type of an input is taken to be its update.
    """
    ports, found = {port.name: port for port in graph.inputs}, {}
    for name, output in graph.outputs.items():
        node, axis, is_update = _behind_copies(output), None, False
        while node.op.kind == "update":
            node, is_update = _behind_copies(node.inputs[0]), True
        while node.op in (ops.CONCAT, ops.MAY_ALIAS) and axis in (None, node.attrs["axis"]):
            axis, is_update = node.attrs["axis"], True
            node = _behind_copies(node.inputs[node.op is ops.MAY_ALIAS])
        source = node.attrs["name"] if is_update and node.op is ops.INPUT else name
        if name in ports and ports[name].shape == output.shape:
            source, axis = name, None
        port = ports.get(source)
        if port and port.dtype == output.dtype != dtypes.string and len(port.shape) == output.rank:
            found[name] = source, axis
    return found


def _behind_copies(node: Node) -> Node:
    while node.op in (ops.COPY, ops.CAST, ops.REQUIRE, ops.RESHAPE):
        node = node.inputs[0]
    return node


def _with_reused_operands(fused: FusedGraph) -> FusedGraph:
    """A kernel writes over an operand that dies with it, which has just come into the cache."""
    aliases, owner_of = dict(fused.aliases), fused.owner_of
    last_readers = {owner_of(x): group for group in fused.groups for x in group.inputs}
    outputs = set(map(owner_of, fused.outputs.values()))
    temporaries = {group.root for group in fused.groups if group.is_kernel} - outputs
    for group in fused.groups:
        if (root := group.root) in temporaries and root not in aliases:
            owners = list(map(owner_of, group.inputs))
            for x in group.aligned_inputs:
                owner = owner_of(x)
                is_alike = (x.type, fused.layouts[x]) == (root.type, fused.layouts[root])
                is_free = (
                    owner in temporaries
                    and last_readers[owner] is group
                    and owners.count(owner) == 1
                )
                if is_alike and is_free:
                    aliases[root] = aliases.get(owner, owner)
                    break
    return replace(fused, aliases=aliases)


class _Plan:
    def __init__(self, fused: FusedGraph) -> None:
        self.fused, self.layouts, self.outputs = fused, dict(fused.layouts), dict(fused.outputs)
        self.makers = {group.root: group for group in fused.groups}
        self.aliases: dict[Node, Node] = {}
        self._dropped: set[Node] = set()
        self._last: list[Group] = []
        self._over_inputs: set[Node] = set()  # in the runs that ask for it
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
        return (
            node if not layout.capacity and layout.agrees_with(Layout(order), node.shape) else None
        )

    def drop_copy(self, copy: Node, source: Node, is_updated: bool = True) -> bool:
        """If nothing is written over the copy, the source's readers needn't go first."""
        if source in self.outputs.values() or (
            is_updated and not self._after_readers(copy, source)
        ):
            return False
        self.aliases[copy] = source
        self._dropped.add(copy)
        return True

    def _chain(self, output: str) -> list[Node]:
        """The nodes that have an output's memory in turn, from the last back."""
        chain = [self.outputs[output]]
        while chain[-1] in self.aliases:
            chain.append(self.aliases[chain[-1]])
        return chain

    def overwrite(self, output: str, target: Node) -> bool:
        self.layouts.setdefault(target, Layout.row_major(target.rank))
        *later, first = self._chain(output)
        if self.copied_by(first) is target:
            return self.drop_copy(first, target, is_updated=bool(later))
        if self._may_replace(first, target) and self._after_readers(first, target):
            self.aliases[first] = target
        return first in self.aliases

    def copy_last(self, output: str, target: Node) -> None:
        last = self.outputs[output]
        copy = self.outputs[output] = ops.COPY(last)
        self.layouts[copy], self.aliases[copy] = self.layouts[last], target
        self._last.append(Group((last,), (copy,), None))

    def offer(self, alias: Alias, target: Node, addressed: Set[Node], has_capacities: bool) -> bool:
        """Whether the same code can serve runs that share the two buffers and runs that don't."""
        *_, first = chain = self._chain(alias.output)
        is_shared, shape = minimum(alias.capacity, 1), self.fused.graph.outputs[alias.output].shape
        self.layouts.setdefault(target, Layout.row_major(target.rank))
        if alias.axis is None:
            if alias.is_late or shape != target.shape:
                return False
            is_copy = self.copied_by(first) is target
            if not (is_copy or self._may_replace(first, target)) or not self._after_readers(
                first, target
            ):
                return False
            if is_copy and first.rank and has_capacities:
                self._give_capacity(first, 0, 0, first.shape[0] * is_shared)
        else:
            start = first.inputs[0] if first.op is ops.COPY else first
            is_append = start.op is ops.CONCAT and start.inputs[0] is target
            if not (is_append or (start.op is ops.MAY_ALIAS and start.inputs[1] is target)):
                return False
            # Whatever reads a tensor by address, as a matmul does, counts on its having no gaps.
            may_have_gaps = has_capacities and addressed.isdisjoint((target, *chain))
            is_plain = all(x.shape == shape and x.op is not ops.LAUNCH for x in chain)
            if not (may_have_gaps and is_plain and self.makers[first].anchor is None):
                return False
            if len(chain) > 1 and not self._after_readers(first, target):
                return False
            for node in (target, *chain):
                kept = (target if is_append else start).shape[alias.axis] if node is first else 0
                self._give_capacity(node, alias.axis, alias.capacity, kept * is_shared)
        self._over_inputs.update(chain[-1:] if len(chain) > 1 or alias.axis is None else ())
        return True

    def _give_capacity(self, node: Node, axis: int, length: Dim, filled: Dim) -> None:
        self.layouts[node] = Layout(
            tuple(range(node.rank)), capacity=Capacity(axis, length, filled)
        )

    def _may_replace(self, node: Node, target: Node) -> bool:
        """A kernel that may meet a bad index would leave its target half written."""
        group = self.makers[node]
        if not group.is_kernel or any(x.op is ops.GATHER for x in group.nodes):
            return False
        is_alike = (node.shape, self.layouts[node]) == (target.shape, self.layouts[target])
        return target not in group.inputs or (is_alike and target in group.aligned_inputs)

    def _after_readers(self, node: Node, source: Node) -> bool:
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
        return True

    def finished(self) -> FusedGraph:
        """Inputs are overwritten as late as can be, so that a run that fails leaves them whole."""
        late = self._over_inputs | {
            x for x, source in self.aliases.items() if source.op is ops.INPUT
        }
        ranks = {root: (root in late, number) for number, root in enumerate(self.makers)}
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
