"""What each model has done. Requests only add to plain counters, which are read on demand."""

import time
from typing import Any

from tensorkiln.serve.backend import Request, ServeError, Status

REASONS = ("REJECTED", "CANCELED", "BACKEND", "OTHER")  # Triton's, for a failure


class Statistics:
    """Times are in nanoseconds."""

    def __init__(self) -> None:
        self.successes = self.rows = 0
        self.success_time = self.queue_time = self.compute_time = self.failure_time = 0
        self.failures = dict.fromkeys(REASONS, 0)
        self.last_inference = 0.0  # seconds since 1970
        self.batches: dict[int, list[int]] = {}  # the count and the time, by rows

    @property
    def executions(self) -> int:
        return sum(count for count, _ in self.batches.values())

    def count_execution(self, rows: int, duration: int) -> None:
        batch = self.batches.setdefault(rows, [0, 0])
        batch[0] += 1
        batch[1] += duration

    def count_request(self, request: Request, arrival: int, error: ServeError | None) -> None:
        now = time.monotonic_ns()
        self.last_inference = time.time()
        if error is not None:
            self.failures[_reason(request, error)] += 1
            self.failure_time += now - arrival
            return
        started = max(request.started, arrival)
        self.successes += 1
        self.rows += request.rows
        self.success_time += now - arrival
        self.queue_time += started - arrival
        self.compute_time += now - started

    def report(self) -> dict[str, Any]:
        """In the protocol's terms. Moving tensors counts as part of the inference."""
        return {
            "last_inference": int(self.last_inference * 1000),
            "inference_count": self.rows,
            "execution_count": self.executions,
            "inference_stats": {
                "success": _duration(self.successes, self.success_time),
                "fail": _duration(sum(self.failures.values()), self.failure_time),
                "queue": _duration(self.successes, self.queue_time),
                **_computing(self.successes, self.compute_time),
                "cache_hit": _duration(0, 0),
                "cache_miss": _duration(0, 0),
            },
            "response_stats": {},
            "batch_stats": [
                {"batch_size": rows, **_computing(*batch)}
                for rows, batch in sorted(self.batches.items())
            ],
            "memory_usage": [],
        }


def _reason(request: Request, error: ServeError) -> str:
    if error.status is Status.CANCELLED:
        return "CANCELED"
    if request.started:
        return "BACKEND"
    return "REJECTED" if error.status is Status.UNAVAILABLE else "OTHER"


def _duration(count: int, nanoseconds: int) -> dict[str, int]:
    return {"count": count, "ns": nanoseconds}


def _computing(count: int, nanoseconds: int) -> dict[str, dict[str, int]]:
    return {
        "compute_input": _duration(count, 0),
        "compute_infer": _duration(count, nanoseconds),
        "compute_output": _duration(count, 0),
    }
