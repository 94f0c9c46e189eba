import threading

import pytest
from harness import build, weight

from tensorkiln import ops
from tensorkiln.dtypes import int64
from tensorkiln.runtime.engine import Engine


def lookup(ids):
    vectors = ops.gather(weight(10, 8), [ids])
    return {"y": ops.matmul(vectors, weight(8, 4)), "largest": ops.reduce(ids, "maximum", [1])}


@pytest.fixture(scope="session")
def embedder():
    return build(lookup, ids=(int64, "batch", "length")).executable


@pytest.fixture(scope="session")
def fixed_embedder():
    return build(lookup, ids=(int64, 4, "length")).executable


class Runs:
    """Records the shape of each run's input. While it is held, runs wait as they begin."""

    def __init__(self):
        self.shapes, self.begun, self._gate = [], threading.Semaphore(0), threading.Event()
        self.release()

    def release(self):
        self._gate.set()

    def hold(self, submit):
        """Returns the future that `submit` gives, once that has a replica to itself."""
        self._gate.clear()
        future = submit()
        assert self.begun.acquire(timeout=30)
        return future

    def begin(self, inputs):
        if threading.current_thread() is not threading.main_thread():
            self.shapes.append(next(iter(inputs.values())).shape)
            self.begun.release()
            assert self._gate.wait(30)


@pytest.fixture
def runs(monkeypatch):
    runs, run = Runs(), Engine.run
    monkeypatch.setattr(Engine, "run", lambda self, x, out: runs.begin(x) or run(self, x, out))
    yield runs
    runs.release()
