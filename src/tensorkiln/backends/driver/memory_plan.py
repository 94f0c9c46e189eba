"""Decides where each stored tensor lives: among the weights, or in a slot.

Tensors that are never alive together share a slot. A slot whose size follows from the inputs'
shapes is part of the run's workspace, and is as large as the largest of its tensors. Any other is
*growable*: the driver enlarges it when it finds that a tensor doesn't fit.
"""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

from tensorkiln import ops
from tensorkiln.abi import HEADER_BYTES, THREADS
from tensorkiln.backends.kernels.kernel_cache import Launch
from tensorkiln.graph import FusedGraph, Group, Layout, Node, bodies_of
from tensorkiln.graph.layout import memory_key
from tensorkiln.symbolic import Dim, hint, maximum, product, round_up, symbols_of
from tensorkiln.targets import CACHE_LINE

# Neighbouring threads' scratch mustn't share the pair of cache lines that a core fetches.
SCRATCH_GAP = 2 * CACHE_LINE


class Slot(NamedTuple):
    number: int
    is_growable: bool


class Weight(NamedTuple):
    node: Node
    layout: Layout
    offset: int


@dataclass
class MemoryPlan:
    """The workspace holds its head, then each thread's scratch, then the slots.

    Outputs have no slot here, since whoever runs a graph says where they go.
    """

    weights: list[Weight] = field(default_factory=list)
    weight_offsets: dict[Node, int] = field(default_factory=dict)
    weight_bytes: int = 0
    slot_of: dict[Node, Slot] = field(default_factory=dict)
    slot_bytes: list[Dim] = field(default_factory=list)
    growable_count: int = 0
    scratch_bytes: Dim = 0
    needs_growable_scratch: set[Group] = field(default_factory=set)

    @property
    def slots_start(self) -> Dim:
        return HEADER_BYTES + THREADS * self.scratch_bytes

    @property
    def workspace_bytes(self) -> Dim:
        return self.slots_start + sum(self.slot_bytes)

    def new_growables(self, count: int = 1) -> int:
        """The number of the first of some growable slots that nothing else uses."""
        self.growable_count += count
        return self.growable_count - count


def bytes_of(node: Node, layout: Layout) -> Dim:
    return product(layout.stored_shape(node.shape)) * (layout.dtype or node.dtype).itemsize


def plan_memory(fused: FusedGraph, launches: Mapping[Group, Launch]) -> MemoryPlan:
    plan = MemoryPlan()
    _place_weights(plan, fused)
    _Slots(plan, fused).assign(fused, is_body=False)
    given = {THREADS, *fused.graph.input_symbols}
    fixed = []
    for graph in fused.walk():
        for group in filter(launches.__contains__, graph.groups):
            size = launches[group].scratch_bytes
            # A body's sizes mean nothing until its requirements have been checked.
            if symbols_of(size) <= (given if graph is fused else set()):
                fixed.append(size)
            else:
                plan.needs_growable_scratch.add(group)
    plan.scratch_bytes = _largest(fixed) + SCRATCH_GAP
    return plan


def _place_weights(plan: MemoryPlan, fused: FusedGraph) -> None:
    """In the order of use, so that a run streams through them."""
    placed: dict[Hashable, int] = {}
    for graph in fused.walk():
        for node in (x for group in graph.groups for x in group.inputs if x.op is ops.CONSTANT):
            layout = graph.layouts[node]
            if (key := _packing_key(node, layout)) not in placed:
                placed[key] = plan.weight_bytes
                plan.weights.append(Weight(node, layout, plan.weight_bytes))
                plan.weight_bytes += hint(round_up(bytes_of(node, layout), CACHE_LINE))
            plan.weight_offsets[node] = placed[key]


def _packing_key(weight: Node, layout: Layout) -> Hashable:
    """Equal for weights that are packed into the same bytes, such as a matrix and its transpose."""
    value = weight.attrs["value"]
    if layout.order[:1] > layout.order[-1:]:
        value, layout = value.T, layout.transposed()
    cast = None if layout.dtype in (None, weight.dtype) else (weight.dtype, layout.dtype)
    return memory_key(value), layout.order, layout.panels, cast


class _Slots:
    def __init__(self, plan: MemoryPlan, model: FusedGraph) -> None:
        self._plan, self._given = plan, set(model.graph.input_symbols)
        self._sizes: list[list[Dim]] = []
        self._free: list[Slot] = []

    def assign(self, fused: FusedGraph, *, is_body: bool) -> None:
        read = {group: dict.fromkeys(map(fused.owner_of, group.inputs)) for group in fused.groups}
        last_reader = {node: group for group in fused.groups for node in read[group]}
        outputs, slot_of = set(map(fused.owner_of, fused.outputs.values())), self._plan.slot_of
        dying: list[Node] = []
        for group in fused.groups:
            if group not in fused.merged:  # or it runs while they are still being read
                self._free += [slot_of[x] for x in dying]
                dying = []
            root, layout = group.root, fused.layouts[group.root]
            dying += [x for x in read[group] if last_reader[x] is group and x in slot_of]
            is_written = group.is_kernel or root.op is ops.HOST_CALL
            if is_written and root not in outputs and root not in fused.aliases:
                size = round_up(bytes_of(root, layout), CACHE_LINE)
                if is_body or not symbols_of(size) <= self._given:
                    slot_of[root] = self._take_growable()
                else:
                    slot_of[root] = self._take(size)
            for body in bodies_of(root):
                self.assign(fused.bodies[body], is_body=True)
        self._free += [slot_of[x] for x in dying]
        if not is_body:
            self._plan.slot_bytes = list(map(_largest, self._sizes))

    def _take_growable(self) -> Slot:
        for slot in reversed(self._free):
            if slot.is_growable:
                self._free.remove(slot)
                return slot
        return Slot(self._plan.new_growables(), is_growable=True)

    def _take(self, size: Dim) -> Slot:
        """Prefer the slot freed last, which is still cached, unless it would have to grow."""

        def growth(slot: Slot) -> int:
            sizes = self._sizes[slot.number]
            return 0 if size in sizes else max(hint(size) - max(map(hint, sizes)), 0)

        slot = min((x for x in reversed(self._free) if not x.is_growable), key=growth, default=None)
        if slot is None:
            self._sizes.append([size])
            return Slot(len(self._sizes) - 1, is_growable=False)
        self._free.remove(slot)
        if size not in self._sizes[slot.number]:
            self._sizes[slot.number].append(size)
        return slot


def _largest(sizes: Iterable[Dim]) -> Dim:
    nothing: Dim = 0
    return reduce(maximum, sorted(dict.fromkeys(sizes), key=hint, reverse=True) or [nothing])
