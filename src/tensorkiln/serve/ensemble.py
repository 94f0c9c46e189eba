"""The backend for ensembles: each step starts as soon as its inputs are there.

A decoupled step gives a series of values, which are numbered, and so is all that is computed from
them. A step runs once for each number. A tensor that isn't part of a series serves for all.
"""

import graphlib
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import count
from typing import Any

from tensorkiln.dtypes import Array
from tensorkiln.errors import ModelError
from tensorkiln.runtime.arguments import unknown_name
from tensorkiln.serve.backend import Host, Source
from tensorkiln.serve.model_config import ModelConfig, Port, port_datatype
from tensorkiln.serve.protocol import Request, Respond, Response, ServeError, Status

Values = Mapping[str, Array | None]  # by tensor. None stands for one that was left out.


@dataclass(frozen=True, eq=False)
class EnsembleStep:
    """`inputs` and `outputs` map the model's names to those of the ensemble's tensors."""

    model: str
    version: int | None
    inputs: dict[str, str]
    outputs: dict[str, str]
    is_decoupled: bool = False


def version_of(step: Any) -> int | None:
    return step.model_version if step.model_version > 0 else None


def ordered_steps(config: ModelConfig, host: Host) -> list[EnsembleStep]:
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
        steps.append(EnsembleStep(step.model_name, version_of(step), *maps, is_decoupled))
    _check_tensors(given, taken)
    makers = {tensor: step for step in steps for tensor in step.outputs.values()}
    needs = {step: [makers[x] for x in step.inputs.values() if x in makers] for step in steps}
    try:
        return list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        cycle = " -> ".join(step.model for step in error.args[1])
        raise ModelError(f"The steps wait for each other: {cycle}.") from None


def needed_steps(steps: Sequence[EnsembleStep], outputs: Collection[str]) -> list[EnsembleStep]:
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


class _StepSelection:
    """The steps for one choice of outputs. The client is the last of them."""

    def __init__(self, steps: Sequence[EnsembleStep], outputs: tuple[str, ...]) -> None:
        self.client = EnsembleStep("", None, {name: name for name in outputs}, {})
        self.steps = [*needed_steps(steps, outputs), self.client]
        self.series: set[str] = set()
        for step in self.steps:
            if step.is_decoupled or not self.series.isdisjoint(step.inputs.values()):
                self.series.update(step.outputs.values())


class EnsembleBackend:
    resident_bytes = 0

    def __init__(self, source: Source, host: Host) -> None:
        self.config, self.statistics, self.host = source.config, source.statistics, host
        self._steps = ordered_steps(self.config, host)
        if any(step.is_decoupled for step in self._steps):
            self.config.model_transaction_policy.decoupled = True
        self._plan = lru_cache(64)(partial(_StepSelection, self._steps))
        self._inputs = [port.name for port in self.config.input]
        self.runs: set[_Run] = set()

    @property
    def is_ready(self) -> bool:
        return all(self.host.is_ready(step.model, step.version) for step in self._steps)

    def submit(self, request: Request, respond: Respond) -> None:
        plan = self._plan(tuple(request.outputs))
        run = _Run(self, plan, request, respond)
        run.start({name: request.inputs.get(name) for name in self._inputs})

    async def close(self) -> None:
        for run in list(self.runs):
            run.fail(ServeError(f"'{self.config.name}' has been unloaded.", Status.UNAVAILABLE))


class _Run:
    """One request's way through the steps. It is among the ensemble's `runs` until it ends."""

    def __init__(
        self, ensemble: EnsembleBackend, plan: _StepSelection, request: Request, respond: Respond
    ) -> None:
        self._plan, self._host = plan, ensemble.host
        self._statistics, self._runs = ensemble.statistics, ensemble.runs
        self._request, self._respond = request, respond
        self._single: dict[str, Array | None] = {}
        # The values that each step has so far, by number. None is for a step outside any series.
        self._gathered: dict[EnsembleStep, dict[int | None, dict[str, Array | None]]] = {
            step: {None: {}} if plan.series.isdisjoint(step.inputs.values()) else {}
            for step in plan.steps
        }
        self._numbers: defaultdict[EnsembleStep, count[int]] = defaultdict(count)
        self._calls: set[Request] = set()
        self._result: dict[str, Array] | None = None

    def start(self, inputs: Values) -> None:
        self._runs.add(self)
        self._request.started = time.monotonic_ns()
        self._request.on_cancel = self._cancel
        self._calls.add(self._request)  # so that a step which answers at once doesn't end the run
        self._spread(inputs, None)
        self._end_call(self._request)

    def _spread(self, values: Values, number: int | None) -> None:
        if number is None:
            self._single.update(values)
        due = []
        for step, gathered in self._gathered.items():
            tensors = step.inputs.values()
            if number is not None and (mine := {x: values[x] for x in tensors if x in values}):
                gathered.setdefault(number, {}).update(mine)
            for key, own in list(gathered.items()):
                if all(x in own or x in self._single for x in tensors):
                    due.append((step, key, self._single | gathered.pop(key)))
        for step, key, known in due:
            if self in self._runs:
                pairs = ((name, known[tensor]) for name, tensor in step.inputs.items())
                self._call(step, key, {name: x for name, x in pairs if x is not None})

    def _call(self, step: EnsembleStep, number: int | None, inputs: dict[str, Array]) -> None:
        if step is not self._plan.client:
            outer = self._request
            call = Request(inputs, tuple(step.outputs), outer.parameters, outer.id)
            call.window, call.trace = outer.window, outer.trace
            self._calls.add(call)
            respond = partial(self._on_response, step, number, call)
            self._host.submit(step.model, step.version, call, respond)
        elif number is None:
            self._result = inputs
        else:
            self._respond(Response(inputs, is_final=False))

    def _on_response(
        self, step: EnsembleStep, number: int | None, call: Request, got: Response
    ) -> None:
        if got.error:
            self.fail(ServeError(f"In the step '{step.model}': {got.error}", got.error.status))
        elif got.outputs is not None and self in self._runs:
            values = {tensor: got.outputs.get(name) for name, tensor in step.outputs.items()}
            self._spread(values, next(self._numbers[step]) if step.is_decoupled else number)
        if got.is_final:
            self._end_call(call)

    def _end_call(self, call: Request) -> None:
        self._calls.discard(call)
        if not self._calls and self in self._runs:
            self._runs.remove(self)
            duration = time.monotonic_ns() - self._request.started
            self._statistics.count_execution(self._request.rows, duration)
            self._respond(Response(self._result))

    def _cancel(self) -> None:
        self.fail(ServeError("The request was cancelled.", Status.CANCELLED))

    def fail(self, error: ServeError) -> None:
        if self in self._runs:
            self._runs.remove(self)
            self._respond(Response(error=error))
            for call in self._calls - {self._request}:
                call.cancel()
