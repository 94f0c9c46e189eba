"""Checks what a caller submits, so that most faults are found before it joins the queue."""

from collections.abc import Hashable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from tensorkiln.binding import bind_sizes
from tensorkiln.dtypes import Array
from tensorkiln.errors import KilnError
from tensorkiln.runtime.aliasing import refuse_overlaps
from tensorkiln.runtime.arguments import callers_arrays, input_arrays, output_arrays
from tensorkiln.runtime.engine import MAX_PLANS, Shapes
from tensorkiln.runtime.image import Image
from tensorkiln.runtime.interface import check_out, encode_inputs
from tensorkiln.runtime.runner.batching import Batching
from tensorkiln.runtime.runner.queue import Request
from tensorkiln.symbolic import evaluate, symbols_of


class ShapeInfo(NamedTuple):
    """What follows from a request's shapes. An output's size is None if it depends on data."""

    rows: int
    key: Hashable
    output_shapes: tuple[tuple[Any, ...], ...]


class Task(NamedTuple):
    """A request's payload. The arrays view the caller's memory, and keep it alive."""

    inputs: list[Array]
    out: dict[str, Array]
    form: ShapeInfo


class Admission:
    def __init__(self, image: Image, batching: Batching | None) -> None:
        self._image, self._batching = image, batching
        self._ports: Image | Batching = batching or image
        self._form = lru_cache(MAX_PLANS)(lambda shapes: _form(image, batching, shapes))

    def request(self, inputs: Mapping[str, Any], out: Mapping[str, Any] | None) -> Request:
        """A request for the queue, which has failed already if its arguments are wrong."""
        try:
            task = self._task(inputs, out)
        except KilnError as error:
            failed = Request(None)
            failed.set_exception(without_frames(error))
            return failed
        key = task.form.key
        if self._batching and key is not None:
            key = key, self._batching.shared_values(task.inputs)
        return Request(task, task.form.rows, key)

    def output_shapes(self, inputs: Mapping[str, Array]) -> dict[str, tuple[Any, ...]]:
        """For a model that takes only tensors. A size is None if it depends on data."""
        form = self._form(tuple([inputs[port.name].shape for port in self._ports.inputs]))
        names = (port.name for port in self._ports.outputs)
        return dict(zip(names, form.output_shapes, strict=True))

    def _task(self, given: Mapping[str, Any], out: Mapping[str, Any] | None) -> Task:
        if interface := self._image.interface:
            check_out(interface, out)
            given = encode_inputs(interface, self._image.inputs, given)
        if self._image.device_code and (task := _task_on_gpu(self._image, given, out)):
            return task
        # A cache that is updated where it lies is a view with gaps, which mustn't be copied here.
        caches = [
            x.input for x in self._image.aliases if isinstance(out, Mapping) and x.output in out
        ]
        inputs = input_arrays(self._ports.inputs, given, in_place=caches)
        form = self._form(tuple([array.shape for array in inputs]))
        if out is None:
            return Task(inputs, {}, form)
        shapes = [None if None in shape else shape for shape in form.output_shapes]
        buffers = output_arrays(self._ports.outputs, shapes, out)
        refuse_overlaps(
            buffers, callers_arrays(self._image.inputs, given, inputs), self._image.aliases
        )
        return Task(inputs, buffers, form)


def _task_on_gpu(image: Image, given: Mapping[str, Any], out: Any) -> Task | None:
    """A request with tensors on a GPU runs by itself, and the engine checks the rest of it.

    They are taken on the caller's thread, since that decides which stream they wait for.
    """
    from tensorkiln.runtime.gpu.arguments import device_arrays, input_tensors

    resident, resident_out = device_arrays(given), device_arrays(out)
    if not (resident or resident_out):
        return None
    inputs: list[Any] = input_tensors(image.inputs, {**given, **resident} if resident else given)
    buffers: Any = {**out, **resident_out} if resident_out else out
    return Task(inputs, buffers, ShapeInfo(1, None, ()))


def _form(image: Image, batching: Batching | None, shapes: Shapes) -> ShapeInfo:
    ports: Image | Batching = batching or image
    sizes = bind_sizes(ports.inputs, shapes, ())
    key = batching.key(shapes) if batching else None
    rows = 1
    if batching and key is not None:
        # The requirements are for the shapes that the model is really run with.
        rows, shapes = batching.rows(shapes), batching.as_run(shapes)
    bind_sizes(image.inputs, shapes, image.requirements)
    output_shapes = tuple(
        tuple(evaluate(n, sizes) if symbols_of(n) <= sizes.keys() else None for n in port.shape)
        for port in ports.outputs
    )
    return ShapeInfo(rows, key, output_shapes)


def without_frames(error: BaseException) -> BaseException:
    """A traceback would keep buffers alive, those of the other requests in a batch too."""
    error.__context__ = error.__cause__ = None
    return error.with_traceback(None)
