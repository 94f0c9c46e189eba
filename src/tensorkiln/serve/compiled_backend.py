"""The backend for ONNX and saved models: compile, then hand requests to a Runner."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np

from tensorkiln import api
from tensorkiln.api.saving import load_program
from tensorkiln.dtypes import Array
from tensorkiln.errors import ClosedError, InputError, ModelError, QueueFullError, UnsupportedError
from tensorkiln.formats.files import is_saved_file
from tensorkiln.runtime.arguments import unknown_name
from tensorkiln.runtime.cancellation import RunCancelledError
from tensorkiln.runtime.runner import queue
from tensorkiln.runtime.runner.scheduler import Execute, Replica
from tensorkiln.serve import model_config
from tensorkiln.serve.backend import Host, Source
from tensorkiln.serve.datatypes import DATATYPES
from tensorkiln.serve.model_config import ModelConfig, Port, port_datatype
from tensorkiln.serve.protocol import Request, Respond, Response, ServeError, Status
from tensorkiln.serve.served_model import MICROSECOND, as_serve_error
from tensorkiln.signature import ANY_RANK, TensorSpec, input_slots, specs_of

log = logging.getLogger(__name__)

# Compiles would only take turns at the GIL, and each holds a model's worth of memory.
_COMPILER = ThreadPoolExecutor(1, "kiln-compile")

_encoded = np.frompyfunc(str.encode, 1, 1)


async def load_compiled(source: Source, host: Host, *, recompile: bool) -> "CompiledBackend":
    config = source.config
    if config.model_transaction_policy.decoupled:
        raise ModelError("model_transaction_policy: only a Python model can be decoupled.")
    threads = _thread_count(config) or host.settings.threads
    gpus = await asyncio.to_thread(model_config.assign_gpus, config)
    if gpus and any(group.kind != group.KIND_GPU for group in config.instance_group):
        log.warning("'%s' runs on its GPUs alone, without its other instances", config.name)
    opening = _COMPILER.submit(_open, source.file, gpus, threads, recompile)
    executable = await asyncio.wrap_future(opening)
    complete_config(config, executable)
    replicas = gpus or sum(group.count for group in config.instance_group)
    return CompiledBackend(source, executable, replicas, host.settings.max_queue)


def _thread_count(config: ModelConfig) -> int:
    parameter = config.parameters.get("intra_op_thread_count")
    text = parameter.string_value if parameter else "0"
    if not text.isdecimal():
        raise ModelError(f"intra_op_thread_count must be a whole number, not '{text}'.")
    return int(text)


def _open(file: Path, gpus: list[str], threads: int | None, recompile: bool) -> api.Executable:
    target = model_config.common_target(gpus) if gpus else "cpu"
    thing = api.load(file, threads=threads, recompile=recompile) if is_saved_file(file) else file
    if isinstance(thing, np.ndarray):
        raise ModelError(f"'{file.name}' holds an array, not a model.")
    if isinstance(thing, api.Executable):
        if not gpus or thing.target == target:
            return thing
        thing = load_program(file)
    return api.compile(thing, target=target, threads=threads)


class _Runner(api.Runner):
    """A runner whose replicas pass each batch through `watch`."""

    def __init__(self, executable: api.Executable, watch: Callable[..., None], **options: Any):
        self._watch = watch
        super().__init__(executable, **options)

    def _watched(self, replica: Replica) -> Replica:
        watch = self._watch

        @contextmanager
        def watched() -> Iterator[Execute]:
            with replica() as execute:
                yield partial(watch, execute)

        return watched


class CompiledBackend:
    is_ready = True

    def __init__(
        self, source: Source, executable: api.Executable, replicas: int | list[str], max_queue: int
    ) -> None:
        self.config, self._statistics = source.config, source.statistics
        self.target = executable.target
        self._post = asyncio.get_running_loop().call_soon_threadsafe
        self._unanswered: dict[Future[Any], tuple[Request, Respond]] = {}
        self._running: set[Future[Any]] = set()
        self._runner = self._start_runner(executable, replicas, max_queue)

    def _start_runner(
        self, executable: api.Executable, replicas: int | list[str], max_queue: int
    ) -> api.Runner:
        config, batching = self.config, self.config.dynamic_batching
        runner = partial(
            _Runner,
            executable,
            self._run_batch,
            replicas=replicas,
            max_queue=batching.default_queue_policy.max_queue_size or max_queue,
            max_wait=batching.max_queue_delay_microseconds * MICROSECOND,
        )
        # The batcher is also what lets a model with a fixed batch take any number of rows.
        is_fixed = any(x.shape and isinstance(x.shape[0], int) for x in executable.inputs)
        if config.max_batch_size and (config.HasField("dynamic_batching") or is_fixed):
            try:
                return runner(max_batch=config.max_batch_size)
            except InputError as error:
                reason = str(error).partition("\n")[0]
                log.warning("'%s' runs each request by itself: %s", config.name, reason)
        return runner()

    def submit(self, request: Request, respond: Respond) -> None:
        inputs = {name: x if x.flags.aligned else x.copy() for name, x in request.inputs.items()}
        try:
            future = self._runner.submit(inputs, timeout=request.timeout)
        except (QueueFullError, ClosedError) as error:
            raise self._explained(error) from None
        self._unanswered[future] = request, respond
        request.on_cancel = cast(queue.Request, future).abandon
        future.add_done_callback(self._on_done)

    def _run_batch(self, execute: Execute, batch: Sequence[queue.Request]) -> None:
        """Runs on a replica's thread, and wakes the event loop once for the whole batch."""
        self._running.update(batch)
        started = time.monotonic_ns()
        self._mark_started(batch, started)
        try:
            execute(batch)
        finally:
            self._post(self._finish_batch, list(batch), started, time.monotonic_ns() - started)

    def _mark_started(self, batch: Sequence[Future[Any]], started: int) -> list[Request]:
        requests = [pair[0] for future in batch if (pair := self._unanswered.get(future))]
        for request in requests:
            request.started = started
        return requests

    def _on_done(self, future: Future[Any]) -> None:
        if future not in self._running:
            self._post(self._answer, future)

    def _finish_batch(self, batch: Sequence[Future[Any]], started: int, duration: int) -> None:
        self._running.difference_update(batch)
        requests = self._mark_started(batch, started)  # the replica may have outrun `submit`
        self._statistics.count_execution(sum(request.rows for request in requests), duration)
        for future in batch:
            if future.done():
                self._answer(future)

    def _answer(self, future: Future[Any]) -> None:
        if future not in self._unanswered:
            return
        request, respond = self._unanswered.pop(future)
        if future.cancelled() or isinstance(future.exception(), RunCancelledError):
            respond(Response(error=ServeError("The request was cancelled.", Status.CANCELLED)))
        elif error := future.exception():
            respond(Response(error=self._explained(error)))
        else:
            outputs = future.result()
            given = ((name, outputs[name]) for name in request.outputs)
            respond(Response({name: _as_sent(x) for name, x in given if x is not None}))

    def _explained(self, error: BaseException) -> ServeError:
        name = self.config.name
        match error:
            case InputError():
                return ServeError(str(error))
            case QueueFullError():
                return ServeError(f"The queue of '{name}' is full.", Status.UNAVAILABLE)
            case ClosedError():
                return ServeError(f"'{name}' has been unloaded.", Status.UNAVAILABLE)
            case TimeoutError():
                return ServeError(
                    f"The timeout expired in the queue of '{name}'.", Status.UNAVAILABLE
                )
        return as_serve_error(error)

    async def close(self) -> None:
        """Any request that is left has outlasted the drain timeout."""
        for future in list(self._unanswered):
            cast(queue.Request, future).abandon()
        await asyncio.to_thread(self._runner.close, cancel_pending=True)
        del self._runner  # breaks a cycle, which would keep the weights until a collection


def _as_sent(array: Array) -> Array:
    return np.asarray(_encoded(array), object) if array.dtype.hasobject else array


def complete_config(config: ModelConfig, executable: api.Executable) -> None:
    """Adds missing inputs, and checks the rest. If it lists outputs, only those are served."""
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
        port.data_type = port.data_type or model_config.config_datatype(datatype)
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
        shape = list(model_config.full_shape(config, declared))
        raise ModelError(
            f"The config's dims give '{port.name}' the shape {shape}, "
            f"with a max_batch_size of {config.max_batch_size}, but the model has {spec}."
        )
