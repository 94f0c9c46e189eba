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

    def sort(self) -> Program:
        """The same program in canonical order, which doesn't depend on how it was built."""
        from tensorkiln.graph.canonical import canonical

        return Program(canonical(self._graph))

    def __eq__(self, other: object) -> bool:
        """Compares the interface, the metadata, the structure and every weight's bits."""
        from tensorkiln.graph.canonical import are_equal

        if not isinstance(other, Program):
            return NotImplemented
        return are_equal(self._graph, other._graph)

    def __hash__(self) -> int:
        return hash(tuple(self._graph.outputs))

    def __reduce__(self) -> tuple[object, ...]:
        from tensorkiln.api.saving import load_buffer, save_buffer

        return load_buffer, (save_buffer(self),)

    def __str__(self) -> str:
        from tensorkiln.graph import format_graph

        return format_graph(self._graph)

    def __repr__(self) -> str:
        return f"<tensorkiln.Program {summarize(self.inputs, self.outputs)}>"


def summarize(inputs: list[TensorSpec], outputs: list[TensorSpec]) -> str:
    return " -> ".join(f"({', '.join(spec.name for spec in side)})" for side in (inputs, outputs))
