"""From a whole model to a graph."""

import warnings
from collections.abc import Mapping, Sequence

from tensorkiln.errors import InputError, ModelError
from tensorkiln.frontend.onnx.files import Source, open_model
from tensorkiln.frontend.onnx.importer import Importer
from tensorkiln.frontend.onnx.inputs import Size, input_shapes
from tensorkiln.frontend.onnx.operators import NEWEST_OPSET
from tensorkiln.frontend.onnx.ordering import weight_names
from tensorkiln.frontend.onnx.protos import GraphProto, ModelProto, ValueInfoProto, text
from tensorkiln.frontend.onnx.scope import Scope, opsets_of
from tensorkiln.graph import Graph
from tensorkiln.signature import Port

NEWEST_IR_VERSION = 14


def import_model(
    source: Source,
    *,
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[Size]] | None = None,
    outputs: Sequence[str] | None = None,
) -> Graph:
    """Read an ONNX model from a path, from bytes or from a ModelProto.

    `dims` pins named dimensions, and `shapes` gives inputs' shapes in numbers and names. `outputs`
    picks the values to compute, which may be intermediate ones; the inputs stay the same. A fault
    in any of these is an `InputError`. Large constants view the file, so it must not change.
    """
    file = open_model(source)
    model, graph = file.model, file.model.graph
    scope = Scope(opsets_of(model))
    _warn_if_newer("IR version", model.ir_version, NEWEST_IR_VERSION)
    _warn_if_newer("opset", scope.opsets.get("", 0), NEWEST_OPSET)

    inputs = _true_inputs(graph)
    shape_of = input_shapes(inputs, dims or {}, shapes or {})
    wanted = None if outputs is None else _chosen_outputs(graph, outputs)
    importer = Importer(file)
    for value in inputs:
        importer.add_input(value, shape_of.get(text(value.name)), scope)
    given = {text(value.name): scope.values[value.name] for value in inputs}
    importer.add_graph(graph, scope, wanted)
    importer.report.raise_if_any()

    names = wanted or [output.name for output in graph.output]
    if not names:
        raise ModelError("the model has no outputs")
    return Graph.of(
        inputs=tuple(Port(name, node.dtype, node.shape) for name, node in given.items() if node),
        outputs=dict(zip(map(text, names), scope.outputs(names), strict=True)),
        requirements=importer.finisher.requirements,
        metadata=_metadata(model),
    )


def _warn_if_newer(what: str, version: int, newest: int) -> None:
    if version > newest:
        message = f"The model has {what} {version}. It is read as {newest}, the newest known."
        warnings.warn(message, stacklevel=3)


def _true_inputs(graph: GraphProto) -> list[ValueInfoProto]:
    """Old exporters list every weight among the inputs."""
    weights = weight_names(graph)
    inputs: dict[str, ValueInfoProto] = {}
    for value in graph.input:
        name = text(value.name)
        if name in inputs:
            raise ModelError(f"two inputs are named '{name}'")
        if value.name not in weights:
            inputs[name] = value
    return list(inputs.values())


def _chosen_outputs(graph: GraphProto, outputs: Sequence[str]) -> list[str]:
    names = [outputs] if isinstance(outputs, str) else list(outputs)
    if not names:
        raise InputError("outputs= must name at least one value.")
    values = {name for node in graph.node for name in node.output if name}
    values.update(value.name for value in (*graph.input, *graph.initializer))
    for name in names:
        if name not in values:
            declared = ", ".join(f"'{text(output.name)}'" for output in graph.output)
            raise InputError(
                f"outputs= names '{name}', which is no value in the model. Its own are: {declared}."
            )
    return names


def _metadata(model: ModelProto) -> dict[str, str]:
    return {text(entry.key): text(entry.value) for entry in model.metadata_props}
