"""A model that has been read but not compiled."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tensorkiln.signature import TensorSpec, input_specs, output_specs

if TYPE_CHECKING:
    from tensorkiln.graph import Graph


class Program:
    """A portable graph, as `parse_onnx` gives it. Printing it shows its nodes."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    @property
    def inputs(self) -> list[TensorSpec]:
        return input_specs(self._graph.inputs, self._graph.interface)

    @property
    def outputs(self) -> list[TensorSpec]:
        return output_specs(self._graph.output_ports, self._graph.interface)

    @property
    def metadata(self) -> dict[str, str]:
        return dict(self._graph.metadata)

    def __str__(self) -> str:
        from tensorkiln.graph import format_graph

        return format_graph(self._graph)

    def __repr__(self) -> str:
        return f"<tensorkiln.Program {summarize(self.inputs, self.outputs)}>"


def summarize(inputs: list[TensorSpec], outputs: list[TensorSpec]) -> str:
    return " -> ".join(f"({', '.join(spec.name for spec in side)})" for side in (inputs, outputs))
