"""Tensors on the simulator, which keeps its memory apart as a GPU does."""

import numpy as np
import pytest
from harness import assert_close, random

import tensorkiln as kiln
from tensorkiln import DeviceArray, Tensor, Variable, jit, nn
from tensorkiln.runtime.engine import Engine
from tensorkiln.tensor.placement import joint

X, W = random(4, 6), random(6, 3)


@pytest.fixture
def never_on_the_cpu(monkeypatch):
    monkeypatch.setattr(Engine, "run", lambda *_: pytest.fail("it ran on the CPU"))


def is_resident(tensor):
    return isinstance(tensor.realize()._place.storage.value.data, DeviceArray)


def test_results_stay_on_the_device(never_on_the_cpu):
    x = Tensor(X).to("sim")
    y = ((x @ Tensor(W)).relu() + 1).softmax(1)
    assert (x.device, y.device, y.to("sim") is y, is_resident(y)) == ("sim", "sim", True, True)
    exponentials = np.exp(np.maximum(X @ W, 0))
    back = y.to("cpu")
    assert back.device == "cpu" and not is_resident(back)
    assert_close(back.numpy(), exponentials / exponentials.sum(1, keepdims=True))


def test_constructors_take_a_device(never_on_the_cpu):
    ones, big = Tensor.ones(3, device="sim"), Tensor.zeros(300, 300, device="sim")
    made = [ones, big, ones.zeros_like(), Tensor.arange(3, device="sim"), Tensor(ones)]
    made += [Tensor.rand(3, device="sim"), Tensor(DeviceArray(X, "sim")), Tensor(2, device="sim")]
    assert all(x.device == "sim" and is_resident(x) for x in made)
    assert made[3].tolist() == [0, 1, 2]


def test_a_copy_is_apart_from_its_source():
    source = Tensor(X)
    there = source.to("sim")
    back = there.to("cpu")
    source += 1
    there *= 2
    for tensor, expected in [(source, X + 1), (there, X * 2), (back, X)]:
        assert_close(tensor.numpy(), expected)


def test_views_are_read_and_written(never_on_the_cpu):
    t, expected = Tensor(X, device="sim"), X.copy()
    before = t * 1
    for array in (t, expected):
        array[1:3, ::-2] += 1
        array[[0, 3]] = 7
    assert_close(t.T[::-2].numpy(), expected.T[::-2])
    assert t[1, 5].item() == expected[1, 5] and t[1, 5].device == "sim"
    assert_close(t[t > 1].numpy(), expected[expected > 1])
    assert_close(before.numpy(), X)


def test_a_write_leaves_its_target_where_it_is():
    here, there = Tensor(X), Tensor(X, device="sim")
    here.assign(there * 2)
    there.assign(Tensor(-X))
    assert (here.device, is_resident(here), there.device) == ("cpu", False, "sim")
    assert_close(here.numpy(), X * 2)
    assert_close(there.numpy(), -X)


def test_gradients_pass_back_to_each_tensors_own_device():
    w, x = Tensor(W, requires_grad=True), Tensor(X, device="sim", requires_grad=True)
    (x @ w.to("sim")).sum().backward()
    assert (w.grad.device, x.grad.device) == ("cpu", "sim")
    assert_close(w.grad.numpy(), X.T @ np.ones((4, 3), "f4"))
    assert_close(x.grad.numpy(), np.ones((4, 3), "f4") @ W.T)


def test_a_jitted_function_writes_in_place_on_the_device(never_on_the_cpu):
    @jit
    def step(cache, row, position):
        cache.shrink(((position, position + 1), None)).assign(row)
        return cache.sum(0)

    cache = Tensor.zeros(4, 6, device="sim")
    memory = cache._place.memory()
    for n in range(4):
        total = step(cache, Tensor(X[n : n + 1]), Variable("position", 0, 3).bind(n))
    assert total.device == "sim" and cache._place.memory() is memory
    assert_close(total.numpy(), X.sum(0))


def test_a_jitted_function_follows_its_tensors_to_a_device():
    w = Tensor(W)
    project = jit(lambda x: x @ w)
    devices = [project(Tensor(X)).device, project(Tensor(X, device="sim")).device]
    w.to_("sim")
    assert [*devices, project(Tensor(X)).device] == ["cpu", "sim", "sim"]
    back = jit(lambda x: (x.to("sim") @ w).to("cpu"))(Tensor(X))
    assert back.device == "cpu"
    assert_close(back.numpy(), X @ W)


def test_training_agrees_with_the_cpu():
    def trained(device):
        Tensor.manual_seed(1)
        layer = nn.Linear(6, 3).to(device)
        optimizer = nn.Adam(layer.parameters(), lr=0.1)

        @jit
        def step(x):
            optimizer.zero_grad()
            (layer(x) ** 2).mean().backward()
            optimizer.step()

        for _ in range(3):
            step(Tensor(X, device=device))
        assert layer.weight.device == device
        return layer.weight.numpy()

    assert_close(trained("sim"), trained("cpu"))


def test_memory_is_shared_through_dlpack(never_on_the_cpu):
    t = Tensor(X, device="sim")
    theirs, column = DeviceArray(t, "sim"), DeviceArray(t[:, 2], "sim")
    t += 1
    assert_close(column.numpy(), X[:, 2] + 1)
    borrowed = Tensor.from_dlpack(theirs)
    borrowed *= 2
    assert borrowed.device == "sim"
    assert_close(t.numpy(), (X + 1) * 2)


def test_programs_are_called_and_traced(never_on_the_cpu):
    w = Tensor(W, device="sim")
    program = kiln.trace(lambda x: x @ w + Tensor([1.0, 2, 3], device="sim"), {"x": Tensor(X)})
    y = program(x=Tensor(X, device="sim"))
    assert y.device == "sim"
    assert_close(y.numpy(), X @ W + np.float32([1, 2, 3]))


def test_two_gpus_do_not_mix():
    assert joint([None, "cuda:1", "cuda:1"]) == "cuda:1"
    with pytest.raises(kiln.DeviceError, match="on cuda:0 and another on cuda:1"):
        joint(["cuda:0", None, "cuda:1"])
