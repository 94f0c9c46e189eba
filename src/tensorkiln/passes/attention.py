"""Recognises attention by its meaning: a product, a softmax of its rows, and another product.

Whatever happens to each score on the way, be it scaling, masking, capping or clearing NaNs, is kept
as a scalar function. No exporter's spelling has to be known, and none is approximated.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tensorkiln import ops
from tensorkiln.graph import Graph, Node, Op, Region, topological
from tensorkiln.passes.rewriting import Declined, log, rewrite

LONGEST_CHAIN = 32


class Chain(NamedTuple):
    """Nodes that make each element of `end` from the same element of `start`, and from extras."""

    start: Node
    links: list[Node]
    end: Node

    @property
    def extras(self) -> list[Node]:
        inside = {self.start, *self.links}
        operands = (operand for link in self.links for operand in link.inputs)
        return [x for x in operands if x not in inside and ops.uniform_value(x) is None]


def recognize_attention(graph: Graph) -> Graph:
    replacements = {}
    outputs = set(graph.outputs.values())
    for node in graph.nodes:
        if node.op is ops.MATMUL:
            result = _attention_ending_in(node, graph.users, outputs)
            if isinstance(result, Node):
                replacements[node] = result
            else:
                log.debug("no attention ends in %s: %s", node.origin, result.reason)
    return rewrite(graph, replacements=replacements) if replacements else graph


def _attention_ending_in(
    last: Node, users: dict[Node, list[Node]], outputs: set[Node]
) -> Node | Declined:
    weights, values = last.inputs
    after = _chain_from(ops.SOFTMAX, weights)
    if after is None or after.start.attrs["axis"] != after.start.rank - 1:
        return Declined("its left operand is not a softmax of rows")
    softmax = after.start
    before = _chain_from(ops.MATMUL, softmax.inputs[0])
    if before is None:
        return Declined("the softmax is not of a product")
    first = before.start
    queries, keys = first.inputs
    if keys.rank != queries.rank or values.rank != weights.rank:
        return Declined("one matrix serves the whole batch, which a plain matmul does better")
    inside = {first, *before.links, softmax, *after.links}
    if inside & outputs or any(user not in inside for x in inside - {weights} for user in users[x]):
        return Declined("the scores are needed elsewhere too")
    if users[weights] != [last] or values in inside:
        return Declined("the weights are needed elsewhere too")
    extras = list(dict.fromkeys(before.extras + after.extras))
    if inside.intersection(extras):
        return Declined("the scores are used again after the softmax")
    attention = ops.ATTENTION(
        queries,
        keys,
        ops.reshape(values, first.shape[:-2] + values.shape[-2:]),
        *(ops.reshape(extra, first.shape) for extra in extras),
        score=_as_region(before, extras),
        weight=_as_region(after, extras),
    )
    return ops.reshape(attention, last.shape)


def _is_link(node: Node) -> bool:
    """Reshapes may regroup the batch and the heads, as long as each matrix stays whole."""
    if node.op is ops.RESHAPE:
        return node.shape[-2:] == node.inputs[0].shape[-2:]
    return node.op.kind == "elementwise"


def _chain_from(op: Op, end: Node) -> Chain | None:
    """The chain to `end` from the nearest node of that operator."""
    seen = [end]
    for node in seen:
        if node.op is op and node.dtype == end.dtype:
            chain = {node: None}
            beyond = {operand for near in seen for operand in near.inputs}.difference(seen)
            for link in topological([end], known=beyond):
                if _is_link(link) and any(operand in chain for operand in link.inputs):
                    chain[link] = None
            return Chain(node, list(chain)[1:], end)
        if _is_link(node) and len(seen) < LONGEST_CHAIN:
            seen += [operand for operand in dict.fromkeys(node.inputs) if operand not in seen]
    return None


def _as_region(chain: Chain, extras: Sequence[Node]) -> Region:
    scalars = {node: ops.parameter(node.dtype) for node in (chain.start, *extras)}
    parameters = tuple(scalars.values())
    for link in chain.links:
        operands = [
            scalars[x] if x in scalars else ops.constant(ops.uniform_value(x), x.dtype)
            for x in link.inputs
        ]
        scalars[link] = operands[0] if link.op is ops.RESHAPE else link.op(*operands, **link.attrs)
    return Region(parameters, scalars[chain.end])
