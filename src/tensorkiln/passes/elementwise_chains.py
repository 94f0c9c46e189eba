"""Finds the elementwise work between two nodes, and makes a scalar function of it."""

from collections.abc import Sequence
from typing import NamedTuple

from tensorkiln import ops
from tensorkiln.graph import Node, Op, Region, topological

MAX_CHAIN_LENGTH = 32


class Chain(NamedTuple):
    """Nodes that make each element of `end` from the same element of `start`, and from extras."""

    start: Node
    links: list[Node]
    end: Node

    @property
    def extras(self) -> list[Node]:
        inside = {self.start, *self.links}
        operands = (operand for link in self.links for operand in link.inputs)
        return [x for x in operands if x not in inside and ops.uniform_value(x) is None]


def _is_link(node: Node) -> bool:
    """Reshapes may regroup the batch and the heads, as long as each matrix stays whole."""
    if node.op is ops.RESHAPE:
        return node.shape[-2:] == node.inputs[0].shape[-2:]
    return node.op.kind == "elementwise"


def chain_from(op: Op, end: Node) -> Chain | None:
    """The chain to `end` from the nearest node of that operator."""
    seen = [end]
    for node in seen:
        if _is_link(node) and len(seen) < MAX_CHAIN_LENGTH:
            seen += [operand for operand in dict.fromkeys(node.inputs) if operand not in seen]
    start = next((node for node in seen if node.op is op and node.dtype == end.dtype), None)
    if start is None:
        return None
    chain = {start: None}
    beyond = {operand for near in seen for operand in near.inputs}.difference(seen)
    for link in topological([end], known=beyond):
        if _is_link(link) and any(operand in chain for operand in link.inputs):
            chain[link] = None
    return Chain(start, list(chain)[1:], end)


def as_region(chain: Chain, extras: Sequence[Node]) -> Region:
    scalars = {node: ops.parameter(node.dtype) for node in (chain.start, *extras)}
    parameters = tuple(scalars.values())
    for link in chain.links:
        operands = [
            scalars[x] if x in scalars else ops.constant(ops.uniform_value(x), x.dtype)
            for x in link.inputs
        ]
        scalars[link] = operands[0] if link.op is ops.RESHAPE else link.op(*operands, **link.attrs)
    return Region(parameters, scalars[chain.end])
