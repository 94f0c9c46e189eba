"""Recognises attention by its meaning: a product, a softmax of its rows, and another product.

Whatever happens to each score on the way, be it scaling, masking, capping or clearing NaNs, is kept
as a scalar function. No exporter's spelling has to be known.
"""

from tensorkiln import dtypes, ops
from tensorkiln.graph import Graph, Node, Region
from tensorkiln.passes.elementwise_chains import as_region, chain_from
from tensorkiln.passes.rewriting import Declined, log, rewrite

LARGEST_DIVISOR = 2.0**12  # so that its reciprocal is a normal number in any float dtype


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
    after = chain_from(ops.SOFTMAX, weights)
    if after is None or after.start.attrs["axis"] != after.start.rank - 1:
        return Declined("its left operand is not a softmax of rows")
    softmax = after.start
    before = chain_from(ops.MATMUL, softmax.inputs[0])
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
        score=_without_divisions(as_region(before, extras)),
        weight=as_region(after, extras),
    )
    return ops.reshape(attention, last.shape)


def _without_divisions(region: Region) -> Region:
    """Dividing takes as long as the rest of the softmax. A reciprocal costs a score half an ulp."""
    new: dict[Node, Node] = {}
    for node in region.nodes:
        new[node] = node.with_inputs([new[x] for x in node.inputs])
        if node.op.name == "div" and dtypes.is_float(node.dtype):
            divisor = ops.uniform_value(node.inputs[1])
            if divisor is not None and 1 / LARGEST_DIVISOR < abs(divisor) < LARGEST_DIVISOR:
                new[node] = new[node.inputs[0]] * (1 / float(divisor))
    return Region(region.parameters, new[region.result])
