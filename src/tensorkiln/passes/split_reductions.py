"""Lets many threads work on a reduction of a whole tensor, which has only one row."""

from tensorkiln import ops
from tensorkiln.graph import Graph, Node
from tensorkiln.passes.rewriting import Declined, rewrite
from tensorkiln.symbolic import hint, product, prove_at_most

MIN_ELEMENTS = 1 << 16
PIECES = range(8192, 127, -1)  # the lengths that a first stage may have, best first


def split_whole_reductions(graph: Graph) -> Graph:
    wholes = (x for x in graph.nodes if x.op is ops.REDUCE and len(x.attrs["axes"]) == x.rank)
    stages = {node: in_two_stages(node) for node in wholes}
    replacements = {old: new for old, new in stages.items() if isinstance(new, Node)}
    return rewrite(graph, replacements=replacements) if replacements else graph


def in_two_stages(node: Node) -> Node | Declined:
    """The pieces depend only on the shape, and so the result doesn't on the threads."""
    (x,), combine = node.inputs, node.attrs["combine"]
    if prove_at_most(x.size, MIN_ELEMENTS):
        return Declined("it is small")
    *outer, length = x.shape
    if isinstance(length, int) and length > PIECES[0]:
        piece = next((n for n in PIECES if length % n == 0), PIECES[0])
        spare = [(0, 0)] * len(outer) + [(0, -length % piece)]
        x = ops.reshape(
            ops.pad(x, spare, ops.identity_of(combine, x.dtype)),
            (*outer, -(-length // piece), piece),
        )
    first = x.rank - 1
    while first > 0 and hint(product(x.shape[first:])) < PIECES[-1]:
        first -= 1
    if product(x.shape[:first]) == 1:
        return Declined("it is one row, whose length isn't known")
    partial = ops.reduce(x, combine, range(first, x.rank))
    return ops.reshape(ops.reduce(partial, combine, range(first)), node.shape)
