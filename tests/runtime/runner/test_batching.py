import tracemalloc

import numpy as np
import pytest
from frontend.models import single
from harness import build, random

import tensorkiln as kiln
from tensorkiln import ops

NEVER = 1000  # seconds, so that only a full batch or `close` starts a run


def ids(rows, length=3, seed=0):
    return {"ids": np.abs(random(rows, length, dtype="int64", seed=seed))}


def served(executable, requests, **options):
    with kiln.Runner(executable, max_wait=NEVER, **options) as runner:
        return [runner.submit(request) for request in requests]


def assert_own_answers(executable, requests, futures):
    for request, future in zip(requests, futures, strict=True):
        for name, expected in executable.run(request).items():
            np.testing.assert_array_equal(future.result(0)[name], expected, strict=True)


def test_requests_are_joined_up_to_the_limit(embedder, runs):
    requests = [ids(rows, seed=seed) for seed, rows in enumerate([1, 2, 1, 3, 2])]
    futures = served(embedder, requests, max_batch=4)
    assert runs.shapes == [(4, 3), (3, 3), (2, 3)]
    assert_own_answers(embedder, requests, futures)
    assert not np.shares_memory(futures[0].result()["y"], futures[1].result()["y"])


def test_without_max_batch_nothing_is_joined(embedder, runs):
    served(embedder, [ids(1)] * 3)
    assert runs.shapes == [(1, 3)] * 3


def test_a_batch_that_never_fills_starts_after_max_wait(embedder):
    with kiln.Runner(embedder, max_batch=8, max_wait=0.01) as runner:
        assert runner.submit(ids(1)).result(30)["y"].shape == (1, 3, 4)


def test_a_full_batch_overtakes_one_that_is_filling(embedder):
    with kiln.Runner(embedder, max_batch=2, max_wait=NEVER) as runner:
        lonely, *pair = (runner.submit(ids(1, length)) for length in (5, 3, 3))
        assert [future.result(30)["y"].shape for future in pair] == [(1, 3, 4)] * 2
        assert not lonely.done()


def test_an_oversized_request_is_split(embedder, runs):
    out = np.empty((10, 3, 4), "float32")
    with kiln.Runner(embedder, max_batch=4) as runner:
        future = runner.submit(ids(10), out={"y": out})
    assert runs.shapes == [(4, 3), (4, 3), (2, 3)]
    assert future.result()["y"] is out
    assert_own_answers(embedder, [ids(10)], [future])


def test_a_fixed_batch_is_filled_up(embedder, fixed_embedder, runs):
    requests = [ids(rows, seed=rows) for rows in (1, 2, 4, 9, 1)]
    futures = served(fixed_embedder, requests, max_batch=32)
    assert runs.shapes == [(4, 3)] * 6
    assert_own_answers(embedder, requests, futures)


def test_a_request_without_rows_is_served(embedder):
    requests = [ids(1), ids(0), ids(1)]
    assert_own_answers(embedder, requests, served(embedder, requests, max_batch=4))


def test_unequal_lengths_are_joined_only_with_pad(embedder, runs):
    requests = [ids(1, 2), ids(2, 5), ids(1, 2, seed=1)]
    assert_own_answers(embedder, requests, served(embedder, requests, max_batch=4))
    assert runs.shapes == [(2, 2), (2, 5)]
    padded = served(embedder, requests, max_batch=4, pad={"ids": 0})
    assert runs.shapes[2:] == [(4, 5)]
    assert_own_answers(embedder, requests, padded)


def test_joined_requests_are_written_into_their_own_buffers(embedder):
    out = np.full((2, 3, 8), np.nan, "float32")
    with kiln.Runner(embedder, max_batch=2, max_wait=NEVER) as runner:
        for row in (0, 1):
            runner.submit(ids(1, seed=row), out={"y": out[row : row + 1, :, ::2]})
    for row in (0, 1):
        np.testing.assert_array_equal(out[row, :, ::2], embedder.run(ids(1, seed=row))["y"][0])
    assert np.isnan(out[:, :, 1::2]).all()


@pytest.mark.parametrize("place", range(5))
def test_an_index_that_fails_natively_fails_alone(embedder, fixed_embedder, place):
    good = [ids(1, seed=seed) for seed in range(4)]
    requests = [*good[:place], {"ids": np.array([[1, 77, 2]])}, *good[place:]]
    for executable in (embedder, fixed_embedder):
        futures = served(executable, requests, max_batch=5)
        with pytest.raises(kiln.InputError, match="Index 77"):
            futures.pop(place).result()
        assert_own_answers(embedder, good, futures)


def test_rows_that_affect_each_other_are_refused_by_name():
    executable = kiln.compile(single("DynamicQuantizeLinear", ["batch", 3], outputs=["y"]))
    with pytest.raises(kiln.InputError, match=r"node 'y' \(DynamicQuantizeLinear\)"):
        kiln.Runner(executable, max_batch=2)
    x = random(2, 3)
    futures = served(executable, [{"x": x[:1]}, {"x": x[1:]}], max_batch=2, allow_row_mixing=True)
    np.testing.assert_array_equal(futures[1].result()["y"], executable.run({"x": x})["y"][1:])


def test_an_output_without_rows_is_refused_regardless():
    total = build(lambda x: ops.reduce(x, "add", [0]), x=("batch", 3)).executable
    with pytest.raises(kiln.InputError, match="axis 0 of every input and output"):
        kiln.Runner(total, max_batch=2, allow_row_mixing=True)


def test_inputs_that_disagree_on_the_rows_run_as_they_are():
    product = build(lambda x, scale: x * scale, x=("a", 3), scale=("b", 3)).executable
    requests = [{"x": random(2, 3), "scale": random(rows, 3)} for rows in (2, 1, 2)]
    assert_own_answers(product, requests, served(product, requests, max_batch=8))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_batch": 0}, "max_batch"),
        ({"max_batch": 2.5}, "max_batch"),
        ({"max_wait": float("nan")}, "max_wait"),
        ({"max_queue": 0}, "max_queue"),
        ({"pad": {"ids": 0}}, "needs max_batch"),
        ({"max_batch": 2, "pad": {"idz": 0}}, "did you mean 'ids'"),
        ({"max_batch": 2, "pad": {"ids": 0.5}}, "int64"),
        ({"max_batch": 2, "pad": {"ids": [0, 1]}}, "one value"),
    ],
)
def test_bad_options_are_refused(embedder, options, message):
    with pytest.raises(kiln.InputError, match=message):
        kiln.Runner(embedder, **options)


@pytest.mark.parametrize("batch", ["n", 4])
def test_requests_are_joined_if_they_agree_on_a_scalar(batch, runs):
    executable = build(lambda x, scale: x * scale, x=(batch, 3), scale=()).executable
    requests = [
        {"x": random(rows, 3, seed=seed), "scale": np.float32(scale)}
        for seed, (rows, scale) in enumerate([(1, 2), (4, 5), (3, 2), (8, 7)])
    ]
    futures = served(executable, requests, max_batch=4)
    assert runs.shapes == [(4, 3)] * 4
    for request, future in zip(requests, futures, strict=True):
        np.testing.assert_array_equal(future.result(0)["y"], request["x"] * request["scale"])


def test_an_input_of_a_fixed_shape_is_shared_by_a_symbolic_batch(runs):
    executable = build(lambda x, bias: x + bias, x=("n", 3), bias=(3,)).executable
    requests = [{"x": random(1, 3, seed=seed), "bias": random(3)} for seed in range(3)]
    futures = served(executable, requests, max_batch=3)
    assert runs.shapes == [(3, 3)]
    assert_own_answers(executable, requests, futures)


@pytest.fixture(scope="module")
def appender():
    def append(past, new):
        return ops.concat([past, new], 2)

    return build(append, past=("n", 2, "length", 8), new=("n", 2, 1, 8)).executable


@pytest.mark.parametrize("max_batch", [None, 2, 8])
def test_caches_grow_in_their_callers_buffers(appender, max_batch):
    wanted = random(2, 3, 2, 4, 8)
    caches = np.zeros_like(wanted)
    with kiln.Runner(appender, max_batch=max_batch) as runner:
        for n in range(4):
            futures = [
                runner.submit(
                    {"past": cache[:, :, :n], "new": rows[:, :, n : n + 1]},
                    out={"y": cache[:, :, : n + 1]},
                )
                for cache, rows in zip(caches, wanted, strict=True)
            ]
            assert [future.exception(30) for future in futures] == [None, None]
    np.testing.assert_array_equal(caches, wanted)


def test_a_cache_that_is_updated_in_place_is_not_copied(appender):
    cache = np.zeros((1, 2, 50_000, 8), np.float32)
    inputs = {"past": cache[:, :, :40_000], "new": random(1, 2, 1, 8)}
    with kiln.Runner(appender) as runner:
        tracemalloc.start()
        runner.submit(inputs, out={"y": cache[:, :, :40_001]}).result(30)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak < cache.nbytes / 4


def test_a_cache_cannot_be_padded(appender):
    with pytest.raises(kiln.InputError, match="'y' appends to 'past'"):
        kiln.Runner(appender, max_batch=2, pad={"past": 0})
