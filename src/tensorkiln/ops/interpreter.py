"""Runs a graph in NumPy. It is the oracle for tests and `kiln verify`, never a way to serve."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tensorkiln.binding import bind_sizes, unmet_at_run_time
from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError
from tensorkiln.graph import Graph, Node
from tensorkiln.ops.control import IF, LOOP, RESULT, is_joined
from tensorkiln.ops.dynamic_dims import MEASURE
from tensorkiln.ops.evaluation import evaluate_node
from tensorkiln.ops.sources import INPUT
from tensorkiln.symbolic import Atom, Condition, Symbol, evaluate

Sizes = dict[Atom, int]


def trace(graph: Graph, inputs: Mapping[str, Array]) -> Iterator[tuple[Node, Array]]:
    """Each node that is a tensor, with its value, in order."""
    sizes = bind_sizes(
        graph.inputs, [inputs[port.name].shape for port in graph.inputs], graph.input_requirements
    )
    return _trace(graph, inputs, sizes)


def interpret(graph: Graph, inputs: Mapping[str, Array]) -> dict[str, Array]:
    return dict(zip(graph.outputs, _outputs(graph, trace(graph, inputs)), strict=True))


def _outputs(graph: Graph, steps: Iterable[tuple[Node, Array]]) -> list[Array]:
    wanted = set(graph.outputs.values())
    values = {node: value for node, value in steps if node in wanted}
    return [values[node] for node in graph.outputs.values()]


def _trace(graph: Graph, inputs: Mapping[str, Array], sizes: Sizes) -> Iterator[tuple[Node, Array]]:
    """A value is let go after its last use."""
    uses = Counter(operand for node in graph.nodes for operand in node.inputs)
    values: dict[Node, Any] = {}
    waiting = _check_ready(graph.requirements, sizes)
    for node in graph.nodes:
        try:
            operands = [values[operand] for operand in node.inputs]
            is_input = node.op is INPUT
            values[node] = (
                inputs[node.attrs["name"]] if is_input else _evaluate(node, operands, sizes)
            )
        except InputError as error:
            raise InputError(f"{node.origin or node.op.name}: {error}") from None
        if node.defines:
            waiting = _check_ready(waiting, sizes)
        if isinstance(values[node], np.ndarray):
            yield node, values[node]
        for operand in node.inputs:
            uses[operand] -= 1
            if not uses[operand]:
                del values[operand]


def _check_ready(conditions: Iterable[Condition], sizes: Sizes) -> list[Condition]:
    """Check those whose symbols all have values, and give back the rest."""
    waiting = []
    for condition in conditions:
        if not condition.symbols <= sizes.keys():
            waiting.append(condition)
        elif not condition.holds(sizes):
            sides = (evaluate(side, sizes) for side in (condition.left, condition.right))
            raise unmet_at_run_time(condition.reason, condition.relation, *sides)
    return waiting


def _evaluate(node: Node, operands: list[Any], sizes: Sizes) -> Array | Sequence[Array]:
    if node.op is RESULT:
        return np.asarray(operands[0][node.attrs["position"]])
    if node.op is MEASURE:
        sizes.update(zip(node.defines, operands[0].ravel().tolist(), strict=True))
        _check_ready(node.bounds_checks, sizes)
        return ()
    if node.op is IF:
        body = node.attrs["then" if operands[0].item() else "otherwise"]
        results = _run_body(body, operands[1:], sizes)
    elif node.op is LOOP:
        results = _run_loop(node, operands, sizes)
    else:
        return evaluate_node(node, operands, sizes)
    sizes.update(_sizes_of(node, results))
    return results


def _sizes_of(node: Node, results: Sequence[Array]) -> Sizes:
    """The values that these results give to the symbols which the node defines."""
    pairs = zip(node.attrs["shapes"], results, strict=False)
    sizes = (pair for shape, result in pairs for pair in zip(shape, result.shape, strict=True))
    return {symbol: size for symbol, size in sizes if symbol in node.defines}


def _run_body(body: Graph, operands: Sequence[Array], sizes: Sizes) -> list[Array]:
    inputs = {port.name: operand for port, operand in zip(body.inputs, operands, strict=True)}
    symbols: Sizes = {atom: size for atom, size in sizes.items() if isinstance(atom, Symbol)}
    return _outputs(body, _trace(body, inputs, symbols))


def _stack(pieces: Sequence[Array]) -> Array:
    if any(piece.shape != pieces[0].shape for piece in pieces):
        raise InputError("the values that a loop stacks must all have one shape")
    return np.stack(pieces)


def _run_loop(node: Node, operands: Sequence[Array], sizes: Sizes) -> list[Array]:
    body, carried, limit = (node.attrs[name] for name in ("body", "carried", "limit"))
    most = np.inf if limit is None else evaluate(limit, sizes)
    state = list(operands[:carried])
    rows: list[list[Array]] = []
    while len(rows) < most and (not node.attrs["conditional"] or state[0].item()):
        inner = sizes | _sizes_of(node, state) | {node.defines[0]: len(rows)}
        results = _run_body(body, [*state, *operands[carried:]], inner)
        state = results[:carried]
        rows.append(results[carried:])
    sizes[node.defines[0]] = len(rows)
    if rows:
        columns = enumerate(zip(*rows, strict=True), carried)
        return state + [np.concatenate(x) if is_joined(node, n) else _stack(x) for n, x in columns]
    nothing = sizes | dict.fromkeys(node.defines, 0)
    stacks = zip(node.attrs["shapes"][carried:], list(body.outputs.values())[carried:], strict=True)
    return state + [np.zeros([evaluate(n, nothing) for n in shape], x.dtype) for shape, x in stacks]
