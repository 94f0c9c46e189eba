"""Replaces the dtypes that machines have no arithmetic for by integers that carry their bits.

Such tensors are only ever moved, compared for identity or cast, so kernels need not know of them.
"""

import numpy as np

from tensorkiln import dtypes, ops
from tensorkiln.dtypes import Array
from tensorkiln.graph import Graph, Node, Region, rebuild
from tensorkiln.passes.narrow_casts import decode, encode
from tensorkiln.strings import StringTable


def legalize_narrow_dtypes(graph: Graph) -> Graph:
    inner = (x for node in graph.nodes for region in _regions(node).values() for x in region.nodes)
    if all(node.dtype in dtypes.NATIVE for node in (*graph.nodes, *inner)):
        return graph
    return graph.with_nodes(rebuild(graph.nodes, _carried))


def _regions(node: Node) -> dict[str, Region]:
    return {name: value for name, value in node.attrs.items() if isinstance(value, Region)}


def _carried_region(region: Region) -> Region:
    new = rebuild(dict.fromkeys((*region.parameters, *region.nodes)), _carried)
    return Region(tuple(new[parameter] for parameter in region.parameters), new[region.result])


def _carried(node: Node, operands: list[Node]) -> Node:
    if node.op is ops.CAST:
        source = node.inputs[0].dtype
        x = decode(operands[0], source) if source in dtypes.NARROW else operands[0]
        return encode(x, node.dtype) if node.dtype in dtypes.NARROW else ops.cast(x, node.dtype)
    if node.op is ops.DECODE:  # its kernel widens the codes itself
        return node
    if node.op is ops.BITCAST:
        return ops.bitcast(operands[0], dtypes.carrier(node.dtype))
    if node.op is ops.DIMS and node.dtype in dtypes.NARROW:
        return encode(ops.DIMS(**{**node.attrs, "dtype": dtypes.int64}), node.dtype)
    if regions := {name: _carried_region(region) for name, region in _regions(node).items()}:
        return node.with_inputs(operands, **regions)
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
