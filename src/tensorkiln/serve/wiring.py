"""Checks how an ensemble's steps are connected, and puts them in order."""

import graphlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tensorkiln.errors import ModelError
from tensorkiln.runtime.arguments import unknown_name
from tensorkiln.serve.backend import Host, ServeError
from tensorkiln.serve.config import ModelConfig, Port, port_datatype


@dataclass(frozen=True, eq=False)
class Step:
    """`inputs` and `outputs` map the model's names to those of the ensemble's tensors."""

    model: str
    version: int | None
    inputs: dict[str, str]
    outputs: dict[str, str]
    is_decoupled: bool = False


def version_of(step: Any) -> int | None:
    return step.model_version if step.model_version > 0 else None


def wire(config: ModelConfig, host: Host) -> list[Step]:
    """Each step comes after those that it takes from."""
    if not config.ensemble_scheduling.step:
        raise ModelError("An ensemble needs ensemble_scheduling, with at least one step.")
    steps = []
    given = [(port.name, port) for port in config.input]
    taken = [(port.name, port) for port in config.output]
    for step in config.ensemble_scheduling.step:
        inner = _config_of(step, config.name, host)
        for port in inner.input:
            if not port.optional and port.name not in step.input_map:
                raise ModelError(f"The input_map for '{inner.name}' lacks '{port.name}'.")
        taken += _mapped(inner, "input", step.input_map)
        given += _mapped(inner, "output", step.output_map)
        maps = dict(step.input_map), dict(step.output_map)
        is_decoupled = inner.model_transaction_policy.decoupled
        steps.append(Step(step.model_name, version_of(step), *maps, is_decoupled))
    _check_tensors(given, taken)
    makers = {tensor: step for step in steps for tensor in step.outputs.values()}
    needs = {step: [makers[x] for x in step.inputs.values() if x in makers] for step in steps}
    try:
        return list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        cycle = " -> ".join(step.model for step in error.args[1])
        raise ModelError(f"The steps wait for each other: {cycle}.") from None


def needed_steps(steps: Sequence[Step], outputs: Collection[str]) -> list[Step]:
    """Only the steps that lead to these outputs, and of each only the outputs that do."""
    wanted, needed = set(outputs), []
    for step in reversed(steps):
        if used := {name: x for name, x in step.outputs.items() if x in wanted}:
            needed.append(replace(step, outputs=used))
            wanted.update(step.inputs.values())
    return needed[::-1]


def _config_of(step: Any, ensemble: str, host: Host) -> ModelConfig:
    if step.model_name == ensemble:
        raise ModelError(f"The ensemble '{ensemble}' is among its own steps.")
    try:
        config = host.config(step.model_name, version_of(step))
    except ServeError as error:
        raise ModelError(f"A step can't run. {error}") from None
    for inner in config.ensemble_scheduling.step:
        _config_of(inner, ensemble, host)
    return config


def _mapped(config: ModelConfig, kind: str, tensors: dict[str, str]) -> Iterator[tuple[str, Port]]:
    ports = {port.name: port for port in getattr(config, kind)}
    for name, tensor in tensors.items():
        if name not in ports:
            fault = unknown_name(kind, name, list(ports))
            raise ModelError(f"In the {kind}_map for '{config.name}': {fault}")
        yield tensor, ports[name]


def _check_tensors(given: list[tuple[str, Port]], taken: list[tuple[str, Port]]) -> None:
    datatypes: dict[str, str] = {}
    for tensor, port in given:
        if tensor in datatypes:
            raise ModelError(f"The tensor '{tensor}' has more than one source.")
        datatypes[tensor] = port_datatype(port)
    for tensor, port in taken:
        if tensor not in datatypes:
            raise ModelError(f"The tensor '{tensor}' is neither an input nor a step's output.")
        if datatypes[tensor] != port_datatype(port):
            raise ModelError(
                f"The tensor '{tensor}' is given as {datatypes[tensor]}, "
                f"but taken as {port_datatype(port)}."
            )
