import gc
import tracemalloc
import weakref

import numpy as np
import psutil
import pytest
from harness import assert_close, build, random, weight

from tensorkiln import ops
from tensorkiln.platforms import system

MIB = 1 << 20


def resident_bytes():
    return psutil.Process().memory_info().rss


@pytest.fixture(scope="module")
def negate():
    return build(lambda x: -x, x=("n",))


@pytest.mark.parametrize("length", [3, 100_000])
def test_a_later_run_never_changes_a_result_or_a_view_of_one(negate, length):
    x = random(length)
    whole = negate.run(x=x)["y"]
    part = negate.run(x=x)["y"][1:][::2]
    exported = memoryview(negate.run(x=x)["y"])
    for _ in range(5):
        negate.run(x=x + 1)
    assert_close(whole, -x)
    assert_close(part, -x[1::2])
    assert_close(np.asarray(exported), -x)


def test_a_result_outlives_its_executable():
    x = random(100_000)
    (y,) = build(lambda x: -x, x=("n",)).run(x=x)
    gc.collect()
    assert_close(y, -x)


def test_every_output_is_the_callers_own_copy():
    def passed_on(x):
        constant, y = weight(6), x + 1
        return x, ops.reshape(x, (2, 3)), constant, constant, y, y, ops.reshape(y, (3, 2))

    model, x = build(passed_on, x=(6,)), random(6)
    expected = ops.interpret(model.graph, {"x": random(6)})
    for _ in range(2):
        for name, result in model.run(x=x).items():
            assert_close(result, expected[name])
            result[...] = 0


def test_contiguous_arrays_are_not_copied(negate):
    x, y = random(MIB), random(MIB)
    tracemalloc.start()
    try:
        negate.executable.run({"x": x}, out={"y": y})
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes // 10


def test_memory_stays_flat_over_runs_at_random_shapes():
    model = build(lambda x: ops.softmax(ops.matmul(x, weight(8, 64)), 2), x=("a", "b", 8))
    data = random(60 * 60 * 8)

    def after_runs(seed, count):
        for a, b in np.random.default_rng(seed).integers(0, 61, (count, 2)):
            model.run(x=data[: a * b * 8].reshape(a, b, 8))
        return resident_bytes()

    settled = after_runs(0, 500)
    assert after_runs(1, 2000) < settled + 8 * MIB


def test_memory_returns_as_soon_as_an_executable_is_dropped():
    table = np.ones(8 * MIB, np.float32)

    def total(x):
        return ops.reduce(ops.scan(ops.constant(table) + x, "add", 0), "add", [0])

    model = build(total, x=())
    model.run(x=0.0)
    gc.collect()
    loaded = resident_bytes()
    del model
    weights = workspace = table.nbytes
    assert resident_bytes() < loaded - weights - workspace + 4 * MIB


@pytest.mark.only_on("Linux", reason="it is about glibc's heap")
def test_trimming_returns_what_was_freed_between_live_blocks():
    blocks = [np.ones(64 << 10, np.uint8) for _ in range(512)]  # too small for a mapping each
    blocks = blocks[::16]
    freed = resident_bytes()
    system.trim_heap()
    assert resident_bytes() < freed - 16 * MIB


def test_weights_that_lead_to_a_size_are_freed_with_their_model():
    def found(x):
        positions = ops.flat_nonzero(ops.less(ops.matmul(x, w := weight(64, 64)), x))
        values.append(weakref.ref(w.attrs["value"]))
        return ops.reduce(ops.concat([positions, positions * 2], 0), "add", [0]), positions

    values = []
    build(found, x=("n", 64))
    while gc.collect():  # a size that is freed lets go of those that it was made of
        pass
    assert [value() is None for value in values] == [True]
