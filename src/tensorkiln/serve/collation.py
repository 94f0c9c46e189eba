"""Joins requests for a compiled model whose tensors don't all have the rows along axis 0.

A ragged input is flattened, and `batch_input`s tell the model where each request lies in it. A
sequence's state may have its rows along any axis. The runner's own batcher serves all other models.
"""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.runtime.cancellation import RunCancelledError, cancelled_when
from tensorkiln.runtime.runner.queue import Request
from tensorkiln.runtime.runner.scheduler import Execute
from tensorkiln.serve.datatypes import DTYPES
from tensorkiln.serve.model_config import ModelConfig, port_datatype

Tensors = dict[str, Array]


class Collator:
    """In a request every tensor has its rows along axis 0. `axes` says where the model differs.

    The `shared` inputs have no rows. `admit` makes the runner's request for a joined batch.
    """

    def __init__(
        self,
        config: ModelConfig,
        axes: Mapping[str, int],
        shared: Collection[str],
        admit: Callable[[Tensors], Request],
    ) -> None:
        self._axes, self._shared, self._admit = axes, shared, admit
        self._ragged = {port.name for port in config.input if port.allow_ragged_batch}
        self._batch_inputs = list(config.batch_input)
        dims = {port.name: list(port.dims) for port in config.output}
        self._scattered = {
            name: (rule.source_input[0], dims[name])
            for rule in config.batch_output
            for name in rule.target_name
        }

    def request(self, inputs: Tensors, rows: int) -> Request:
        key = frozenset((name, self._what_must_agree(name, x)) for name, x in inputs.items())
        return Request(inputs, rows, key)

    def _what_must_agree(self, name: str, array: Array) -> Hashable:
        if name in self._ragged:
            return None
        return tuple(array.flat) if name in self._shared else array.shape[1:]

    def execute(self, run: Execute, batch: Sequence[Request]) -> None:
        """If a batch fails, its halves run again, until the requests at fault are alone."""
        joined = self._admit(self._join([request.payload for request in batch]))
        if not joined.done():
            with cancelled_when(lambda: all(request.is_abandoned for request in batch)):
                run([joined])
        if (error := joined.exception()) is None:
            results = self._split(dict(joined.result().items()), batch)
            for request, outputs in zip(batch, results, strict=True):
                request.succeed(outputs)
        elif len(batch) == 1 or isinstance(error, RunCancelledError):
            for request in batch:
                request.fail(error)
        else:
            self.execute(run, batch[: len(batch) // 2])
            self.execute(run, batch[len(batch) // 2 :])

    def _join(self, requests: Sequence[Tensors]) -> Tensors:
        joined = {}
        for name, first in requests[0].items():
            if name in self._ragged:
                joined[name] = np.concatenate([x[name] for x in requests], axis=None)
            elif name in self._shared:
                joined[name] = first
            else:
                whole = np.concatenate([x[name] for x in requests]) if requests[1:] else first
                joined[name] = np.moveaxis(whole, 0, self._axes.get(name, 0))
        for rule in self._batch_inputs:
            value = _batch_input(rule, [x[rule.source_input[0]] for x in requests])
            joined |= dict.fromkeys(rule.target_name, value)
        return joined

    def _split(self, outputs: Mapping[str, Any], batch: Sequence[Request]) -> list[Tensors]:
        """Each part is a copy, unless it is the whole. A view would keep the others' rows alive."""
        results: list[Tensors] = [{} for _ in batch]
        for name, array in outputs.items():
            if name in self._scattered:
                parts = self._scatter(name, array, batch)
            elif not isinstance(array, np.ndarray) or not array.ndim:
                continue  # it has no rows, and so isn't served
            else:
                array = np.moveaxis(array, self._axes.get(name, 0), 0)
                parts = _cut(array, [x.rows for x in batch]) if batch[1:] else [array]
            for result, part in zip(results, parts, strict=False):
                result[name] = part.copy() if batch[1:] else part
        return results

    def _scatter(self, name: str, array: Array, batch: Sequence[Request]) -> list[Array]:
        """Each size that varies is that of the same axis in the source."""
        source, dims = self._scattered[name]
        given = (request.payload[source].shape for request in batch)
        shapes = [[x[0], *(x[n] if d < 0 else d for n, d in enumerate(dims, 1))] for x in given]
        parts = _cut(array.ravel(), [int(np.prod(shape)) for shape in shapes])
        return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=False)]


def _cut(array: Array, lengths: Sequence[int]) -> list[Array]:
    """There are no parts if the lengths don't add up, and the backend then says what is missing."""
    return np.split(array, np.cumsum(lengths[:-1], dtype=int)) if len(array) == sum(lengths) else []


def _batch_input(rule: Any, sources: Sequence[Array]) -> Array:
    counts = [source.size for source in sources]
    shapes = [source.shape[1:] for source in sources for _ in range(len(source))]
    values: Any
    match rule.kind:
        case rule.BATCH_ELEMENT_COUNT:
            values = counts
        case rule.BATCH_ACCUMULATED_ELEMENT_COUNT:
            values = np.cumsum(counts)
        case rule.BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO:
            values = np.cumsum([0, *counts])
        case rule.BATCH_MAX_ELEMENT_COUNT_AS_SHAPE:
            values = np.zeros(max(counts))
        case rule.BATCH_ITEM_SHAPE:
            values = shapes
        case _:
            values = np.ravel(shapes)
    return np.asarray(values).astype(DTYPES[port_datatype(rule)])
