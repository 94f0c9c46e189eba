"""The metrics that Python models define. The server holds them, so they outlive any worker."""

import math
import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from weakref import WeakKeyDictionary

from prometheus_client import CollectorRegistry, Metric

from tensorkiln.errors import InputError
from tensorkiln.serve.python.channel import MetricKind

Labels = tuple[tuple[str, str], ...]


@dataclass(eq=False)
class Series:
    bounds: list[float]  # of a histogram's buckets
    counts: list[int]
    value: float = 0  # for a histogram, the sum
    users: set["CustomMetrics"] = field(default_factory=set)


@dataclass(eq=False)
class Family:
    """A Prometheus collector. It lasts as long as a model that has defined it is loaded."""

    name: str
    description: str
    kind: MetricKind
    series: dict[Labels, Series] = field(default_factory=dict)
    users: set["CustomMetrics"] = field(default_factory=set)

    def describe(self) -> list[Metric]:
        return [Metric(self.name, self.description, self.kind)]

    def collect(self) -> Iterator[Metric]:
        (metric,) = self.describe()
        for pairs, series in list(self.series.items()):
            labels = dict(pairs)
            if self.kind != "histogram":
                metric.add_sample(self.name, labels, series.value)
                continue
            for bound, count in zip(series.bounds, accumulate(series.counts), strict=True):
                limit = "+Inf" if bound == math.inf else repr(bound).removesuffix(".0")
                metric.add_sample(f"{self.name}_bucket", labels | {"le": limit}, count)
            metric.add_sample(f"{self.name}_count", labels, sum(series.counts))
            metric.add_sample(f"{self.name}_sum", labels, series.value)
        yield metric


_FAMILIES: WeakKeyDictionary[CollectorRegistry, dict[str, Family]] = WeakKeyDictionary()


class CustomMetrics:
    """One model's share. Metrics with the same name and labels are one, whoever defines them."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._registry = registry
        self._families = _FAMILIES.setdefault(registry, {})
        self._series: list[Series] = []  # workers know a metric by its position here
        self._positions: dict[Series, int] = {}

    def add_family(self, name: str, description: str, kind: MetricKind) -> None:
        if not re.fullmatch(r"[a-zA-Z_:][a-zA-Z0-9_:]*", name):
            raise InputError(f"'{name}' isn't a valid name for a metric.")
        if not (family := self._families.get(name)):
            family = Family(name, description, kind)
            try:
                self._registry.register(family)
            except ValueError:
                raise InputError(f"The name '{name}' clashes with another metric's.") from None
            self._families[name] = family
        if family.kind != kind:
            raise InputError(f"The metric '{name}' is a {family.kind} already.")
        family.users.add(self)

    def add_metric(self, name: str, labels: dict[str, str], buckets: list[float] | None) -> int:
        family = self._families[name]
        is_histogram = family.kind == "histogram"
        for label in labels:
            if not re.fullmatch(r"[a-zA-Z_]\w*", label, re.ASCII) or (
                is_histogram and label == "le"
            ):
                raise InputError(f"'{label}' isn't a valid name for a label.")
        if is_histogram != (buckets is not None):
            raise InputError(
                f"'{name}' is a {family.kind}. Histograms alone have, and need, buckets."
            )
        bounds = [*(bound for bound in buckets or () if bound != math.inf), math.inf]
        if not all(low < high for low, high in pairwise(bounds)):
            raise InputError(f"The buckets of '{name}' must be in ascending order.")
        key = tuple(sorted(labels.items()))
        series = family.series.setdefault(key, Series(bounds, [0] * len(bounds)))
        if self not in series.users:
            series.users.add(self)
            self._positions[series] = len(self._series)
            self._series.append(series)
        return self._positions[series]

    def update(self, position: int, operation: str, value: float) -> None:
        series = self._series[position]
        series.value = value if operation == "set" else series.value + value
        if operation == "observe":
            series.counts[bisect_left(series.bounds, value)] += 1

    def read(self, position: int) -> float:
        return self._series[position].value

    def close(self) -> None:
        for series in self._series:
            series.users.discard(self)
        for family in [family for family in self._families.values() if self in family.users]:
            family.users.remove(self)
            family.series = {key: x for key, x in family.series.items() if x.users}
            if not family.users:
                self._registry.unregister(self._families.pop(family.name))
