"""Sequence batching: a sequence's requests run one by one, in one slot, on the state it keeps.

This stands before a model's backend, and passes on at most one request of each sequence at a time.
The backend joins those of different sequences into batches, as it would any others.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Protocol

from tensorkiln.dtypes import Array
from tensorkiln.serve.backend import Backend, Source
from tensorkiln.serve.inference import flag
from tensorkiln.serve.model_config import instance_count
from tensorkiln.serve.protocol import Request, Respond, Response, ServeError, Slot, Status
from tensorkiln.serve.scheduling import MICROSECOND
from tensorkiln.serve.sequence_tensors import Controls, SequenceId, initial_state
from tensorkiln.serve.served_model import as_serve_error

DEFAULT_IDLE_MICROSECONDS = 1_000_000  # Triton's
MAX_ID_LENGTH = 128  # of a string, as in Triton


class StatefulBackend(Backend, Protocol):
    @property
    def overwrites_state(self) -> bool:
        """Whether a run that fails may leave the state half written."""

    def incarnation(self, instance: int) -> int | None:
        """It changes when an instance restarts, and so forgets. It is None while that is down."""


@dataclass(eq=False)
class _Step:
    request: Request
    respond: Respond
    controls: dict[str, Array]
    is_start: bool
    is_end: bool
    outputs: Collection[str]  # those that the client asked for


@dataclass(eq=False)
class _Sequence:
    id: SequenceId
    waiting: deque[_Step] = field(default_factory=deque)
    running: _Step | None = None
    is_open: bool = True  # its last request so far isn't an end
    slot: Slot | None = None
    incarnation: int | None = None  # of its instance, as the sequence began
    state: dict[str, Array] = field(default_factory=dict)  # by the inputs' names
    idle_timer: asyncio.TimerHandle | None = None


class SequenceBatcher:
    def __init__(self, source: Source, backend: StatefulBackend, max_queue: int) -> None:
        config = self.config = backend.config
        batching = config.sequence_batching
        self._backend, self._max_queue = backend, max_queue
        self._controls, self._initial = Controls(config), initial_state(config, source.folder)
        self._state_inputs = {state.output_name: state.input_name for state in batching.state}
        idle = batching.max_sequence_idle_microseconds or DEFAULT_IDLE_MICROSECONDS
        batching.max_sequence_idle_microseconds, self._max_idle = idle, idle * MICROSECOND
        self._slots = max(batching.oldest.max_candidate_sequences or config.max_batch_size, 1)
        self._taken: list[set[int]] = [set() for _ in range(instance_count(config))]
        self._sequences: dict[SequenceId, _Sequence] = {}
        self._backlog: dict[_Sequence, None] = {}  # those that wait for a slot, oldest first
        self._waiting = 0
        self._loop = asyncio.get_running_loop()

    @property
    def has_sequences(self) -> bool:
        return bool(self._sequences)

    @property
    def is_ready(self) -> bool:
        return self._backend.is_ready

    @property
    def resident_bytes(self) -> int:
        return self._backend.resident_bytes

    def submit(self, request: Request, respond: Respond) -> None:
        id = _sequence_id(request, self.config.name)
        is_start, is_end = (flag(request.parameters, f"sequence_{x}") for x in ("start", "end"))
        sequence = self._sequences.get(id)
        if not (is_start or (sequence and sequence.is_open)):
            # Clients search for the first sentence, which is Triton's.
            raise ServeError(
                f"inference request for sequence {id} to model '{self.config.name}' must specify "
                "the START flag on the first request of the sequence. If it had begun, it has "
                f"ended, failed, been idle for {self._max_idle:g} s, or lost its model to a reload."
            )
        if request.rows != 1:
            raise ServeError(f"A request in a sequence has one row, not {request.rows}.")
        # A full queue mustn't stop the sequences that can run, since they are what empties it.
        can_run = sequence and sequence.slot and not sequence.waiting
        if self._waiting >= self._max_queue and not can_run:
            raise ServeError(f"The queue of '{self.config.name}' is full.", Status.UNAVAILABLE)
        controls = self._controls.inputs(id, is_start, is_end)
        step = _Step(request, respond, controls, is_start, is_end, request.outputs)
        if sequence is None:
            sequence = self._sequences[id] = _Sequence(id)
            self._backlog[sequence] = None
        sequence.is_open = not is_end
        sequence.waiting.append(step)
        self._waiting += 1
        request.on_cancel = partial(self._withdraw, sequence, step)
        if sequence.slot:
            self._advance(sequence)
        else:
            self._fill_slots()

    def _fill_slots(self) -> None:
        while self._backlog and (slot := self._take_slot()):
            del self._backlog[sequence := next(iter(self._backlog))]
            sequence.slot = slot
            self._advance(sequence)

    def _take_slot(self) -> Slot | None:
        """The first place of the emptiest instance, and if possible of one that is up."""
        free = [n for n, taken in enumerate(self._taken) if len(taken) < self._slots]
        if not free:
            return None
        best = min(free, key=lambda n: (self._backend.incarnation(n) is None, len(self._taken[n])))
        position = next(n for n in count() if n not in self._taken[best])
        self._taken[best].add(position)
        return Slot(best, position)

    def _advance(self, sequence: _Sequence) -> None:
        if sequence.running:
            return
        if sequence.idle_timer:
            sequence.idle_timer.cancel()
            sequence.idle_timer = None
        if sequence.waiting:
            if sequence.slot:
                self._waiting -= 1
                self._run(sequence, sequence.waiting.popleft(), sequence.slot)
        elif sequence.is_open:
            sequence.idle_timer = self._loop.call_later(self._max_idle, self._forget, sequence)
        else:
            self._forget(sequence)

    def _forget(self, sequence: _Sequence) -> None:
        sequence.idle_timer = None
        if self._sequences.get(sequence.id) is sequence:
            del self._sequences[sequence.id]
        self._backlog.pop(sequence, None)
        if sequence.slot:
            self._taken[sequence.slot.instance].remove(sequence.slot.position)
            sequence.slot = None
            self._fill_slots()

    def _run(self, sequence: _Sequence, step: _Step, slot: Slot) -> None:
        request, incarnation = step.request, self._backend.incarnation(slot.instance)
        sequence.running, request.on_cancel, request.slot = step, None, slot
        if step.is_start:
            sequence.incarnation = incarnation
            sequence.state = {name: array.copy() for name, array in self._initial.items()}
        request.inputs = {**request.inputs, **step.controls, **sequence.state}
        request.outputs = tuple(dict.fromkeys([*step.outputs, *self._state_inputs]))
        respond = partial(self._on_response, sequence, step)
        try:
            if incarnation != sequence.incarnation:
                message = f"Sequence {sequence.id} has ended, because its worker died."
                raise ServeError(message, Status.UNAVAILABLE)
            self._backend.submit(request, respond)
        except Exception as error:
            # Answering later keeps a long line of refusals from recursing.
            self._loop.call_soon(respond, Response(error=as_serve_error(error)))

    def _on_response(self, sequence: _Sequence, step: _Step, response: Response) -> None:
        step.request.outputs = step.outputs
        if response.outputs:
            self._keep_state(sequence, step, response.outputs)
        if response.is_final and self._is_broken_by(step, response.error):
            self._abort(sequence, 0)
        step.respond(response)
        if response.is_final:
            sequence.running = None
            self._advance(sequence)

    def _keep_state(self, sequence: _Sequence, step: _Step, outputs: dict[str, Array]) -> None:
        for name, input_name in self._state_inputs.items():
            if name in outputs:
                sequence.state[input_name] = outputs[name]
                if name in step.outputs:  # the next run may overwrite it before it has been sent
                    outputs[name] = outputs[name].copy()

    def _is_broken_by(self, step: _Step, error: ServeError | None) -> bool:
        """A sequence outlives a request that the model rejects, and keeps the state that it had."""
        if step.request.is_cancelled or error is None:
            return step.request.is_cancelled
        return step.is_start or error.status is Status.UNAVAILABLE or self._backend.overwrites_state

    def _withdraw(self, sequence: _Sequence, step: _Step) -> None:
        position = sequence.waiting.index(step)
        del sequence.waiting[position]
        self._waiting -= 1
        self._abort(sequence, position)
        step.respond(Response(error=ServeError("The request was cancelled.", Status.CANCELLED)))
        self._advance(sequence)

    def _abort(self, sequence: _Sequence, position: int) -> None:
        """End a sequence at that place in its queue. What follows fails, up to the next start."""
        waiting, failed = sequence.waiting, []
        while position < len(waiting) and not waiting[position].is_start:
            failed.append(waiting[position])
            del waiting[position]
        if position == len(waiting):
            sequence.is_open = False
        message = f"Sequence {sequence.id} has ended, because a request failed or was cancelled."
        self._fail(failed, message, Status.CANCELLED)

    def _fail(self, steps: Collection[_Step], message: str, status: Status) -> None:
        """They are answered later, so that no callback finds a sequence half changed."""
        self._waiting -= len(steps)
        for step in steps:
            step.request.on_cancel = None
            self._loop.call_soon(step.respond, Response(error=ServeError(message, status)))

    async def close(self) -> None:
        self._backlog.clear()
        for sequence in list(self._sequences.values()):
            self._fail(sequence.waiting, "The model was unloaded.", Status.UNAVAILABLE)
            sequence.waiting.clear()
            sequence.is_open = False
            self._advance(sequence)
        await self._backend.close()


def _sequence_id(request: Request, model: str) -> SequenceId:
    id = request.parameters.get("sequence_id", 0)
    if type(id) is int and 0 < id < 2**64:
        return id
    if isinstance(id, str) and 0 < len(id) <= MAX_ID_LENGTH:
        return id
    raise ServeError(
        f"inference request to model '{model}' must specify a non-zero or non-empty correlation "
        f"ID. That is the parameter sequence_id: a number from 1 to 2^64 - 1, or a string of up to "
        f"{MAX_ID_LENGTH} characters."
    )
