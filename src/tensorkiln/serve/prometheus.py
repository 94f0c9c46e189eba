"""Shows the models' statistics to Prometheus, under Triton's names."""

from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import cast

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import generate_latest
from prometheus_client.registry import Collector

from tensorkiln.serve.backend import Statistics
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


class ModelMetrics(Collector):
    def __init__(self, models: Callable[[], Iterable[Model]]) -> None:
        self._models = models

    def collect(self) -> Iterator[Metric]:
        models = {(model.name, str(model.version)): model for model in self._models()}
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


def exposition(collector: Collector) -> bytes:
    """Prometheus's library ends every counter's name in _total, which Triton's names lack."""
    return b"".join(map(_family_text, collector.collect()))


def _family_text(family: Metric) -> bytes:
    is_models_own = all(sample.name == family.name for sample in family.samples)
    is_renamed = family.type == "counter" and (family.name.startswith("nv_") or is_models_own)
    text = generate_latest(cast(Collector, SimpleNamespace(collect=lambda: [family])))
    name = family.name.encode()
    return text.replace(name + b"_total", name) if is_renamed else text
