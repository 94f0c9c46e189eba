"""Merges products of one left operand, such as QKV or gate and up, into one launch.

The threads then wait for each other once, and share out all the columns. Each product keeps its own
kernel and weights, so each keeps its epilogue, and no result changes.
"""

from dataclasses import replace

from tensorkiln import ops
from tensorkiln.backends.cpu.operators import QUANTIZED_MATMUL
from tensorkiln.backends.cpu.register_tiles import Tiling
from tensorkiln.graph import FusedGraph, Group, Node
from tensorkiln.symbolic import symbols_of
from tensorkiln.targets import Target

MAX_MERGED = 8  # all of their results are alive at once
MAX_REACH = 16  # groups that one may be moved ahead of


def merge_products(fused: FusedGraph, target: Target) -> FusedGraph:
    outputs = set(map(fused.owner_of, fused.outputs.values()))

    def is_movable(group: Group) -> bool:
        """An output may be written over an input, which those before it still read."""
        return group.is_kernel and fused.owner_of(group.root) not in outputs

    def left_of(group: Group) -> Node | None:
        anchor = group.anchor
        if anchor and anchor.op in (ops.MATMUL, QUANTIZED_MATMUL) and anchor.size != 0:
            return fused.buffer_of(anchor.inputs[0]) if is_movable(group) else None
        return None

    groups, merged, start = list(fused.groups), set(), 0
    while start < len(groups):
        left, stop = left_of(groups[start]), start + 1
        for place in range(stop, min(stop + MAX_REACH, len(groups))) if left else ():
            if not (group := groups[place]).is_kernel or stop - start == MAX_MERGED:
                break
            if left_of(group) is not left:
                continue
            members, between = groups[start:stop], groups[stop:place]
            # What it needs from between, such as its scales, goes ahead of them all.
            ahead: list[Group] = []
            for other in reversed(between):
                if _clash(fused, other, [*ahead, group]):
                    ahead.insert(0, other)
            awaited = [x for x in members if _clash(fused, x, [group])]
            is_free = all(is_movable(x) and not _clash(fused, x, members) for x in ahead)
            if is_free and all(
                x is members[-1] and _goes_in_step(fused, x, group, target) for x in awaited
            ):
                behind = [x for x in between if x not in ahead]
                groups[start : place + 1] = [*ahead, *members, group, *behind]
                start, stop = start + len(ahead), stop + len(ahead) + 1
                merged.add(group)
        start = stop
    return replace(fused, groups=tuple(groups), merged=frozenset(merged))


def _clash(fused: FusedGraph, group: Group, others: list[Group]) -> bool:
    """Whether it writes memory that one of them uses, or the reverse."""
    return any(
        fused.owner_of(writer.root) in map(fused.owner_of, (*user.inputs, user.root))
        for other in others
        for writer, user in ((group, other), (other, group))
    )


def _goes_in_step(fused: FusedGraph, first: Group, second: Group, target: Target) -> bool:
    """Whether each task of the second needs only what the same task of the first has made."""
    one, other = first.anchor, second.anchor
    assert one and other
    memory = fused.owner_of(first.root)
    return (
        [x.shape for x in (one, *one.inputs)] == [x.shape for x in (other, *other.inputs)]
        # Blocks suit the likely size of a matrix, and a reused kernel may have been for another.
        and not symbols_of(*one.inputs[1].shape[-2:])
        and Tiling.of(one, target) == Tiling.of(other, target)
        and _keeps_places(first)
        and _keeps_places(second)
        and [x for x in second.inputs if fused.owner_of(x) is memory] == [first.root]
        and first.root in second.aligned_inputs
        and fused.aliases.get(second.root, first.root) is first.root
    )


def _keeps_places(group: Group) -> bool:
    """Whether each sum ends up at its own index, through no view."""
    after = {group.anchor}
    for node in group.nodes:
        if not after.isdisjoint(node.inputs):
            if node.op.kind != "elementwise":
                return False
            after.add(node)
    return True
