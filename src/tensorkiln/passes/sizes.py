"""Gives each size one name.

Exporters call one size by several: `past_0` and `past_1`, say, or `min(length, 512)` and `length`.
Where a run is required to make two sizes equal, the compiler may use either for both.
"""

from collections.abc import Sequence
from dataclasses import replace

from tensorkiln.graph import Graph, Node, map_dims, symbols_in
from tensorkiln.symbolic import Atom, Call, Dim, Expr, Symbol, bounds, substitute


def unify_sizes(graph: Graph) -> Graph:
    declared = symbols_in(tuple(port.shape for port in graph.inputs))
    known: dict[Atom, Dim] = {}
    for condition in graph.requirements:
        if condition.relation == "==":
            solved = _solve(substitute(condition.left - condition.right, known), declared)
            known = {atom: substitute(size, solved) for atom, size in known.items()} | solved
    if not known:
        return graph
    renamed: dict[Node, Node] = {}
    for node in graph.nodes:
        inputs = tuple(renamed[operand] for operand in node.inputs)
        attrs = map_dims(node.attrs, lambda size: substitute(size, known))
        renamed[node] = node.op(*inputs, **attrs)
        renamed[node].origin = node.origin
    return replace(graph, outputs={name: renamed[node] for name, node in graph.outputs.items()})


def _solve(zero: Dim, declared: Sequence[Symbol]) -> dict[Atom, Dim]:
    """Express one atom of `zero == 0` in the others: a function if possible, else a late symbol."""
    if not isinstance(zero, Expr):
        return {}
    alone = [(m[0], sign) for m, sign in zero.sorted_terms() if len(m) == 1 and abs(sign) == 1]
    alone.sort(key=lambda t: -declared.index(t[0]) if t[0] in declared else -len(declared))
    for atom, sign in alone:
        value = atom - sign * zero
        stays_natural = bounds(value)[0] >= min(0, atom.bounds[0])
        if stays_natural and not _mentions(value, atom):
            return {atom: value}
    return {}


def _mentions(dim: Dim, atom: Atom) -> bool:
    if isinstance(dim, int):
        return False
    return any(
        other is atom
        or (isinstance(other, Call) and any(_mentions(x, atom) for x in (other.left, other.right)))
        for monomial in dim.terms
        for other in monomial
    )
