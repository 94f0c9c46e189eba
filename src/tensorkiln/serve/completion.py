"""Fills in a config from a compiled model, and checks what it already says."""

import logging
from collections.abc import Sequence
from typing import Any

from tensorkiln.api import Executable
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.runtime.arguments import unknown_name
from tensorkiln.serve.config import ModelConfig, Port, config_datatype, full_shape, port_datatype
from tensorkiln.serve.datatypes import DATATYPES
from tensorkiln.signature import ANY_RANK, TensorSpec, input_slots, specs_of

log = logging.getLogger(__name__)


def complete_config(config: ModelConfig, executable: Executable) -> None:
    """Missing inputs are added. If it lists any outputs, only those are served."""
    image = executable._image
    every_input = specs_of(input_slots(image.inputs, image.interface), image.inputs)
    required = {spec.name for spec in executable.inputs if not spec.optional}
    for port in config.input:
        if port.optional and port.name in required:
            raise ModelError(f"The input '{port.name}' is optional, but the model needs it.")
    listed = {port.name for port in config.input}
    for spec in executable.inputs:
        if spec.name not in listed and (_can_be_sent(spec) or not spec.optional):
            config.input.add(name=spec.name, optional=spec.optional)
    if not config.output:
        for spec in executable.outputs:
            if _can_be_sent(spec):
                config.output.add(name=spec.name)
            else:
                log.warning("'%s' can't send its output %s", config.name, spec)
        if not config.output:
            raise UnsupportedError("None of its outputs is a tensor that the protocol can carry.")
    _complete_ports(config, "input", config.input, every_input)
    _complete_ports(config, "output", config.output, executable.outputs)


def _can_be_sent(spec: TensorSpec) -> bool:
    return spec.kind == "tensor" and spec.dtype in DATATYPES


def _complete_ports(
    config: ModelConfig, kind: str, ports: Any, specs: Sequence[TensorSpec]
) -> None:
    by_name = {spec.name: spec for spec in specs}
    for port in ports:
        if port.name not in by_name:
            raise ModelError(f"In the config: {unknown_name(kind, port.name, list(by_name))}")
        spec = by_name[port.name]
        if not _can_be_sent(spec):
            raise UnsupportedError(f"The protocol can't carry the {kind} {spec}.")
        datatype = DATATYPES[spec.dtype]
        port.data_type = port.data_type or config_datatype(datatype)
        if port_datatype(port) != datatype:
            raise ModelError(
                f"The config's data_type for '{port.name}' is {port_datatype(port)}, "
                f"but the model's is {datatype}."
            )
        if spec.shape != ANY_RANK:
            _complete_dims(config, port, spec)
        elif not port.dims:
            port.dims.append(-1)


def _complete_dims(config: ModelConfig, port: Port, spec: TensorSpec) -> None:
    sizes = [size if isinstance(size, int) else -1 for size in spec.shape]
    if config.max_batch_size:
        if not sizes:
            raise ModelError(f"max_batch_size needs a batch axis, which {spec} lacks.")
        del sizes[0]
    if not port.dims:
        port.dims.extend(sizes or [1])
    if not sizes and set(port.dims) == {1}:
        port.reshape.SetInParent()  # Triton's clients know no scalars
    declared = list(port.reshape.shape if port.HasField("reshape") else port.dims)
    agrees = len(declared) == len(sizes) and all(
        ours == theirs or -1 in (ours, theirs) for ours, theirs in zip(declared, sizes, strict=True)
    )
    if not agrees:
        raise ModelError(
            f"The config's dims give '{port.name}' the shape {list(full_shape(config, declared))}, "
            f"with a max_batch_size of {config.max_batch_size}, but the model has {spec}."
        )
