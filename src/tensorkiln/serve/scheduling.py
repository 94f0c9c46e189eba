"""What a config says about queues and batches, in the terms that the backends use."""

import math
import sys
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from tensorkiln.serve.model_config import ModelConfig
from tensorkiln.serve.protocol import Request, ServeError, Status

MICROSECOND = 1e-6


@dataclass(frozen=True)
class BatchPolicy:
    """How a backend's queue forms batches. With no `max_batch`, requests aren't joined."""

    max_batch: int | None
    max_wait: float
    preferred: Collection[int]
    capacity: int


def batch_policy(config: ModelConfig, max_queue: int) -> BatchPolicy:
    rows, sequences = config.max_batch_size, config.sequence_batching
    if not config.HasField("sequence_batching"):
        batching = config.dynamic_batching
        policies = [batching.default_queue_policy, *batching.priority_queue_policy.values()]
        sizes = [policy.max_queue_size or max_queue for policy in policies]
        # Where there are priorities, `QueuePolicy` holds each level to its own size.
        capacity = max(max_queue, sum(sizes)) if batching.priority_levels else sizes[0]
        delay = batching.max_queue_delay_microseconds * MICROSECOND
        limit = rows if config.HasField("dynamic_batching") else 0
        return BatchPolicy(limit or None, delay, tuple(batching.preferred_batch_size), capacity)
    # The sequence batcher keeps the queue, and passes on one request for each slot.
    if sequences.HasField("oldest"):
        delay = sequences.oldest.max_queue_delay_microseconds * MICROSECOND
        preferred = tuple(sequences.oldest.preferred_batch_size)
        return BatchPolicy(rows or None, delay, preferred, sys.maxsize)
    # The config holds a float32, in which 0.3 is a little more than that.
    enough = math.ceil(round(sequences.direct.minimum_slot_utilization * rows, 3))
    delay = sequences.direct.max_queue_delay_microseconds * MICROSECOND if enough else 0
    return BatchPolicy(rows or None, delay, range(max(enough, 1), rows + 1), sys.maxsize)


class _Level:
    def __init__(self, policy: Any) -> None:
        rejects = policy.timeout_action == policy.REJECT
        self.timeout = rejects * policy.default_timeout_microseconds * MICROSECOND or None
        self.takes_timeouts = rejects and policy.allow_timeout_override
        self.size: int = policy.max_queue_size


class QueuePolicy:
    """Gives a request its priority, and the time that it may wait."""

    def __init__(self, config: ModelConfig) -> None:
        batching = config.dynamic_batching
        self._name, self._lowest = config.name, batching.priority_levels
        self._usual = min(batching.default_priority_level or self._lowest, self._lowest)
        self._default = _Level(batching.default_queue_policy)
        self._levels = {n: _Level(x) for n, x in batching.priority_queue_policy.items()}

    def admit(self, request: Request, others: Collection[Request]) -> None:
        """`others` are the model's open requests, this one included."""
        level = self._prioritize(request, others) if self._lowest else self._default
        asked = request.timeout if level.takes_timeouts else None
        request.timeout = min(asked, level.timeout or asked) if asked else level.timeout

    def _prioritize(self, request: Request, others: Collection[Request]) -> _Level:
        asked = request.parameters.get("priority")
        priority = asked if type(asked) is int and 0 < asked <= self._lowest else self._usual
        request.priority = priority
        level = self._levels.get(priority, self._default)
        if 0 < level.size < sum(x.priority == priority and not x.started for x in others):
            message = f"The queue of '{self._name}' is full, for priority {priority}."
            raise ServeError(message, Status.UNAVAILABLE)
        return level
