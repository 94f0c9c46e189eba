"""Graphs as text. The form is for people, and may change."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from tensorkiln.graph.node import Node, Region
from tensorkiln.graph.program import Graph

LONGEST_CONSTANT_SHOWN = 6


def format_graph(graph: Graph) -> str:
    names: dict[Node, str] = {}
    lines = [f"input {port.spec}" for port in graph.inputs]
    lines += [f"require {condition}" for condition in graph.requirements]
    lines += format_nodes(graph.nodes, names)
    lines += [f"output {name} = {names[node]}" for name, node in graph.outputs.items()]
    return "\n".join(lines)


def format_nodes(nodes: Iterable[Node], names: dict[Node, str]) -> list[str]:
    """A line for each node that has no name yet. `names` gains the new ones."""
    lines = []
    for node in nodes:
        if node not in names:
            names[node] = f"%{len(names)}"
            arguments = [names[operand] for operand in node.inputs]
            arguments += [
                f"{name}={_format_attribute(value)}"
                for name, value in node.attrs.items()
                if name != "dtype" and (name != "shape" or value != node.shape)
            ]
            lines.append(f"{names[node]}: {node.type} = {node.op.name}({', '.join(arguments)})")
    return lines


def _format_attribute(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return str(value.tolist()) if value.size <= LONGEST_CONSTANT_SHOWN else "..."
    if isinstance(value, Region):
        return _format_region(value)
    return repr(value) if isinstance(value, str) else str(value)


def _format_region(region: Region) -> str:
    names = {parameter: f"${index}" for index, parameter in enumerate(region.parameters)}
    body = [*format_nodes(region.nodes, names), f"return {names[region.result]}"]
    return "{" + "; ".join(body) + "}"
