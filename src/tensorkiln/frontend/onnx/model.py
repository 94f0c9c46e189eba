"""From a whole model to a graph."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from tensorkiln.errors import InputError, ModelError, UnsupportedError
from tensorkiln.frontend.onnx.files import ModelFile, Source, open_model
from tensorkiln.frontend.onnx.importer import Importer
from tensorkiln.frontend.onnx.inputs import Size, input_shapes
from tensorkiln.frontend.onnx.operators import NEWEST_OPSET
from tensorkiln.frontend.onnx.ports import Ports
from tensorkiln.frontend.onnx.protos import GraphProto, ModelProto, ValueInfoProto, text
from tensorkiln.frontend.onnx.report import BlockedError, FatalError
from tensorkiln.frontend.onnx.scope import Scope, opsets_of
from tensorkiln.frontend.onnx.toposort import weight_names
from tensorkiln.graph import Graph
from tensorkiln.symbolic import Shape

NEWEST_IR_VERSION = 14
FIRST_IR_VERSION_WITH_OPSETS = 3
FIRST_IR_VERSION_WITH_DEFAULTS = 4  # before it, every weight had to be listed among the inputs


def import_model(
    source: Source | ModelFile,
    *,
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[Size]] | None = None,
    outputs: Sequence[str] | None = None,
    share_dim_names: bool = True,
    fold_defaults: bool = False,
) -> Graph:
    """Read an ONNX model from a path, from bytes or from a ModelProto.

    `dims` pins named dimensions, and `shapes` gives inputs' shapes in numbers and names. `outputs`
    picks the values to compute, which may be intermediate ones; the inputs stay the same. A fault
    in any of these is an `InputError`. Large constants view the file, so it must not change.

    Without `share_dim_names`, two inputs may give one name two sizes. An initializer that is also
    an input is that input's default, unless `fold_defaults` makes it a constant.
    """
    file = open_model(source)
    model, graph = file.model, file.model.graph
    _warn_if_newer("IR version", model.ir_version, NEWEST_IR_VERSION)
    _warn_if_newer("opset", opsets_of(model).get("", 0), NEWEST_OPSET)

    declared, weights = _distinct_inputs(graph), weight_names(graph)
    required = [value for value in declared if value.name not in weights]
    has_defaults = model.ir_version >= FIRST_IR_VERSION_WITH_DEFAULTS and not fold_defaults
    inputs = declared if has_defaults else required
    shape_of = input_shapes(inputs, dims or {}, shapes or {}, share_dim_names=share_dim_names)
    wanted = None if outputs is None else _chosen_outputs(graph, outputs)
    try:
        if len(inputs) > len(required):
            # Some operands must be known now. The model is more useful with constants than refused.
            with suppress(UnsupportedError):
                return _convert(file, inputs, shape_of, wanted)
        return _convert(file, required, shape_of, wanted)
    except FatalError as error:
        raise ModelError(str(error)) from None


def _convert(
    file: ModelFile,
    inputs: Sequence[ValueInfoProto],
    shapes: Mapping[str, Shape],
    wanted: Sequence[str] | None,
) -> Graph:
    implied = {"": 1} if 0 < file.model.ir_version < FIRST_IR_VERSION_WITH_OPSETS else {}
    graph, scope = file.model.graph, Scope(implied | opsets_of(file.model))
    names = wanted or [output.name for output in graph.output]
    ports = Ports(map(text, [*names, *(value.name for value in inputs)]))
    importer = Importer(file)
    importer.add_inputs(inputs, shapes, ports, scope)
    with suppress(BlockedError):  # then the report has the cause
        results = importer.add_graph(graph, scope, wanted)
    plain = [text(value.name) for value in inputs if value.type.HasField("tensor_type")]
    importer.report.raise_if_any({name: shapes[name] for name in plain if name in shapes})

    if not names:
        raise ModelError("the model has no outputs")
    for name, value in dict(zip(names, results, strict=True)).items():
        ports.add_output(text(name), value)
    requirements = importer.folder.requirements
    flat = Graph.of(ports.inputs, ports.outputs, requirements, _metadata(file.model))
    return replace(flat, interface=ports.interface)


def _warn_if_newer(what: str, version: int, newest: int) -> None:
    if version > newest:
        message = f"The model has {what} {version}. It is read as {newest}, the newest known."
        warnings.warn(message, stacklevel=3)


def _distinct_inputs(graph: GraphProto) -> list[ValueInfoProto]:
    inputs: dict[str, ValueInfoProto] = {}
    for value in graph.input:
        if (name := text(value.name)) in inputs:
            raise ModelError(f"two inputs are named '{name}'")
        inputs[name] = value
    return list(inputs.values())


def _chosen_outputs(graph: GraphProto, outputs: Sequence[str]) -> list[str]:
    names = [outputs] if isinstance(outputs, str) else list(outputs)
    if not names:
        raise InputError("outputs= must name at least one value.")
    values = {name for node in graph.node for name in node.output if name}
    values.update(weight_names(graph), (value.name for value in graph.input))
    for name in names:
        if name not in values:
            declared = ", ".join(f"'{text(output.name)}'" for output in graph.output)
            raise InputError(
                f"outputs= names '{name}', which is no value in the model. Its own are: {declared}."
            )
    return names


def _metadata(model: ModelProto) -> dict[str, str]:
    return {text(entry.key): text(entry.value) for entry in model.metadata_props}
