"""Checks that a graph is well formed. A failure is a fault in a pass, not in the user's model."""

from collections.abc import Iterable

from tensorkiln.dtypes import carrier
from tensorkiln.graph.groups import FusedGraph
from tensorkiln.graph.node import Node, Region, symbols_in
from tensorkiln.graph.program import Graph, bodies_of
from tensorkiln.symbolic import Expr, Symbol, symbols_of, within_budget


def verify(graph: Graph, outer: Iterable[Symbol] = ()) -> None:
    """Raise `AssertionError` naming the first fault. A body is told the symbols set around it."""
    _check(
        len({port.name for port in graph.inputs}) == len(graph.inputs), "two inputs share a name"
    )
    declared = [size for port in graph.inputs for size in port.shape]
    known = {*outer, *(size for size in declared if isinstance(size, Symbol))}
    formulas = [size for size in declared if not isinstance(size, Symbol)]
    _check(symbols_of(*formulas).issubset(outer), "an input size is a formula")
    _verify_scope(graph, known)


def _verify_scope(graph: Graph, known: set[Symbol]) -> None:
    _check(known.issuperset(graph.input_symbols), "a body's input has a size that nothing sets")
    ports = {port.name: port for port in graph.inputs}
    for node in graph.nodes:
        _check(known.isdisjoint(node.defines), node, "sets a symbol again")
        _check(not node.defines or node in graph.definitions, node, "is not listed as a definition")
        known.update(node.defines)
        _verify_node(node, known)
        _check(node.op.name != "parameter", node, "is outside its region")
        if node.op.name == "input":
            port = ports.get(node.attrs["name"])
            matches = port and (carrier(port.dtype), len(port.shape)) == (
                carrier(node.dtype),
                node.rank,
            )
            _check(bool(matches), node, "matches no declared input")
        for body in bodies_of(node):
            _verify_scope(body, set(known))
    for condition in graph.requirements:
        _check(condition.symbols <= known, condition, "is unbound")


def verify_fused(fused: FusedGraph) -> None:
    """Every group must be whole, and read only what is stored before it runs."""
    roots = {group.root for group in fused.groups}
    stored = {x for x in fused.layouts if not x.inputs or (x in fused.aliases and x not in roots)}
    _verify_aliases(fused, roots)
    for group in fused.groups:
        _check(stored.issuperset(group.inputs), group.root, "reads what isn't stored yet")
        ready = set(group.inputs)
        for node in group.nodes:
            _check(ready.issuperset(node.inputs), node, "lacks an operand in its group")
            ready.add(node)
        order = fused.layouts[group.root].order
        _check(sorted(order) == list(range(group.root.rank)), group.root, "has a bad layout")
        stored.add(group.root)
    _check(stored.issuperset(fused.outputs.values()), "no group writes one of the outputs")
    _check(len(set(fused.outputs.values())) == len(fused.outputs), "two outputs share a buffer")


def _verify_aliases(fused: FusedGraph, roots: set[Node]) -> None:
    """No tensor is read after another has been written over it, even if every alias is taken."""
    inputs = {x.attrs["name"]: x for x in fused.layouts if x.op.name == "input"}
    natives = (x for x in fused.output_aliases if x.is_native and x.input in inputs)
    shared = {fused.owner_of(fused.outputs[x.output]): inputs[x.input] for x in natives}
    held: dict[Node, set[Node]] = {}  # for each memory, the tensors that it has now

    def memory_of(node: Node) -> Node:
        return shared.get(owner := fused.owner_of(node), owner)

    def is_intact(node: Node) -> bool:
        while node in fused.aliases and node not in roots:
            node = fused.aliases[node]
        return node in held.get(memory := memory_of(node), {memory})

    for group in fused.groups:
        _check(all(map(is_intact, group.inputs)), f"{group.root} reads what has been overwritten")
        memory, capacity = memory_of(group.root), fused.layouts[group.root].capacity
        only_extends = capacity and capacity.filled != 0
        held[memory] = {group.root, *(held.get(memory, {memory}) if only_extends else ())}
    _check(all(map(is_intact, fused.outputs.values())), "an output has been overwritten")


def _verify_node(node: Node, known: set[Symbol]) -> None:
    inferred, _ = node.op.infer(*node.inputs, **node.attrs)
    inferred = inferred._replace(shape=within_budget(inferred.shape))
    _check(inferred == node.type, node, "should have type", inferred)
    _check(all(type(n) is int or isinstance(n, Expr) for n in node.shape), node, "has an odd size")
    for symbol in symbols_in((node.shape, node.attrs)):
        _check(symbol in known, node, f"uses {symbol}, which no input sets")
    for region in node.attrs.values():
        if isinstance(region, Region):
            for inner in region.nodes:
                _verify_node(inner, known)
                escapes = inner.op.name in ("input", "parameter") and inner not in region.parameters
                _check(not escapes, "a region of", node, "reads", inner, "from outside")


def _check(holds: bool, *fault: object) -> None:
    """The fault comes in pieces, since printing a node takes longer than checking it."""
    if not holds:
        raise AssertionError(f"invalid graph: {' '.join(map(str, fault))}")
