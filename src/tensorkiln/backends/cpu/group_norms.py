"""Works out group norms in the shape of their images, whose channels may then stay last.

A group norm is spelled on a reshape that merges some channels with all their pixels. No layout that
keeps channels last has that shape, so every access through it would be a gather.
"""

from tensorkiln import ops
from tensorkiln.graph import Graph, Node
from tensorkiln.passes import simplify
from tensorkiln.passes.rewriting import rewrite
from tensorkiln.symbolic import Shape, hint


def ungroup_norms(graph: Graph) -> Graph:
    if not any(node.op.kind == "window" for node in graph.nodes):
        return graph
    images: dict[Node, Node] = {}  # each node of (batch, groups, the rest), ungrouped
    totals: dict[Node, Node] = {}
    for node in graph.nodes:
        source = next((images[x] for x in node.inputs if x in images), None)
        if _merges_channels(node) and any(map(_totals_groups, graph.users[node])):
            images[node] = node.inputs[0]
        elif source and _totals_groups(node):
            totals[node] = _total_by_stages(source, node)
        elif source and node.op.kind == "elementwise":
            operands = [images.get(x) or _by_channel(x, source.shape) for x in node.inputs]
            if all(x and x.shape == source.shape for x in operands):
                images[node] = node.with_inputs(list(filter(None, operands)))
    if not totals:
        return graph
    regrouped = {x: ops.reshape(y, x.shape) for x, y in images.items() if x.op is not ops.RESHAPE}
    return simplify(rewrite(graph, replacements=regrouped | totals))


def _merges_channels(node: Node) -> bool:
    if node.op is not ops.RESHAPE or node.rank != 3 or node.inputs[0].rank < 3:
        return False
    (batch, groups, _), (images, channels, *_) = node.shape, node.inputs[0].shape
    are_fixed = isinstance(groups, int) and isinstance(channels, int) and 0 < groups < channels
    return are_fixed and batch == images and channels % groups == 0


def _totals_groups(node: Node) -> bool:
    return node.op is ops.REDUCE and node.attrs["axes"] == (2,)


def _total_by_stages(image: Node, total: Node) -> Node:
    """Rows come first, which gives every thread some."""
    combine, (batch, groups, _) = total.attrs["combine"], total.shape
    rows = ops.reduce(image, combine, [image.rank - 1])
    channels = ops.reduce(rows, combine, range(2, image.rank - 1))
    members = ops.reshape(channels, (batch, groups, image.shape[1] // groups))
    return ops.reduce(members, combine, [2])


def _by_channel(x: Node, shape: Shape) -> Node | None:
    """A value for each group, spread over an image."""
    if x.op is not ops.BROADCAST or (small := x.inputs[0]).shape[2] != 1:
        return None
    if small.shape[1] not in (1, x.shape[1]):  # only a run tells whether it stretches
        return None
    if small.shape[1] != 1:
        small = ops.repeat(small, 1, hint(shape[1] // x.shape[1]))
    return ops.broadcast_to(ops.reshape(small, (*small.shape[:2], *[1] * (len(shape) - 2))), shape)
