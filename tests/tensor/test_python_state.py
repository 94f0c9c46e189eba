"""A jitted function gives what the plain one does, whatever is rebound inside it or around it."""

from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from tensorkiln import Tensor, Variable, jit, nn

pytestmark = pytest.mark.usefixtures("interpreted")

OFFSET = Tensor([0.0])


def attribute(wrap):
    class Cache:
        keys = None

        @wrap
        def add(self, x):
            self.keys = x if self.keys is None else self.keys.cat(x)
            return self.keys.sum()

    return Cache().add


def containers(wrap):
    @wrap
    def step(state, seen, x):
        state["inner"]["total"] = state["inner"]["total"] + x
        seen.append(x * 2)
        return Tensor.cat(seen).sum() + state["inner"]["total"]

    state, seen = {"inner": {"total": Tensor([0.0])}}, []
    return lambda x: step(state, seen, x)


def cell(wrap):
    pair = Tensor([0.0]), Tensor([1.0])

    @wrap
    def step(x):
        nonlocal pair
        pair = pair[1], pair[0] + pair[1] * x
        return pair[1]

    return step


def captured_list(wrap):
    states = [Tensor([1.0]), Tensor([2.0])]

    @wrap
    def step(x):
        states[0] = states[0] + states[1] * x
        return states[0]

    return step


def plain_position(wrap):
    class Ring:
        __slots__ = ("position", "rows")

        @wrap
        def put(self, x):
            self.rows[self.position] = x[0]
            self.position = (self.position + 1) % 2
            return self.rows * 1

    ring = Ring()
    ring.position, ring.rows = 0, Tensor.zeros(2)
    return ring.put


def rebound_global(wrap):
    def shifted(x):
        return x + OFFSET

    step = wrap(lambda x: shifted(x) * 2)

    def call(x):
        global OFFSET
        OFFSET = x * 10
        return step(x)

    return call


def changed_from_outside(wrap):
    settings = SimpleNamespace(scale=1.0, table=np.zeros(1, "f"), at=None)
    step = wrap(lambda x, given: x * given.scale + given.table + given.at)

    def call(x):
        settings.at = Variable("at", 0, 9).bind(int(x))
        settings.scale, settings.table[0] = float(x > 2), float(x > 3)
        return step(x, settings)

    return call


def equal_objects(wrap):
    @dataclass(frozen=True)
    class Batch:
        name: str
        x: Tensor = field(compare=False)

    step = wrap(lambda batch: batch.x * 2)
    return lambda x: step(Batch("same", x))


def running_mean(wrap):
    class Mean:
        def __init__(self):
            self.total, self.count = Tensor([0.0]), 0

        def update(self, x):
            self.total, self.count = self.total + x, self.count + 1
            return self.total / self.count

    holder = SimpleNamespace(mean=Mean())
    return wrap(lambda x: holder.mean.update(x))


def bound_argument(wrap):
    def step(state, x):
        state["total"] = state["total"] + x
        return state["total"]

    return wrap(partial(step, {"total": Tensor([0.0])}))


def module(wrap):
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Dropout(1.0))
    step = wrap(model)

    def call(x):
        model.layers[0].weight = x[None] + 1
        model.train(int(x) == 3)
        return step(x)

    return call


@pytest.mark.parametrize(
    "make",
    [
        *(attribute, containers, cell, captured_list, plain_position),
        *(
            rebound_global,
            changed_from_outside,
            equal_objects,
            running_mean,
            bound_argument,
            module,
        ),
    ],
)
def test_state_is_followed(make):
    plain, jitted = (
        [*map(make(wrap), Tensor.arange(1.0, 7)[:, None])] for wrap in (lambda f: f, jit)
    )
    assert [x.tolist() for x in jitted] == [x.tolist() for x in plain]


def test_a_rebound_tensor_is_traced_for_once_more_and_tallies_dont_count():
    class Counter:
        def __init__(self):
            self.total, self.traces, self.log = Tensor([0.0]), 0, []

        @jit
        def add(self, x):
            self.traces += 1
            self.log.append("traced")
            self.total = self.last = self.total + x

    counter = Counter()
    for _ in range(5):
        counter.add(Tensor([1.0]))
    assert (counter.total.item(), counter.last.item()) == (5, 5)
    assert counter.traces == len(counter.log) == 2


def test_a_trace_that_fails_leaves_the_state_as_it_was():
    state = SimpleNamespace(total=Tensor([1.0]))

    @jit
    def step():
        state.total = state.total + 1
        state.total.item()

    with pytest.raises(RuntimeError, match="traced"):
        step()
    assert state.total.item() == 1


def test_freezing_a_captured_parameter_counts():
    w = Tensor([1.0], requires_grad=True)
    step = jit(lambda x: (x * w).sum().backward())
    step(Tensor([2.0]))
    w.requires_grad = False
    step(Tensor([2.0]))
    assert w.grad.item() == 2


def test_a_number_that_keeps_changing_is_named_in_a_warning(caplog):
    settings = SimpleNamespace(rate=0)
    step = jit(lambda x: x * settings.rate)
    for settings.rate in range(20):
        assert step(Tensor([1])).item() == settings.rate
    assert ["'rate'" in record.message for record in caplog.records] == [True]
