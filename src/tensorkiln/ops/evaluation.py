"""What single nodes and scalar functions give, by their operators' NumPy meanings."""

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.graph import Node, Region, map_dims
from tensorkiln.symbolic import Atom, evaluate


def evaluate_node(node: Node, operands: list[Array], sizes: dict[Atom, int]) -> Array:
    attrs = map_dims(node.attrs, lambda size: evaluate(size, sizes))
    with np.errstate(all="ignore"):
        return np.asarray(node.op.evaluate(*operands, **attrs), node.dtype)


def evaluate_region(region: Region, *arguments: Array) -> Array:
    """Apply a scalar function to arrays of one shape."""
    values = dict(zip(region.parameters, arguments, strict=True))
    for node in region.nodes:
        if node not in values:
            values[node] = evaluate_node(node, [values[x] for x in node.inputs], {})
    return np.broadcast_to(values[region.result], arguments[0].shape)
