import asyncio
import gc
import mmap
import sys
import threading
import weakref
from concurrent import futures

import numpy as np
import pytest

import tensorkiln as kiln

REQUEST = {"ids": np.array([[1, 2, 3]])}


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.fixture
def busy(embedder, runs):
    """A runner whose one replica is in the middle of a run, until `runs.release()`."""
    with kiln.Runner(embedder, max_queue=2) as runner:
        runs.hold(lambda: runner.submit(REQUEST))
        yield runner
        runs.release()


def test_it_describes_its_model(embedder):
    with kiln.Runner(embedder) as runner:
        described = runner.inputs, runner.outputs, runner.metadata
    assert described == (embedder.inputs, embedder.outputs, embedder.metadata)


def test_inputs_are_read_in_place_and_kept_alive(busy, embedder, runs):
    ids = np.zeros((1, 3), "int64")
    future, reference = busy.submit({"ids": ids}), weakref.ref(ids)
    ids[:] = REQUEST["ids"]
    del ids
    assert reference() is not None
    runs.release()
    np.testing.assert_array_equal(future.result(30)["y"], embedder.run(REQUEST)["y"])
    assert reference() is None


@pytest.mark.parametrize("options", [{}, {"max_batch": 1}, {"max_batch": 2}])
@pytest.mark.parametrize("index", [1, 99])
def test_a_buffer_can_be_unmapped_as_soon_as_its_future_is_done(embedder, options, index):
    memory = mmap.mmap(-1, 24)
    np.frombuffer(memory, "int64")[:] = index
    with kiln.Runner(embedder, **options) as runner:
        future = runner.submit({"ids": np.frombuffer(memory, "int64").reshape(1, 3)})
        assert (future.exception(30) is None) == (index == 1)
        memory.close()


@pytest.mark.parametrize(
    ("inputs", "out", "message"),
    [
        ({}, None, "missing"),
        ({"ids": np.zeros((1, 3))}, None, "dtype"),
        ({"ids": np.array(1)}, None, "dimensions"),
        (REQUEST, {"y": np.zeros((1, 2, 4), "float32")}, "shape"),
        (REQUEST, {"y": np.zeros((1, 3, 4))}, "float64"),
        (REQUEST, {"y": read_only(np.zeros((1, 3, 4), "float32"))}, "read-only"),
        (REQUEST, {"largest": REQUEST["ids"][:, :1]}, "overlaps"),
    ],
)
@pytest.mark.parametrize("max_batch", [None, 4])
def test_a_bad_request_fails_at_once(embedder, runs, inputs, out, message, max_batch):
    with kiln.Runner(embedder, max_batch=max_batch) as runner:
        error = runner.submit(inputs, out=out).exception(0)
    assert isinstance(error, kiln.InputError) and message in str(error)
    assert runs.shapes == []


def test_the_queue_is_bounded_and_cancelling_makes_room(busy, runs):
    first, _ = busy.submit(REQUEST), busy.submit(REQUEST)
    with pytest.raises(kiln.QueueFullError):
        busy.submit(REQUEST)
    assert first.cancel()
    assert futures.wait([first], timeout=0).done == {first}
    last = busy.submit(REQUEST)
    runs.release()
    assert last.result(30) and not last.cancel()
    assert len(runs.shapes) == 3


def test_a_request_expires_while_the_replicas_are_busy(busy, runs):
    out = np.zeros((1, 3, 4), "float32")
    patient = busy.submit(REQUEST, timeout=float("inf"))
    hasty = busy.submit(REQUEST, out={"y": out}, timeout=0.01)
    assert isinstance(hasty.exception(30), TimeoutError)
    runs.release()
    busy.close()
    assert patient.result(0) and not out.any() and len(runs.shapes) == 2


def test_a_request_that_has_started_neither_expires_nor_cancels(embedder, runs):
    with kiln.Runner(embedder) as runner:
        future = runs.hold(lambda: runner.submit(REQUEST, timeout=1))
        assert isinstance(runner.submit(REQUEST, timeout=1).exception(30), TimeoutError)
        assert future.running() and not future.cancel()
        runs.release()
    assert future.result(0)


def test_closing_drains_and_then_refuses(embedder):
    runner = kiln.Runner(embedder, replicas=2, max_batch=64, max_wait=1000)
    pending = [runner.submit(REQUEST) for _ in range(9)]
    runner.close()
    runner.close()
    assert all(future.result(0) for future in pending)
    with pytest.raises(kiln.KilnError, match="closed"):
        runner.submit(REQUEST)


def test_ctrl_c_cancels_what_has_not_started(embedder):
    runner = kiln.Runner(embedder, max_batch=64, max_wait=1000)
    with pytest.raises(KeyboardInterrupt), runner:
        future = runner.submit(REQUEST)
        raise KeyboardInterrupt
    assert future.cancelled()


def test_a_callback_may_exit_submit_or_close(busy, runs):
    later = futures.Future()
    first, second = busy.submit(REQUEST), busy.submit(REQUEST)
    first.add_done_callback(sys.exit)
    second.add_done_callback(lambda _: later.set_result([busy.submit(REQUEST), busy.close()]))
    runs.release()
    assert later.result(30)[0].result(30)


def test_a_dropped_runner_finishes_its_work_and_ends(embedder):
    before = set(threading.enumerate())
    runner = kiln.Runner(embedder, replicas=2, max_batch=64, max_wait=1000)
    threads, future = set(threading.enumerate()) - before, runner.submit(REQUEST)
    del runner
    gc.collect()
    assert future.result(30)
    for thread in threads:
        thread.join(30)
    assert len(threads) == 3 and not any(thread.is_alive() for thread in threads)


def test_coroutines_get_their_own_answers(embedder):
    requests = [{"ids": np.array([[n]])} for n in range(12)]

    async def main(runner):
        return await asyncio.gather(*map(runner.run_async, requests), return_exceptions=True)

    with kiln.Runner(embedder, max_batch=4) as runner:
        answers = asyncio.run(main(runner))
    assert [answer["largest"].item() for answer in answers[:10]] == list(range(10))
    assert [type(answer) for answer in answers[10:]] == [kiln.InputError] * 2


def test_a_cancelled_coroutine_waits_until_its_buffers_are_free(embedder, runs):
    out = np.zeros((1, 1), "int64")

    async def main(runner):
        runs.hold(lambda: runs.begun.release())
        running = asyncio.create_task(runner.run_async(REQUEST, out={"largest": out}))
        await asyncio.to_thread(runs.begun.acquire)
        waiting = asyncio.create_task(runner.run_async(REQUEST))
        await asyncio.sleep(0)
        running.cancel()
        waiting.cancel()
        await asyncio.wait([waiting])
        assert not running.done()
        runs.release()
        await asyncio.wait([running])
        assert running.cancelled() and waiting.cancelled() and out.item() == 3

    with kiln.Runner(embedder) as runner:
        asyncio.run(main(runner))
    assert len(runs.shapes) == 1
