"""Replaces the dtypes that machines have no arithmetic for by integers that carry their bits.

Such tensors are only ever moved, compared for identity or cast, so kernels need not know of them.
"""

import numpy as np

from tensorkiln import dtypes, ops
from tensorkiln.dtypes import Array
from tensorkiln.graph import Graph, Node
from tensorkiln.strings import StringTable


def use_carriers(graph: Graph) -> Graph:
    if all(node.dtype in dtypes.NATIVE for node in graph.nodes):
        return graph
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        new[node] = _carried(node, [new[operand] for operand in node.inputs])
        new[node].origin = new[node].origin or node.origin
    return graph.with_nodes(new)


def _carried(node: Node, operands: list[Node]) -> Node:
    if node.dtype in dtypes.NATIVE:
        return node.with_inputs(operands)
    attrs = dict(node.attrs)
    if "dtype" in attrs:
        attrs["dtype"] = dtypes.carrier(node.dtype)
    if node.op in (ops.CONSTANT, ops.PAD):
        bits = _bits(np.asarray(attrs["value"], node.dtype))
        attrs["value"] = bits if node.op is ops.CONSTANT else bits.item()
    return node.op(*operands, **attrs)


def _bits(array: Array) -> Array:
    if array.dtype == dtypes.string:
        return StringTable().handles(array)
    return array.view(dtypes.carrier(array.dtype))
