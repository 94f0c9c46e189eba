"""The portable graph: nodes, regions and programs, with a printer and a verifier."""

from tensorkiln.graph.node import Node, Op, Region, Type, map_dims, topological
from tensorkiln.graph.printer import format_graph, format_nodes
from tensorkiln.graph.program import Graph, requirements_of
from tensorkiln.graph.verifier import verify

__all__ = [
    "Graph",
    "Node",
    "Op",
    "Region",
    "Type",
    "format_graph",
    "format_nodes",
    "map_dims",
    "requirements_of",
    "topological",
    "verify",
]
