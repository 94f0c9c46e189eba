"""Runs a graph in NumPy. It is the oracle for tests and `kiln verify`, never a way to serve."""

from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

from tensorkiln.binding import bind_sizes
from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError
from tensorkiln.graph import Graph, Node, Region, map_dims
from tensorkiln.ops.sources import INPUT
from tensorkiln.symbolic import Atom, evaluate


def evaluate_node(node: Node, operands: list[Array], sizes: dict[Atom, int]) -> Array:
    attrs = map_dims(node.attrs, lambda size: evaluate(size, sizes))
    with np.errstate(all="ignore"):
        return np.asarray(node.op.evaluate(*operands, **attrs))


def evaluate_region(region: Region, *arguments: Array) -> Array:
    """Apply a scalar function to arrays of one shape."""
    values = dict(zip(region.parameters, arguments, strict=True))
    for node in region.nodes:
        if node not in values:
            values[node] = evaluate_node(node, [values[x] for x in node.inputs], {})
    return np.broadcast_to(values[region.result], arguments[0].shape)


def trace(graph: Graph, inputs: Mapping[str, Array]) -> Iterator[tuple[Node, Array]]:
    """Each node with its value, in order. A value is let go after its last use."""
    shapes = [inputs[port.name].shape for port in graph.inputs]
    sizes = bind_sizes(graph.inputs, shapes, graph.requirements)
    uses = Counter(operand for node in graph.nodes for operand in node.inputs)
    values: dict[Node, Array] = {}
    for node in graph.nodes:
        if node.op is INPUT:
            values[node] = inputs[node.attrs["name"]]
        else:
            try:
                values[node] = evaluate_node(node, [values[x] for x in node.inputs], sizes)
            except InputError as error:
                raise InputError(f"{node.origin or node.op.name}: {error}") from None
        yield node, values[node]
        for operand in node.inputs:
            uses[operand] -= 1
            if not uses[operand]:
                del values[operand]


def interpret(graph: Graph, inputs: Mapping[str, Array]) -> dict[str, Array]:
    wanted = set(graph.outputs.values())
    values = {node: value for node, value in trace(graph, inputs) if node in wanted}
    return {name: values[node] for name, node in graph.outputs.items()}
