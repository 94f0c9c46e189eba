"""The backend for ensembles: each step starts as soon as its inputs are there.

A decoupled step gives a series of values, which are numbered, and so is all that is computed from
them. A step runs once for each number. A tensor that isn't part of a series serves for all.
"""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from itertools import count

from tensorkiln.dtypes import Array
from tensorkiln.serve.backend import Host, Request, Respond, Response, ServeError, Source, Status
from tensorkiln.serve.statistics import Statistics
from tensorkiln.serve.wiring import Step, needed_steps, wire

Values = Mapping[str, Array | None]  # by tensor. None stands for one that was left out.


class _Plan:
    """The steps for one choice of outputs. The client is the last of them."""

    def __init__(self, steps: Sequence[Step], outputs: tuple[str, ...]) -> None:
        self.client = Step("", None, {name: name for name in outputs}, {})
        self.steps = [*needed_steps(steps, outputs), self.client]
        self.series: set[str] = set()
        for step in self.steps:
            if step.is_decoupled or not self.series.isdisjoint(step.inputs.values()):
                self.series.update(step.outputs.values())


class Ensemble:
    def __init__(self, source: Source, host: Host) -> None:
        self.config, self._statistics, self._host = source.config, source.statistics, host
        self._steps = wire(self.config, host)
        if any(step.is_decoupled for step in self._steps):
            self.config.model_transaction_policy.decoupled = True
        self._plan = lru_cache(64)(partial(_Plan, self._steps))
        self._inputs = [port.name for port in self.config.input]
        self._runs: set[_Run] = set()

    @property
    def is_ready(self) -> bool:
        return all(self._host.is_ready(step.model, step.version) for step in self._steps)

    def submit(self, request: Request, respond: Respond) -> None:
        plan = self._plan(tuple(request.outputs))
        run = _Run(plan, self._host, self._statistics, self._runs, request, respond)
        run.start({name: request.inputs.get(name) for name in self._inputs})

    async def close(self) -> None:
        for run in list(self._runs):
            run.fail(ServeError(f"'{self.config.name}' has been unloaded.", Status.UNAVAILABLE))


class _Run:
    """One request's way through the steps. It is among `runs` until it has been answered."""

    def __init__(
        self,
        plan: _Plan,
        host: Host,
        statistics: Statistics,
        runs: set["_Run"],
        request: Request,
        respond: Respond,
    ) -> None:
        self._plan, self._host, self._statistics, self._runs = plan, host, statistics, runs
        self._request, self._respond = request, respond
        self._single: dict[str, Array | None] = {}
        # The values that each step has so far, by number. None is for a step outside any series.
        self._gathered: dict[Step, dict[int | None, dict[str, Array | None]]] = {
            step: {None: {}} if plan.series.isdisjoint(step.inputs.values()) else {}
            for step in plan.steps
        }
        self._numbers: defaultdict[Step, count[int]] = defaultdict(count)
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

    def _call(self, step: Step, number: int | None, inputs: dict[str, Array]) -> None:
        if step is not self._plan.client:
            outer = self._request
            call = Request(inputs, tuple(step.outputs), outer.parameters, outer.id)
            self._calls.add(call)
            respond = partial(self._on_response, step, number, call)
            self._host.submit(step.model, step.version, call, respond)
        elif number is None:
            self._result = inputs
        else:
            self._respond(Response(inputs, is_final=False))

    def _on_response(self, step: Step, number: int | None, call: Request, got: Response) -> None:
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
