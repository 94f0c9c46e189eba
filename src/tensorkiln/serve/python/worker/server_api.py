"""The server's log, model repository and metrics, as a model sees them."""

import logging
import math
from collections.abc import Iterable, Mapping
from enum import IntEnum
from functools import partial

from tensorkiln.serve.python.channel import MetricKind
from tensorkiln.serve.python.worker.errors import TritonModelException, as_text
from tensorkiln.serve.python.worker.link import current

_OPERATIONS = {
    "counter": ("increment", "value"),
    "gauge": ("increment", "set", "value"),
    "histogram": ("observe",),
}


class Logger:
    class LogLevel(IntEnum):
        VERBOSE, INFO, WARNING, ERROR = logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR

    VERBOSE, INFO, WARNING, ERROR = LogLevel

    @staticmethod
    def log(message: object, level: int = logging.INFO) -> None:
        try:
            link = current()
        except TritonModelException:  # this is a process that the model started
            logging.getLogger(__name__).log(level, "%s", as_text(message))
        else:
            if level >= link.log_level:
                link.tell("log", int(level), as_text(message))

    log_verbose = staticmethod(partial(log, level=VERBOSE))
    log_info = staticmethod(partial(log, level=INFO))
    log_warn = staticmethod(partial(log, level=WARNING))
    log_error = staticmethod(partial(log, level=ERROR))


def get_model_dir() -> str:
    """The folder of the model's version."""
    return str(current().model_file.parent)


def load_model(
    model_name: str | bytes, config: str = "", files: Mapping[str, bytes] | None = None
) -> None:
    contents = {as_text(path): bytes(data) for path, data in files.items()} if files else None
    current().ask("load", as_text(model_name), as_text(config) if config else None, contents)


def unload_model(model_name: str | bytes, unload_dependents: bool = False) -> None:
    current().ask("unload", as_text(model_name), bool(unload_dependents))


def is_model_ready(model_name: str | bytes, model_version: str = "") -> bool:
    version = int(model_version) if model_version else None
    return bool(current().ask("is_ready", as_text(model_name), version))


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
