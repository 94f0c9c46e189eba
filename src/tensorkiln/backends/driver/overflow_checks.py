"""Finds the products of sizes that the driver must check, since it computes in 64 bits.

Proofs about sizes take them for unbounded integers, so one that wraps around could pass any test.
"""

from collections.abc import Iterator

from tensorkiln import ops
from tensorkiln.graph import Graph, map_dims
from tensorkiln.symbolic import Call, Derived, Dim, Expr, Shape, derived_behind, maximum, symbols_of

# A measured size has 48 bits, so a multiple up to this one is still countable.
MAX_SAFE_FACTOR = 16


def shapes_to_count(graph: Graph) -> dict[Shape, str]:
    """Each tensor's shape, and the factors of each product in any size, with what to call them."""
    sizes = [side for need in graph.requirements for side in (need.left, need.right)]
    shapes: dict[Shape, str] = {}
    for node in graph.nodes:
        shapes.setdefault(node.shape, node.origin or node.op.name)
        if node.op is not ops.DIMS:  # those are data, which may wrap
            map_dims((node.shape, node.attrs), sizes.append)
    derived: dict[Derived, None] = {}
    for size in dict.fromkeys(sizes):
        derived |= dict.fromkeys(derived_behind(size, derived.__contains__))
    for size in derived:
        shapes.setdefault((size,), "a tensor whose size comes from data")
    for size in dict.fromkeys([*sizes, *(x.formula for x in derived)]):
        for factors in _products_in(size):
            shapes.setdefault(factors, "a tensor whose size comes from data")
    return {shape: origin for shape, origin in shapes.items() if symbols_of(*shape)}


def _products_in(size: Dim) -> Iterator[Shape]:
    for atoms, factor in size.sorted_terms() if isinstance(size, Expr) else ():
        for call in (atom for atom in atoms if isinstance(atom, Call)):
            yield from _products_in(call.left)
            yield from _products_in(call.right)
        if len(atoms) > 1 or abs(factor) > MAX_SAFE_FACTOR:
            yield (*(maximum(atom, -atom) for atom in atoms), abs(factor))
