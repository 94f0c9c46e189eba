"""Decides where each stored tensor lives: among the weights, or in the run's workspace.

Sizes are symbolic, so the workspace is a row of slots. Tensors that are never alive together share
a slot, which is as large as the largest of them turns out to be.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce

from tensorkiln import ops
from tensorkiln.abi import SPACING, THREADS
from tensorkiln.graph import FusedGraph, Node
from tensorkiln.kernels.lowering import Launch
from tensorkiln.symbolic import Dim, hint, maximum, product, round_up
from tensorkiln.targets import CACHE_LINE

FAULT_RECORD_BYTES = 8 * SPACING


@dataclass(frozen=True)
class MemoryPlan:
    """The workspace holds the fault record, then each thread's scratch, then the slots."""

    weight_offsets: dict[Node, int]
    weight_bytes: int
    scratch_bytes: Dim
    slot_of: dict[Node, int]
    slot_bytes: list[Dim]

    @property
    def slots_start(self) -> Dim:
        return FAULT_RECORD_BYTES + THREADS * self.scratch_bytes

    @property
    def workspace_bytes(self) -> Dim:
        return self.slots_start + sum(self.slot_bytes)


def plan_memory(fused: FusedGraph, launches: Sequence[Launch]) -> MemoryPlan:
    def bytes_of(node: Node) -> Dim:
        count = product(fused.layouts[node].stored_shape(node.shape))
        return round_up(count * node.dtype.itemsize, CACHE_LINE)

    weight_offsets, weight_bytes = {}, 0
    for group in fused.groups:  # in the order of use, so that a run streams through them
        for node in group.inputs:
            if node.op is ops.CONSTANT and node not in weight_offsets:
                weight_offsets[node] = weight_bytes
                weight_bytes += hint(bytes_of(node))

    last_reader = {node: group for group in fused.groups for node in group.inputs}
    outputs = set(fused.outputs.values())
    slots: list[list[Dim]] = []
    slot_of: dict[Node, int] = {}
    free: list[int] = []
    for group in fused.groups:
        if group.root not in outputs:
            slot_of[group.root] = _take_slot(slots, free, bytes_of(group.root))
        free += [slot_of[x] for x in group.inputs if x in slot_of and last_reader[x] is group]

    scratch = _largest(launch.size(launch.kernel.scratch_bytes) for launch in launches)
    # Neighbouring threads' scratch mustn't share the pair of cache lines that a core fetches.
    scratch += 2 * CACHE_LINE
    return MemoryPlan(weight_offsets, weight_bytes, scratch, slot_of, list(map(_largest, slots)))


def _take_slot(slots: list[list[Dim]], free: list[int], size: Dim) -> int:
    """Prefer the slot that was freed last, which is still cached, unless it would have to grow."""

    def growth(slot: int) -> int:
        return 0 if size in slots[slot] else max(hint(size) - max(map(hint, slots[slot])), 0)

    if not free:
        free.append(len(slots))
        slots.append([size])
    slot = min(reversed(free), key=growth)
    free.remove(slot)
    if size not in slots[slot]:
        slots[slot].append(size)
    return slot


def _largest(sizes: Iterable[Dim]) -> Dim:
    nothing: Dim = 0
    return reduce(maximum, sorted(dict.fromkeys(sizes), key=hint, reverse=True) or [nothing])
