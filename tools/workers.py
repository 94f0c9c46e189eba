"""Runs tests in worker processes, so one that crashes or hangs is reported and the rest go on."""

import multiprocessing
import signal
from collections import deque
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any, Literal, NamedTuple

from tensorkiln import KilnError

Tests = dict[str, Callable[[], None]]


class Outcome(NamedTuple):
    kind: Literal["passes", "refused", "differs", "crashes"]
    detail: str = ""


def outcome_of(test: Callable[[], None]) -> Outcome:
    try:
        test()
    except Exception as error:
        detail = " ".join(str(error).split())[:300]
        if isinstance(error, KilnError):
            return Outcome("refused", detail)
        if detail.startswith(("Not equal", "Arrays are not", "Items are not", "Unable to compare")):
            return Outcome("differs", detail)
        return Outcome("crashes", f"{type(error).__name__}: {detail}")
    return Outcome("passes")


def _serve(tests: Tests, connection: Connection, timeout: int) -> None:
    while True:
        name = connection.recv()
        signal.alarm(timeout)
        connection.send(outcome_of(tests[name]))
        signal.alarm(0)


def run_in_workers(tests: Tests, workers: int, timeout: int = 300) -> Iterator[tuple[str, Outcome]]:
    context = multiprocessing.get_context("fork")  # so that the tests are only generated once
    waiting = deque(tests)
    busy: dict[Any, tuple[Any, str]] = {}

    def hand_out(connection: Connection, process: Any) -> None:
        busy[connection] = process, waiting.popleft()
        connection.send(busy[connection][1])

    while waiting or busy:
        while waiting and len(busy) < workers:
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(tests, theirs, timeout), daemon=True)
            process.start()
            theirs.close()
            hand_out(ours, process)
        for connection in wait(list(busy)):
            process, name = busy.pop(connection)
            try:
                yield name, connection.recv()
            except EOFError:
                process.join()
                if process.exitcode == -signal.SIGALRM:
                    yield name, Outcome("crashes", f"it hangs: no result after {timeout} seconds")
                else:
                    yield name, Outcome("crashes", f"its process ended with {process.exitcode}")
            else:
                if waiting:
                    hand_out(connection, process)
