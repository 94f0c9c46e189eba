"""Brings the nodes of an older file up to date as they are read."""

from tensorkiln import dtypes, ops
from tensorkiln.graph import Node


def migrated(node: Node) -> Node:
    new = _blocks_of_int4(node) or node
    new.origins = node.origins
    return new


def _blocks_of_int4(node: Node) -> Node | None:
    """Version 1 spelled 4-bit weights as `reshape(cast(codes) * scales)`, a byte for each code."""
    if node.op is not ops.RESHAPE or node.rank != 2 or node.inputs[0].op.name != "mul":
        return None
    widened, spread = node.inputs[0].inputs
    if widened.op is not ops.CAST or spread.op is not ops.BROADCAST or node.dtype != dtypes.float32:
        return None
    codes, scales = (ops.known(x.inputs[0]) for x in (widened, spread))
    if codes is None or scales is None or codes.dtype.name != "int4" or codes.ndim != 3:
        return None
    blocks, block, columns = codes.shape
    if scales.shape != (blocks, 1, columns) or node.shape != (blocks * block, columns) or block % 2:
        return None
    return ops.decode_blocks(codes.reshape(-1, columns), scales[:, 0], axis=0, block=block)
