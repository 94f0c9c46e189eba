"""The portable graph: nodes, regions and programs, with a printer and a verifier."""

from tensorkiln.graph.groups import FusedGraph, Group
from tensorkiln.graph.layout import Layout, flatten, reshape_groups, unflatten
from tensorkiln.graph.node import (
    Measured,
    Node,
    Op,
    Region,
    Type,
    attribute_key,
    map_dims,
    next_serial,
    origins_of,
    rebuild,
    symbols_in,
    topological,
)
from tensorkiln.graph.printer import format_fused, format_graph
from tensorkiln.graph.program import Graph, bodies_of, definitions_behind, requirements_of
from tensorkiln.graph.verifier import verify, verify_fused
