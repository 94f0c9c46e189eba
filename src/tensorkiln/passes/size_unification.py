"""Gives each size one name.

Exporters call one size by several: `past_0` and `past_1`, say, or `min(length, 512)` and `length`.
Where a run is required to make two sizes equal, the compiler may use either for both.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache

from tensorkiln import ops, symbolic
from tensorkiln.errors import ModelError
from tensorkiln.graph import Graph, Node, map_dims, rebuild
from tensorkiln.symbolic import Atom, Call, Derived, Dim, Expr, Substitution, Symbol, symbols_of


def unify_sizes(graph: Graph) -> Graph:
    given = graph.input_symbols
    ages = {symbol: n / len(given) for n, symbol in enumerate(given)}
    ages |= {s: n for n, node in enumerate(graph.definitions, 1) for s in node.defines}
    known: dict[Atom, Dim] = {}
    users: dict[Symbol, set[Atom]] = defaultdict(set)  # the known atoms whose values mention each
    for difference in _differences(graph):
        solved = _solve(symbolic.substitute(difference, known), ages)
        for atom in {x for symbol in symbols_of(*solved) for x in users[symbol]}.union(solved):
            known[atom] = symbolic.substitute(known.get(atom, atom), solved)
            for symbol in symbols_of(known[atom]):
                users[symbol].add(atom)
    if not known:
        return graph
    try:
        return _renamed(graph, known)
    except ModelError:
        return graph  # no run can meet the requirements, and each will be told which it fails


def _differences(graph: Graph) -> Iterator[Dim]:
    """Expressions that are zero in every run that succeeds."""
    first: dict[Node, Node] = {}
    for node in graph.definitions:
        if node.op is ops.MEASURE:
            twin = first.setdefault(node.inputs[0], node)
            yield from (a - b for a, b in zip(node.defines, twin.defines, strict=True))
    yield from (need.left - need.right for need in graph.requirements if need.relation == "==")


def _renamed(graph: Graph, known: Mapping[Atom, Dim]) -> Graph:
    rename = cache(Substitution(known))

    def renamed(node: Node, operands: list[Node]) -> Node:
        sizes: list[Expr] = []
        map_dims(node.attrs, sizes.append)
        is_same = node.defines or all(rename(size) == size for size in sizes)
        return node.with_inputs(operands, **({} if is_same else map_dims(node.attrs, rename)))

    return graph.with_nodes(rebuild(graph.nodes, renamed))


def _solve(zero: Dim, ages: Mapping[Symbol, float]) -> dict[Atom, Dim]:
    """Express one atom of `zero == 0` in the others: a function if possible, else a late symbol.

    Ages below 1 belong to the inputs. No size may come to depend on one that is set after it.
    """
    if not isinstance(zero, Expr):
        return {}

    def age(dim: Dim) -> float:
        return max((ages.get(symbol, 0) for symbol in symbols_of(dim)), default=0)

    alone = [(m[0], sign) for m, sign in zero.sorted_terms() if len(m) == 1 and abs(sign) == 1]
    for atom, sign in sorted(alone, key=lambda t: (isinstance(t[0], Symbol), -age(t[0]))):
        value = atom - sign * zero
        stays_natural = symbolic.bounds(value)[0] >= min(0, atom.bounds[0])
        if stays_natural and int(age(value)) <= age(atom) and not _mentions(value, atom):
            return {atom: value}
    return {}


def _mentions(dim: Dim, atom: Atom) -> bool:
    if isinstance(dim, int):
        return False
    return any(
        other is atom
        or (isinstance(other, Derived) and atom.symbols <= other.symbols)
        or (isinstance(other, Call) and any(_mentions(x, atom) for x in (other.left, other.right)))
        for monomial in dim.terms
        for other in monomial
    )
