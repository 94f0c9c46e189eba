"""Works out products of two weights once, as when each layer projects a table of positions.

Folding leaves them alone, since they are heavy work. Here they run as generated code.
"""

from collections.abc import Callable

from tensorkiln import dtypes, ops
from tensorkiln.graph import Graph, Node
from tensorkiln.passes.rewriting import rewrite
from tensorkiln.runtime.host_target import host_target, why_not_runnable
from tensorkiln.runtime.image import Image
from tensorkiln.symbolic import hint
from tensorkiln.targets import Target

# For all of a model's products together. Fewer aren't worth a compile, and more take seconds.
MULTIPLY_ADDS = range(1 << 22, 1 << 36)


def precompute_products(
    graph: Graph, target: Target, compile_graph: Callable[[Graph, Target], Image]
) -> Graph:
    outputs = set(graph.outputs.values())
    products = [x for x in graph.nodes if _is_of_weights(x) and x not in outputs]
    if sum(hint(x.size * x.inputs[0].shape[-1]) for x in products) not in MULTIPLY_ADDS:
        return graph
    from tensorkiln.runtime.engine import Engine

    machine = target if target.kind == "cpu" and not why_not_runnable(target) else host_target()
    image = compile_graph(Graph.of([], {str(n): x for n, x in enumerate(products)}), machine)
    results = map(ops.constant, Engine(image, threads=1).run({}))
    return rewrite(graph, replacements=dict(zip(products, results, strict=True)))


def _is_of_weights(node: Node) -> bool:
    """As in folding, the result may be no larger than the operands together."""
    return (
        node.op is ops.MATMUL
        and node.dtype == dtypes.float32
        and all(x.op in (ops.CONSTANT, ops.DECODE) for x in node.inputs)
        and hint(node.size) <= sum(hint(x.size) for x in node.inputs)
    )
