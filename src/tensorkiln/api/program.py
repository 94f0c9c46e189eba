"""A model that has been read but not compiled."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorkiln.errors import InputError
from tensorkiln.signature import TensorSpec, input_specs, output_specs, with_forced_sizes
from tensorkiln.snapshots import refuse_overwritten

if TYPE_CHECKING:
    from tensorkiln.graph import Graph


class Program:
    """A portable graph, as `parse_onnx` gives it. Printing it shows its nodes."""

    def __init__(self, graph: Graph) -> None:
        self._unchecked = graph

    @property
    def _graph(self) -> Graph:
        """Weights may view a mapped file, so each use first checks that they are still there."""
        values = (node.attrs.get("value") for node in self._unchecked.all_nodes())
        refuse_overwritten(x for x in values if isinstance(x, np.ndarray))
        return self._unchecked

    @property
    def inputs(self) -> list[TensorSpec]:
        ports = with_forced_sizes(self._graph.inputs, self._graph.input_requirements)
        return input_specs(ports, self._graph.interface)

    @property
    def outputs(self) -> list[TensorSpec]:
        ports = with_forced_sizes(self._graph.output_ports, self._graph.input_requirements)
        return output_specs(ports, self._graph.interface)

    @property
    def metadata(self) -> dict[str, str]:
        return dict(self._graph.metadata)

    def sort(self) -> Program:
        """The same program in canonical order, which doesn't depend on how it was built."""
        from tensorkiln.graph.canonical import canonical

        return Program(canonical(self._graph))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Apply it to tensors, given in order or by name. It gives its output, or all of several.

        Like `Executable.run` it also takes a dict, and then always gives a sequence of outputs.
        """
        is_dict = len(args) == 1 and isinstance(args[0], Mapping)
        names = [spec.name for spec in self.inputs]
        given = dict(args[0] if is_dict else zip(names, args, strict=False))
        if not is_dict and (len(args) > len(names) or not given.keys().isdisjoint(kwargs)):
            raise InputError(f"The program takes each of these once: {', '.join(names)}.")
        given |= kwargs
        # Tensors are built on programs, so they have to bring the way to call one.
        for thing in given.values():
            if hasattr(thing, "_call_program"):
                outputs = thing._call_program(self, given)
                return outputs if is_dict or len(outputs) != 1 else outputs[0]
        raise InputError("A program is called on Tensors. For arrays, compile it and run that.")

    def __eq__(self, other: object) -> bool:
        """Compares the interface, the metadata, the structure and every weight's bits."""
        from tensorkiln.graph.canonical import are_equal

        if not isinstance(other, Program):
            return NotImplemented
        return are_equal(self._graph, other._graph)

    def __hash__(self) -> int:
        return hash(tuple(self._graph.outputs))

    def __str__(self) -> str:
        from tensorkiln.graph import format_graph

        return format_graph(self._graph)

    def __repr__(self) -> str:
        return f"<tensorkiln.Program {summarize(self.inputs, self.outputs)}>"


def summarize(inputs: list[TensorSpec], outputs: list[TensorSpec]) -> str:
    return " -> ".join(f"({', '.join(spec.name for spec in side)})" for side in (inputs, outputs))
