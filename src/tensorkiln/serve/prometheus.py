"""Shows the models' statistics to Prometheus, under Triton's names."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import accumulate
from types import SimpleNamespace
from typing import cast

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.exposition import generate_latest
from prometheus_client.registry import Collector

from tensorkiln.serve.backend import BUCKETS, Statistics
from tensorkiln.serve.served_model import Model

_LABELS = ("model", "version")
_COUNTERS: dict[str, tuple[str, Callable[[Statistics], int]]] = {
    "request_success": ("Requests that succeeded", lambda x: x.successes),
    "count": ("Rows that were inferred", lambda x: x.rows),
    "exec_count": ("Batches that were run", lambda x: x.executions),
    "request_duration_us": ("Time from request to answer", lambda x: x.success_time // 1000),
    "queue_duration_us": ("Time that requests waited to start", lambda x: x.queue_time // 1000),
    "compute_input_duration_us": ("Counted as part of the inference", lambda x: 0),
    "compute_infer_duration_us": ("Time that requests ran", lambda x: x.compute_time // 1000),
    "compute_output_duration_us": ("Counted as part of the inference", lambda x: 0),
}
_HISTOGRAMS: dict[str, tuple[str, Callable[[Statistics], tuple[list[int], int]]]] = {
    "request": ("Time from request to answer", lambda x: (x.success_times, x.success_time)),
    "queue": ("Time that requests waited to start", lambda x: (x.queue_times, x.queue_time)),
    "compute": ("Time that requests ran", lambda x: (x.compute_times, x.compute_time)),
}
_BOUNDS = [*(str(bound / 1e9) for bound in BUCKETS), "+Inf"]
_STATES = ("ready", "unready", "loading", "failed", "unloaded")


class ModelMetrics(Collector):
    def __init__(self, models: Callable[[], Iterable[Model]]) -> None:
        self._models = models

    def collect(self) -> Iterator[Metric]:
        models = {(_label(model.name), str(model.version)): model for model in self._models()}
        for name, (meaning, read) in _COUNTERS.items():
            counter = CounterMetricFamily(f"nv_inference_{name}", meaning, labels=_LABELS)
            for labels, model in models.items():
                counter.add_metric(labels, read(model.statistics))
            yield counter
        failures = CounterMetricFamily(
            "nv_inference_request_failure", "Requests that failed", labels=(*_LABELS, "reason")
        )
        pending = GaugeMetricFamily(
            "nv_inference_pending_request_count", "Requests that wait to start", labels=_LABELS
        )
        for labels, model in models.items():
            for reason, count in model.statistics.failures.items():
                failures.add_metric((*labels, reason), count)
            pending.add_metric(labels, sum(not request.started for request in model.requests))
        yield from (failures, pending)
        for name, (meaning, times) in _HISTOGRAMS.items():
            histogram = HistogramMetricFamily(
                f"kiln_{name}_duration_seconds", meaning, labels=_LABELS
            )
            for labels, model in models.items():
                counts, total = times(model.statistics)
                buckets = list(zip(_BOUNDS, accumulate(counts), strict=True))
                histogram.add_metric(labels, buckets, total / 1e9)
            yield histogram


class StateMetrics(Collector):
    """These cover the models that aren't loaded too, which are the ones to raise an alarm about."""

    def __init__(
        self, states: Callable[[], Mapping[str, str]], failures: Mapping[str, int]
    ) -> None:
        self._states, self._failures = states, failures

    def collect(self) -> Iterator[Metric]:
        states = GaugeMetricFamily(
            "kiln_model_state", "1 for the state that a model is in", labels=("model", "state")
        )
        failures = CounterMetricFamily(
            "kiln_model_load_failures", "Loads and reloads that failed", labels=("model",)
        )
        for name, current in self._states().items():
            for state in _STATES:
                states.add_metric((_label(name), state), int(state == current))
            failures.add_metric((_label(name),), self._failures.get(name, 0))
        yield from (states, failures)


def _label(name: str) -> str:
    """A folder's name needn't be UTF-8."""
    return name.encode(errors="backslashreplace").decode()


def exposition(collector: Collector) -> bytes:
    """Prometheus's library ends every counter's name in _total, which Triton's names lack."""
    return b"".join(map(_family_text, collector.collect()))


def _family_text(family: Metric) -> bytes:
    is_models_own = all(sample.name == family.name for sample in family.samples)
    is_renamed = family.type == "counter" and (family.name.startswith("nv_") or is_models_own)
    text = generate_latest(cast(Collector, SimpleNamespace(collect=lambda: [family])))
    name = family.name.encode()
    return text.replace(name + b"_total", name) if is_renamed else text
