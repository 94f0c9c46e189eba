"""Joins a depthwise convolution to the one that feeds it, so that their link stays cached."""

from dataclasses import replace

from tensorkiln import dtypes, ops
from tensorkiln.backends.cpu.operators import CONV_DEPTHWISE
from tensorkiln.backends.scheduling.layout_assignment import LaidOut
from tensorkiln.graph import Graph, Node, rebuild
from tensorkiln.passes.elementwise_chains import Chain, as_region, chain_from
from tensorkiln.symbolic import hint, product
from tensorkiln.targets import Target


def fuse_conv_depthwise(laid_out: LaidOut, target: Target) -> LaidOut:
    graph = laid_out.graph
    links = {node: link for node in graph.nodes if (link := _link_to(node, graph, target))}
    if not links:
        return laid_out
    new: dict[Node, Node] = {}

    def fused(node: Node, operands: list[Node]) -> Node:
        if (link := links.get(node)) is None:
            return node.with_inputs(operands)
        extras = list(dict.fromkeys(link.extras))
        operands = [new[x] for x in (*link.start.inputs, node.inputs[1], *extras)]
        first, between = tuple(link.start.attrs.items()), as_region(link, extras)
        result = CONV_DEPTHWISE(*operands, first=first, between=between, **node.attrs)
        result.add_origins([node, link.start, *link.links])
        return result

    rebuild(graph.nodes, fused, new)
    return replace(
        laid_out,
        graph=graph.with_nodes(new),
        pinned={new.get(node, node): layout for node, layout in laid_out.pinned.items()},
        outputs={name: new[node] for name, node in laid_out.outputs.items()},
        addressed=frozenset(new.get(node, node) for node in laid_out.addressed),
    )


def _link_to(node: Node, graph: Graph, target: Target) -> Chain | None:
    if node.op is not ops.CONV or node.rank != 4 or not ops.is_channelwise(node):
        return None
    x = node.inputs[0]
    if node.dtype != dtypes.float32 or hint(product(x.shape[1:])) * 4 < target.l2_bytes // 4:
        return None
    link = chain_from(ops.CONV, x)
    if link is None or link.start.inputs[1].shape[0] != 1 or ops.is_channelwise(link.start):
        return None
    inside = {link.start, *link.links}
    is_private = all(user in inside or user is node for x in inside for user in graph.users[x])
    is_plain = all(x.op.kind == "elementwise" for x in link.links)
    are_spread = all(x.op is ops.BROADCAST for x in link.extras)
    is_output = not inside.isdisjoint(graph.outputs.values())
    return link if is_private and is_plain and are_spread and not is_output else None
