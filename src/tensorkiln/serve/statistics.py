"""What each model has done. Requests only add to plain counters, which are read on demand."""


class Statistics:
    """Times are in nanoseconds."""

    def __init__(self) -> None:
        self.successes = self.success_time = self.queue_time = self.rows = 0
        self.failures: dict[str, int] = {}  # by Triton's name for the reason
        self.failure_time = 0
        self.last_inference = 0.0  # seconds since 1970
        self.batches: dict[int, list[int]] = {}  # the count and the time, by rows

    def count_execution(self, rows: int, duration: int) -> None:
        batch = self.batches.setdefault(rows, [0, 0])
        batch[0] += 1
        batch[1] += duration
