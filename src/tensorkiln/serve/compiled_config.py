"""Completes a config from its compiled model, and checks that the two agree."""

import logging
from collections.abc import Mapping, Sequence

from tensorkiln import api
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.runtime.arguments import unknown_name
from tensorkiln.serve import model_config
from tensorkiln.serve.datatypes import DATATYPES
from tensorkiln.serve.model_config import ModelConfig, Port, port_datatype
from tensorkiln.serve.sequence_tensors import Controls
from tensorkiln.signature import ANY_RANK, TensorSpec, input_slots, specs_of

log = logging.getLogger(__name__)


def complete_config(config: ModelConfig, executable: api.Executable) -> dict[str, int]:
    """Adds missing inputs, and checks the rest. If it lists outputs, only those are served.

    It returns the axis of the rows, for each of the state's tensors in which that isn't 0.
    """
    image = executable._image
    inputs = {x.name: x for x in specs_of(input_slots(image.inputs, image.interface), image.inputs)}
    outputs = {spec.name: spec for spec in executable.outputs}
    _add_inputs(config, executable.inputs)
    if not config.output:
        _add_outputs(config, executable.outputs)
    flattened = {port.name for port in config.input if port.allow_ragged_batch}
    flattened |= {name for rule in config.batch_output for name in rule.target_name}
    axes = _complete_state(config, inputs, outputs)
    for kind, ports, specs in (("input", config.input, inputs), ("output", config.output, outputs)):
        for port in ports:
            spec = _spec(kind, port.name, specs)
            _complete_datatype(port, spec)
            if spec.shape == ANY_RANK or (config.max_batch_size and port.name in flattened):
                port.dims[:] = list(port.dims) or [-1]
            else:
                _complete_dims(config, kind, port, spec, axes.get(port.name, 0))
    for name, datatype in Controls(config).datatypes.items():
        _check_datatype(datatype, _spec("input", name, inputs))
    for rule in config.batch_input:
        for name in rule.target_name:
            _complete_datatype(rule, _spec("input", name, inputs))
    return axes


def _add_inputs(config: ModelConfig, specs: Sequence[TensorSpec]) -> None:
    required = {spec.name for spec in specs if not spec.optional}
    for port in config.input:
        if port.optional and port.name in required:
            raise ModelError(f"The input '{port.name}' is optional, but the model needs it.")
    listed = {port.name for port in config.input} | model_config.supplied_inputs(config)
    for spec in specs:
        if spec.name not in listed and (_can_be_sent(spec) or not spec.optional):
            config.input.add(name=spec.name, optional=spec.optional)


def _add_outputs(config: ModelConfig, specs: Sequence[TensorSpec]) -> None:
    kept = {state.output_name for state in config.sequence_batching.state}
    for spec in [spec for spec in specs if spec.name not in kept] or specs:
        if _can_be_sent(spec):
            config.output.add(name=spec.name)
        else:
            log.warning("'%s' can't send its output %s", config.name, spec)
    if not config.output:
        raise UnsupportedError("None of its outputs is a tensor that the protocol can carry.")


def _can_be_sent(spec: TensorSpec) -> bool:
    return spec.kind == "tensor" and spec.dtype in DATATYPES


def _spec(kind: str, name: str, specs: Mapping[str, TensorSpec]) -> TensorSpec:
    if name not in specs:
        raise ModelError(f"In the config: {unknown_name(kind, name, list(specs))}")
    if not _can_be_sent(specs[name]):
        raise UnsupportedError(f"The protocol can't carry the {kind} {specs[name]}.")
    return specs[name]


def _complete_datatype(port: Port, spec: TensorSpec) -> None:
    port.data_type = port.data_type or model_config.config_datatype(DATATYPES[spec.dtype])
    _check_datatype(port_datatype(port), spec)


def _check_datatype(datatype: str, spec: TensorSpec) -> None:
    if datatype != DATATYPES[spec.dtype]:
        raise ModelError(
            f"The config's data_type for '{spec.name}' is {datatype}, "
            f"but the model's is {DATATYPES[spec.dtype]}."
        )


def _sizes(spec: TensorSpec, without: int | None = None) -> list[int]:
    return [x if isinstance(x, int) else -1 for n, x in enumerate(spec.shape) if n != without]


def _complete_dims(config: ModelConfig, kind: str, port: Port, spec: TensorSpec, axis: int) -> None:
    """All the rows of a batch share an input that is a scalar."""
    if config.max_batch_size and not spec.shape and kind == "output":
        raise ModelError(f"max_batch_size needs a batch axis, which {spec} lacks.")
    sizes = _sizes(spec, axis if config.max_batch_size else None)
    if not port.dims:
        port.dims.extend(sizes or [1])
    if not sizes and set(port.dims) == {1}:
        port.reshape.SetInParent()  # Triton's clients know no scalars
    _check_dims(config, port.reshape.shape if port.HasField("reshape") else port.dims, sizes, spec)


def _agree(dims: Sequence[int], sizes: Sequence[int]) -> bool:
    return len(dims) == len(sizes) and all(
        a == b or -1 in (a, b) for a, b in zip(dims, sizes, strict=True)
    )


def _check_dims(
    config: ModelConfig, dims: Sequence[int], sizes: Sequence[int], spec: TensorSpec
) -> None:
    if not _agree(dims, sizes):
        shape = list(model_config.full_shape(config, dims))
        raise ModelError(
            f"The config's dims give '{spec.name}' the shape {shape}, "
            f"with a max_batch_size of {config.max_batch_size}, but the model has {spec}."
        )


def _complete_state(
    config: ModelConfig, inputs: Mapping[str, TensorSpec], outputs: Mapping[str, TensorSpec]
) -> dict[str, int]:
    shapes = (inputs[port.name].shape for port in config.input if port.name in inputs)
    batches, axes = {shape[0] for shape in shapes if shape}, {}
    for state in config.sequence_batching.state:
        spec = _spec("input", state.input_name, inputs)
        for tensor in (spec, _spec("output", state.output_name, outputs)):
            _complete_datatype(state, tensor)
        if spec.shape == ANY_RANK:
            continue
        axis = _batch_axis(spec, state.dims, batches) if config.max_batch_size else None
        for described in (state, *state.initial_state):
            if axis is not None and len(described.dims) == len(spec.shape):
                del described.dims[axis]  # it was written as the model has it
        state.dims[:] = list(state.dims) or _sizes(spec, axis)
        _check_dims(config, state.dims, _sizes(spec, axis), spec)
        if axis:
            axes[state.input_name] = axes[state.output_name] = axis
    return axes


def _batch_axis(spec: TensorSpec, dims: Sequence[int], batches: set[int | str]) -> int:
    """The axis that has the inputs' batch size, or else the first that varies and `dims` omit."""
    omits_one = len(dims) == len(spec.shape) - 1
    axes = [n for n in range(len(spec.shape)) if not omits_one or _agree(dims, _sizes(spec, n))]
    named = (n for n in axes if spec.shape[n] in batches)
    varying = (n for n in axes if isinstance(spec.shape[n], str))
    if (axis := next(named, next(varying, None))) is None:
        raise ModelError(
            f"max_batch_size needs a batch axis, but the dims {list(dims)} leave none in {spec}."
        )
    return axis
