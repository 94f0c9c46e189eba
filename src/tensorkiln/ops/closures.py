"""Turns the nodes that a Python function makes into a graph of their own: a body.

The function may use any older node. Those that it does use become the body's extra inputs.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tensorkiln.graph import Graph, Node, definitions_behind, rebuild, requirements_of, topological
from tensorkiln.ops.encodings import DECODE
from tensorkiln.ops.folding import uniform_value
from tensorkiln.ops.sources import CONSTANT, DIMS, IOTA, graph_input
from tensorkiln.signature import Port
from tensorkiln.symbolic import Condition


@dataclass(frozen=True)
class Trace:
    """What a function gave. Nodes from the serial number `start` on are its own."""

    start: int
    results: Sequence[Node]
    requirements: tuple[Condition, ...] = ()

    def __contains__(self, node: object) -> bool:
        """Whether a node must be handed in. Weights are not, so that they still get packed."""
        assert isinstance(node, Node)
        is_free = node.op in (CONSTANT, DECODE, DIMS, IOTA) or uniform_value(node) is not None
        return node.serial < self.start and not is_free

    @property
    def definitions(self) -> list[Node]:
        return definitions_behind(self.results, outside=self, since=self.start)

    @property
    def nodes(self) -> list[Node]:
        return topological([*self.definitions, *self.results], known=self)

    @property
    def captured(self) -> list[Node]:
        used = [*(operand for node in self.nodes for operand in node.inputs), *self.results]
        return [node for node in dict.fromkeys(used) if node in self]

    def as_graph(self, inputs: Sequence[Node]) -> Graph:
        """`inputs` are the nodes that the body's inputs stand for, in order."""
        ports = tuple(Port(str(n), node.dtype, node.shape) for n, node in enumerate(inputs))
        given = {
            x: graph_input(p.name, p.dtype, p.shape) for x, p in zip(inputs, ports, strict=True)
        }
        # A node is made afresh even if it has no operands, since the body must have its own.
        new = rebuild(self.nodes, lambda node, operands: node.op(*operands, **node.attrs), given)
        return Graph(
            ports,
            {str(n): new[result] for n, result in enumerate(self.results)},
            self.requirements + requirements_of(new.values()),
            definitions=tuple(new[node] for node in self.definitions),
        )
