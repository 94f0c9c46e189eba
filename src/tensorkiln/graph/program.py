"""A whole model: its interface, its nodes and what it requires of its sizes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from tensorkiln.graph.node import Node, topological
from tensorkiln.signature import Port
from tensorkiln.symbolic import Condition


@dataclass(frozen=True, eq=False)
class Graph:
    """The nodes are whatever the outputs depend on, so there is never dead code to remove.

    `inputs` keeps the sizes as they were declared, each a number or a symbol. `requirements`
    outlive the nodes that needed them, because later rewrites have relied on them.
    """

    inputs: tuple[Port, ...]
    outputs: Mapping[str, Node]
    requirements: tuple[Condition, ...] = ()
    metadata: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def nodes(self) -> list[Node]:
        return topological(self.outputs.values())

    @cached_property
    def users(self) -> dict[Node, list[Node]]:
        """The nodes that read each node, each listed once."""
        users: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for operand in dict.fromkeys(node.inputs):
                users[operand].append(node)
        return users

    @property
    def output_ports(self) -> tuple[Port, ...]:
        return tuple(Port(name, node.dtype, node.shape) for name, node in self.outputs.items())


def requirements_of(nodes: Iterable[Node]) -> tuple[Condition, ...]:
    """Each distinct requirement of the nodes, attributed to the first node that has it."""
    found: dict[Condition, Condition] = {}
    for node in nodes:
        for condition in node.requires:
            if condition not in found:
                reason = f"{node.origin or node.op.name}: {condition.reason}"
                found[condition] = replace(condition, reason=reason)
    return tuple(found.values())
