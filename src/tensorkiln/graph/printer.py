"""Graphs as text. The form is for people, and may change."""

import textwrap
from collections.abc import Iterable
from typing import Any

import numpy as np

from tensorkiln.graph.groups import FusedGraph
from tensorkiln.graph.node import Node, Region
from tensorkiln.graph.program import Graph, bodies_of

MAX_ELEMENTS_SHOWN = 6


def format_graph(graph: Graph) -> str:
    names: dict[Node, str] = {}
    lines = [f"input {port.spec}" for port in graph.inputs]
    lines += [f"require {condition}" for condition in graph.requirements]
    lines += _format_nodes(graph.nodes, names)
    lines += [f"output {name} = {names[node]}" for name, node in graph.outputs.items()]
    return "\n".join(lines)


def format_fused(fused: FusedGraph) -> str:
    """Each group, with the nodes that it computes."""
    stored = [node for node in fused.graph.nodes if not node.inputs and node in fused.layouts]
    names: dict[Node, str] = {}
    lines = _format_nodes(stored, names)
    for number, group in enumerate(fused.groups):
        local = {node: names[node] for node in group.inputs}
        names[group.root] = f"g{number}"
        layout = fused.layouts[group.root]
        launch = f", launched with g{number - 1}" if group in fused.merged else ""
        lines.append(f"g{number}: {group.root.type}, stored as {layout}{launch} = {{")
        body = [node for node in group.nodes if node not in local]
        local |= {node: f"t{n}" for n, node in enumerate(body)}
        lines += [f"    {_format_node(node, local, show_bodies=False)}" for node in body]
        for graph in bodies_of(group.root):
            lines.append(textwrap.indent(f"{{\n{format_fused(fused.bodies[graph])}\n}}", "    "))
        lines.append("}")
    lines += [f"output {name} = {names[node]}" for name, node in fused.outputs.items()]
    return "\n".join(lines)


def _format_nodes(nodes: Iterable[Node], names: dict[Node, str]) -> list[str]:
    """A line for each node that has no name yet. `names` gains the new ones."""
    lines = []
    for node in nodes:
        if node not in names:
            names[node] = f"%{len(names)}"
            lines.append(_format_node(node, names))
    return lines


def _format_node(node: Node, names: dict[Node, str], *, show_bodies: bool = True) -> str:
    arguments = [names[operand] for operand in node.inputs]
    arguments += [
        f"{name}={_format_attribute(value)}"
        for name, value in node.attrs.items()
        if name != "dtype" and (name != "shape" or value != node.shape)
        if show_bodies or not isinstance(value, Graph)
    ]
    return f"{names[node]}: {node.type} = {node.op.name}({', '.join(arguments)})"


def _format_attribute(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return str(value.tolist()) if value.size <= MAX_ELEMENTS_SHOWN else "..."
    if isinstance(value, Graph):
        return "{\n" + textwrap.indent(format_graph(value), "    ") + "\n}"
    if isinstance(value, Region):
        return _format_region(value)
    return repr(value) if isinstance(value, str) else str(value)


def _format_region(region: Region) -> str:
    names = {parameter: f"${index}" for index, parameter in enumerate(region.parameters)}
    body = [*_format_nodes(region.nodes, names), f"return {names[region.result]}"]
    return "{" + "; ".join(body) + "}"
