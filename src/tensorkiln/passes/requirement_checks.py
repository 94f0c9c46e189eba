"""Makes a run check all that the graph's nodes rely on, whatever the graph says that it requires.

That list may have come from an edited file, or give an equality only once a later size is known.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from tensorkiln import ops
from tensorkiln.errors import ModelError
from tensorkiln.graph import Graph, Measured, Node, bodies_of
from tensorkiln.passes.rewriting import rewrite
from tensorkiln.symbolic import Condition, Shape, Symbol, require_at_most


def restate_requirements(graph: Graph) -> Graph:
    """Comes before any pass that drops a node, and with it what that node requires."""
    checked = {node: _with_checked_results(node) for node in graph.nodes if bodies_of(node)}
    if changed := {old: new for old, new in checked.items() if new is not old}:
        graph = rewrite(graph, replacements=changed)
    return _requiring(graph.with_own_requirements(), list(_assumptions(graph)))


def _requiring(graph: Graph, conditions: list[Condition]) -> Graph:
    merged = tuple(dict.fromkeys((*graph.requirements, *conditions)))
    return replace(graph, requirements=merged) if conditions else graph


def _assumptions(graph: Graph) -> Iterator[Condition]:
    for symbol in graph.input_symbols:
        if not isinstance(symbol, Measured):
            yield from _bounds_of(symbol)
    declared = {port.name: port.shape for port in graph.inputs}
    for node in graph.nodes:
        if node.op is ops.INPUT:
            name = node.attrs["name"]
            yield from _equalities(declared[name], node.shape, f"the uses of '{name}'")
        elif node.op is ops.RESULT:
            origin = node.origin or "a branch or a loop"
            for size in node.shape:
                yield from require_at_most(0, size, f"{origin}: no size may be negative")


def _bounds_of(symbol: Symbol) -> Iterator[Condition]:
    if symbol.name.startswith("\0"):  # as the compiler's own do
        raise ModelError(f"no dimension can be named {symbol.name!r}")
    (low, high), reason = symbol.bounds, f"the range of {symbol}"
    if low > 0:
        yield Condition(math.ceil(low), "<=", symbol, reason)
    if high < math.inf:
        yield Condition(symbol, "<=", math.floor(high), reason)


def _with_checked_results(node: Node) -> Node:
    """Each body must give the sizes that are declared, except those that the node takes from it."""
    shapes, reason = node.attrs["shapes"], f"the results of {node.origin or node.op.name}"
    attrs = dict(node.attrs)
    for name, body in node.attrs.items():
        if isinstance(body, Graph):
            needs = [
                need
                for shape, output in zip(shapes, body.outputs.values(), strict=True)
                for need in _equalities(shape[len(shape) - output.rank :], output.shape, reason)
                if need.left not in node.defines
            ]
            attrs[name] = _requiring(body, needs)
    if attrs == node.attrs:
        return node
    return replace(node, attrs=attrs)


def _equalities(declared: Shape, actual: Shape, reason: str) -> list[Condition]:
    return [Condition(a, "==", b, reason) for a, b in zip(declared, actual, strict=True) if a != b]
