"""A graph after fusion: groups of nodes, each of which becomes one kernel."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from tensorkiln.abi import Alias
from tensorkiln.graph.layout import Layout
from tensorkiln.graph.node import Node
from tensorkiln.graph.program import Graph


@dataclass(frozen=True, eq=False)
class Group:
    """Reads `inputs` from memory, computes `nodes` in registers, and stores the last of them.

    The `anchor` is the node, such as a matmul, whose template gives the kernel its loops.
    """

    inputs: tuple[Node, ...]
    nodes: tuple[Node, ...]
    anchor: Node | None

    @property
    def root(self) -> Node:
        return self.nodes[-1]

    @property
    def aligned_inputs(self) -> list[Node]:
        """The inputs of which each element is read only to make the same element of the root."""
        moved: set[Node] = set()
        for node in reversed(self.nodes):
            if node in moved or node.op.kind != "elementwise":
                moved.update(node.inputs)
        return [node for node in self.inputs if node not in moved]

    @property
    def is_kernel(self) -> bool:
        """If it isn't, the driver does the work."""
        return self.root.op.kind != "control"


@dataclass(frozen=True, eq=False)
class FusedGraph:
    """`layouts` covers the nodes that are in memory: inputs, weights and the groups' roots.

    `outputs` names the root whose buffer is each output, perhaps under another shape. A node that
    `aliases` another has no memory of its own, and if it has no group either, the same bytes.
    `output_aliases` are those that each run may choose, or that its caller must be told of.
    A group that is `merged` shares the launch of the one before it.
    """

    graph: Graph
    groups: tuple[Group, ...]
    layouts: Mapping[Node, Layout]
    outputs: Mapping[str, Node]
    output_aliases: tuple[Alias, ...] = ()
    bodies: Mapping[Graph, "FusedGraph"] = field(default_factory=dict)
    aliases: Mapping[Node, Node] = field(default_factory=dict)
    merged: frozenset[Group] = frozenset()

    def by_launch(self) -> list[list[Group]]:
        launches: list[list[Group]] = []
        for group in self.groups:
            if group not in self.merged:
                launches.append([])
            launches[-1].append(group)
        return launches

    def owner_of(self, node: Node) -> Node:
        """The first of the nodes that have the same memory in turn."""
        while node in self.aliases:
            node = self.aliases[node]
        return node

    def buffer_of(self, node: Node) -> Node:
        """The stored node whose memory a row-major operand is."""
        while node not in self.layouts:
            node = node.inputs[0]
        return node

    def walk(self) -> Iterator["FusedGraph"]:
        """Itself, and every body within."""
        yield self
        for body in self.bodies.values():
            yield from body.walk()
