"""A model's own metrics. Their values are kept by the server."""

import math
from collections.abc import Iterable, Mapping

from tensorkiln.serve.python.messages import MetricKind
from tensorkiln.serve.python.worker.errors import TritonModelException, as_text
from tensorkiln.serve.python.worker.link import current

_OPERATIONS = {
    "counter": ("increment", "value"),
    "gauge": ("increment", "set", "value"),
    "histogram": ("observe",),
}


class Metric:
    """Updates don't wait for the server."""

    def __init__(self, kind: MetricKind, position: int) -> None:
        self._kind, self._position = kind, position

    def increment(self, value: float) -> None:
        if self._kind == "counter" and (value < 0 or math.isnan(value)):
            raise TritonModelException(f"A counter can only grow, so it can't take {value}.")
        self._update("increment", value)

    def set(self, value: float) -> None:
        self._update("set", value)

    def observe(self, value: float) -> None:
        self._update("observe", value)

    def value(self) -> float:
        self._check("value")
        return float(current().ask("read_metric", self._position))

    def _update(self, operation: str, value: float) -> None:
        self._check(operation)
        current().tell("update_metric", self._position, operation, float(value))

    def _check(self, operation: str) -> None:
        if operation not in _OPERATIONS[self._kind]:
            raise TritonModelException(f"A {self._kind} has no {operation}().")


class MetricFamily:
    COUNTER, GAUGE, HISTOGRAM = _OPERATIONS

    def __init__(self, name: str, description: str, kind: MetricKind) -> None:
        if kind not in _OPERATIONS:
            raise TritonModelException(f"kind must be COUNTER, GAUGE or HISTOGRAM, not {kind!r}.")
        self._name, self._kind = as_text(name), kind
        current().ask("add_family", self._name, as_text(description), kind)

    def Metric(
        self, labels: Mapping[str, object] | None = None, buckets: Iterable[float] | None = None
    ) -> Metric:
        texts = {as_text(name): as_text(value) for name, value in (labels or {}).items()}
        bounds = None if buckets is None else [float(bound) for bound in buckets]
        return Metric(self._kind, current().ask("add_metric", self._name, texts, bounds))
