"""Recognises attention by its meaning: a product, a softmax of its rows, and another product.

Whatever happens to each score on the way, be it scaling, masking, capping or clearing NaNs, is kept
as a scalar function. No exporter's spelling has to be known. A last mask that can be proved to
be causal becomes the operator's own, so that kernels skip what it hides.
"""

import numpy as np

from tensorkiln import dtypes, ops
from tensorkiln.graph import Graph, Node, Region, rebuild
from tensorkiln.ops.evaluation import evaluate_region
from tensorkiln.ops.nn.attention import Visibility
from tensorkiln.passes.causal_masks import recover_visibility
from tensorkiln.passes.elementwise_chains import Chain, as_region, chain_from
from tensorkiln.passes.rewriting import Declined, rewrite
from tensorkiln.symbolic import product

MAX_DIVISOR = 2.0**12  # so that its reciprocal is a normal number in any float dtype


def recognize_attention(graph: Graph) -> Graph:
    replacements = {}
    outputs = set(graph.outputs.values())
    for node in graph.nodes:
        if node.op is ops.MATMUL:
            result = _attention_ending_in(node, graph.users, outputs)
            if isinstance(result, Node):
                replacements[node] = result
            else:
                result.report("recognize_attention", node)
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
    is_alone = product(first.shape[:-2]) == 1
    if not is_alone and (keys.rank != queries.rank or values.rank != weights.rank):
        return Declined("one matrix serves the whole batch, which a plain matmul does better")
    inside = {first, *before.links, softmax, *after.links}
    if inside & outputs or any(user not in inside for x in inside - {weights} for user in users[x]):
        return Declined("the scores are needed elsewhere too")
    if users[weights] != [last] or values in inside:
        return Declined("the weights are needed elsewhere too")
    if inside.intersection(before.extras + after.extras):
        return Declined("the scores are used again after the softmax")
    before, visibility = _without_causal_mask(before) if _keeps_zero(after) else (before, None)
    extras = list(dict.fromkeys(before.extras + after.extras))
    attention = ops.ATTENTION(
        queries,
        ops.reshape(keys, first.shape[:-2] + keys.shape[-2:]),
        ops.reshape(values, first.shape[:-2] + values.shape[-2:]),
        *(ops.reshape(extra, first.shape) for extra in extras),
        *(visibility.operands(first.shape) if visibility else ()),
        score=_without_divisions(as_region(before, extras)),
        weight=as_region(after, extras),
        **({"causal": visibility.causal, "window": visibility.window} if visibility else {}),
    )
    attention.add_origins([last, first, *before.links, softmax, *after.links])
    return ops.reshape(attention, last.shape)


def _keeps_zero(chain: Chain) -> bool:
    """Hidden keys may only be skipped if their weights are still 0 when they meet the values."""
    zero = np.zeros((), chain.start.dtype)
    return not chain.extras and bool(evaluate_region(as_region(chain, []), zero) == 0)


def _without_causal_mask(chain: Chain) -> tuple[Chain, Visibility | None]:
    links = list(chain.links)
    while links and links[-1].op is ops.RESHAPE:
        links.pop()
    scores = [x for x in links[-1].inputs if x is chain.start or x in links] if links else []
    if len(scores) == 1 and (visibility := recover_visibility(links[-1], scores[0])):
        return Chain(chain.start, links[:-1], scores[0]), visibility
    return chain, None


def _without_divisions(region: Region) -> Region:
    """Dividing takes as long as the rest of the softmax. A reciprocal costs a score half an ulp."""

    def multiplied(node: Node, operands: list[Node]) -> Node:
        is_division = node.op.name == "div" and dtypes.is_float(node.dtype)
        divisor = ops.uniform_value(node.inputs[1]) if is_division else None
        if divisor is not None and 1 / MAX_DIVISOR < abs(divisor) < MAX_DIVISOR:
            return operands[0] * (1 / float(divisor))
        return node.with_inputs(operands)

    return Region(region.parameters, rebuild(region.nodes, multiplied)[region.result])
