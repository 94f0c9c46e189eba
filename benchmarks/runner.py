"""Measures what batching gains, and soaks the runner with requests that go wrong in every way.

python -m benchmarks.runner batching
python -m benchmarks.runner soak
"""

import argparse
import random
import sys
import time
from collections import Counter, deque
from concurrent import futures
from dataclasses import dataclass

import numpy as np

import tensorkiln as kiln

CALLERS = 64
WIDTH, LAYERS = 2048, 12  # 201 MB of weights
LEAST_GAIN = 3

WORDS, LONGEST, MOST_ROWS = 1000, 4, 20
UNWRITTEN = -1
PATIENCE = 60  # seconds, after which a future counts as never resolved


def heavy_model() -> kiln.Program:
    rng, b = np.random.default_rng(0), kiln.Builder()
    x = b.input("x", "float32", ("batch", WIDTH))
    for _ in range(LAYERS):
        weights = rng.standard_normal((WIDTH, WIDTH), np.float32) * (2 / WIDTH) ** 0.5
        x = b.op.Relu(b.op.MatMul(x, weights))
    return b.finish({"y": x})


def throughput(runner: kiln.Runner, rows: np.ndarray, answers: list, seconds: float) -> float:
    """Each caller waits for its answer, and compares its bits, before it asks again."""
    start = time.perf_counter()

    def call(row: np.ndarray, answer: np.ndarray) -> int:
        count = 0
        while time.perf_counter() < start + seconds:
            if not np.array_equal(runner.submit({"x": row}).result()["y"], answer):
                raise AssertionError("a request got another answer than it gets alone")
            count += 1
        return count

    with runner, futures.ThreadPoolExecutor(len(rows)) as callers:
        return sum(callers.map(call, rows, answers)) / (time.perf_counter() - start)


def batching(seconds: float) -> bool:
    executable = kiln.compile(heavy_model())
    rows = np.random.default_rng(1).standard_normal((CALLERS, 1, WIDTH), np.float32)
    answers = [executable.run({"x": row})["y"] for row in rows]
    rates = []
    for max_batch in (None, 32, 64):
        runner = kiln.Runner(executable, max_batch=max_batch)
        rates.append(throughput(runner, rows, answers, seconds))
        print(f"max_batch={max_batch}: {rates[-1]:,.0f} requests/s, {rates[-1] / rates[0]:.1f}x")
    return min(rates[1:]) >= LEAST_GAIN * rates[0]


def tagging_model() -> kiln.Program:
    """`1000 * tag + ids`, with the ids looked up so that a bad one fails in native code."""
    b = kiln.Builder()
    ids, tag = b.input("ids", "int64", ("batch", "length")), b.input("tag", "int64", ("batch", 1))
    return b.finish({"y": b.op.Add(b.op.Mul(tag, WORDS), b.op.Gather(np.arange(WORDS), ids))})


@dataclass
class Ticket:
    """A request, and all that is needed to judge how it ended."""

    inputs: dict
    out: np.ndarray | None
    answer: np.ndarray
    timeout: float | None
    fault: str | None  # a part of the message that it must fail with
    was_cancelled: bool = False

    @staticmethod
    def draw(rng: random.Random, tag: int) -> "Ticket":
        rows = rng.randint(1, MOST_ROWS) if rng.random() < 0.1 else 1
        length = rng.randint(1, LONGEST)
        ids = np.array(rng.choices(range(WORDS), k=rows * length)).reshape(rows, length)
        answer = WORDS * tag + ids
        inputs = {"ids": ids, "tag": np.full((rows, 1), tag)}
        out = np.full_like(ids, UNWRITTEN) if rng.random() < 0.3 else None
        fault = None
        match rng.randrange(50):
            case 0:
                ids[-1, -1], fault = WORDS + tag, f"Index {WORDS + tag} "
            case 1:
                inputs["ids"], fault = ids.astype("float32"), "dtype"
            case 2:
                inputs["ids"], fault = ids[0], "dimensions"
            case 3:
                out, fault = np.full((rows, length + 1), UNWRITTEN), "out['y'] has shape"
        timeout = rng.uniform(0, 0.01) if rng.random() < 0.2 else None
        return Ticket(inputs, out, answer, timeout, fault)

    def outcome(self, future: futures.Future) -> str:
        if not futures.wait([future], PATIENCE).done:
            return "WRONG: unresolved"
        is_unwritten = self.out is None or (self.out == UNWRITTEN).all()
        if future.cancelled() or self.was_cancelled:
            is_right = future.cancelled() and self.was_cancelled and is_unwritten
            return "cancelled" if is_right else "WRONG: cancelled"
        if isinstance(error := future.exception(), TimeoutError):
            return "expired" if self.timeout is not None and is_unwritten else "WRONG: expired"
        if error or self.fault:
            is_right = (
                isinstance(error, kiln.InputError) and self.fault and self.fault in str(error)
            )
            return "refused" if is_right else f"WRONG: {error!r}, for the fault {self.fault}"
        y = future.result()["y"]
        is_right = np.array_equal(y, self.answer) and (self.out is None or y is self.out)
        return "answered" if is_right else "WRONG: another's answer"


def submit_many(runner: kiln.Runner, tags: range) -> Counter:
    rng, outcomes, pending = random.Random(tags.start), Counter(), deque()

    def settle(keep: int) -> None:
        while len(pending) > keep:
            outcomes[Ticket.outcome(*pending.popleft())] += 1

    for tag in tags:
        ticket = Ticket.draw(rng, tag)
        out = None if ticket.out is None else {"y": ticket.out}
        while True:
            try:
                future = runner.submit(ticket.inputs, out=out, timeout=ticket.timeout)
                break
            except kiln.QueueFullError:
                time.sleep(0.001)
        pending.append((ticket, future))
        if rng.random() < 0.15:
            ticket, future = rng.choice(pending)
            ticket.was_cancelled = future.cancel()
        settle(keep=32)
    settle(keep=0)
    return outcomes


def soak(submissions: int, threads: int = 8) -> Counter:
    """How the requests ended. An ending that is a fault of the runner's starts with WRONG."""
    executable = kiln.compile(tagging_model())
    options = {"replicas": 2, "max_batch": 8, "max_queue": 128, "pad": {"ids": 0}}
    with kiln.Runner(executable, **options) as runner, futures.ThreadPoolExecutor(threads) as pool:
        shares = [range(first, submissions, threads) for first in range(threads)]
        return sum(pool.map(submit_many, [runner] * threads, shares), Counter())


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["batching", "soak"])
    parser.add_argument("--seconds", type=float, default=5, help="for each setting of batching")
    parser.add_argument("--submissions", type=int, default=100_000, help="for the soak")
    arguments = parser.parse_args()
    if arguments.what == "batching":
        return batching(arguments.seconds)
    outcomes = soak(arguments.submissions)
    for outcome, count in outcomes.most_common():
        print(f"{count:>9,} {outcome}")
    return not any(outcome.startswith("WRONG") for outcome in outcomes)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
