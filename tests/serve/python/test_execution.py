import json
import logging

import ml_dtypes
import numpy as np
from serve.python.hosting import ADD_ONE, PORTS

from tensorkiln.serve.protocol import Status
from tensorkiln.serve.settings import Settings

# Each answer is the value of x, and then the number of requests in its batch.
GATED = """
    def execute(self, requests):
        touch("begun")
        await_file("go")
        return [answer([x_of(request).flat[0], len(requests)]) for request in requests]
"""


def test_each_of_many_requests_gets_its_own_answer(host):
    model = host.add(ADD_ONE)
    pending = [host.send(np.full(n % 50, n)) for n in range(500)]
    assert [p.y() for p in pending] == [[n + 1] * (n % 50) for n in range(500)]
    assert model.source.statistics.batches[1][0] == 500


def test_inputs_are_views_that_stay_valid_while_they_are_kept(host):
    host.add("""
    kept = []
    def execute(self, requests):
        x = x_of(requests[0])
        assert not x.flags.owndata
        self.kept.append(x[1:])
        return [answer(np.concatenate(self.kept))]
    """)
    for n in range(200):
        assert host.send([-1, n]).y() == list(range(n + 1))


def test_a_request_tells_what_the_client_sent(host):
    host.add("""
    def execute(self, requests):
        (r,) = requests
        assert pb.get_input_tensor_by_name(r, "absent") is None
        facts = [r.request_id(), r.correlation_id(), r.flags(), json.loads(r.parameters())]
        facts.append(sorted(r.requested_output_names()))
        tensors = [pb.Tensor("y", np.array([json.dumps(facts)], object)), pb.Tensor("z", [1])]
        return [pb.InferenceResponse(tensors, parameters={"cost": 1.5, "ok": True})]
    """)
    parameters = {"sequence_id": 7, "sequence_end": True, "tone": "dry"}
    response = host.send(0, id="first", parameters=parameters).result()
    assert json.loads(response.outputs["y"][0]) == ["first", 7, 2, {"tone": "dry"}, ["y"]]
    assert list(response.outputs) == ["y"]
    assert response.parameters == {"cost": 1.5, "ok": True}


def test_a_mistake_fails_only_its_request(host):
    model = host.add("""
    def execute(self, requests):
        return eval(x_of(requests[0])[0])
    """)
    pid = model.instances[0].process.pid
    for code, status, message in [
        ("1 / 0", Status.INTERNAL, "ZeroDivisionError: division by zero (model.py, line"),
        ("sys.exit(2)", Status.INTERNAL, "SystemExit: 2"),
        ("[]", Status.INTERNAL, "0 responses to 1 requests"),
        ("answer(1)", Status.INTERNAL, "must return a list"),
        ("[3]", Status.INTERNAL, "must be an InferenceResponse, not int"),
        ("None", Status.INTERNAL, "without answering"),
        ("[answer(1j)]", Status.INTERNAL, "dtype complex128"),
        ("[answer(chr(0xD800))]", Status.INTERNAL, "UnicodeEncodeError"),
        ("[pb.InferenceResponse(parameters={'a': []})]", Status.INTERNAL, "parameter 'a'"),
        ("[pb.InferenceResponse(error=pb.TritonError('no'))]", Status.INTERNAL, "no"),
        (
            "[pb.InferenceResponse(error=pb.TritonError('odd', pb.TritonError.INVALID_ARG))]",
            Status.INVALID,
            "odd",
        ),
    ]:
        error = host.send(np.array([code], object)).error()
        assert (error.status, message in str(error)) == (status, True), str(error)
    assert host.send(np.array(["[answer(5)]"], object)).y() == [5]
    assert model.instances[0].process.pid == pid


def test_an_output_of_another_dtype_passes_with_one_warning(host, caplog):
    host.add(ADD_ONE)
    for _ in range(2):
        assert host.send(np.float32(1)).result().outputs["y"].dtype == np.float32
    assert caplog.messages == ["'model' gives 'y' as TYPE_FP32, but its config says TYPE_INT64."]


def test_tensors_cross_through_dlpack(host):
    host.add("""
    def execute(self, requests):
        x = pb.get_input_tensor_by_name(requests[0], "x")
        y = pb.Tensor.from_dlpack("y", pb.Tensor.from_dlpack("t", x.to_dlpack()))
        assert np.shares_memory(x.as_numpy(), y.as_numpy())
        assert y.is_cpu() and y.shape() == x.shape() and y.triton_dtype() == x.triton_dtype()
        return [pb.InferenceResponse([y])]
    """)
    for dtype in (np.int64, np.bool_, np.float16, ml_dtypes.bfloat16):
        x = np.arange(6).reshape(2, 3).astype(dtype)
        np.testing.assert_array_equal(host.send(x).result().outputs["y"], x, strict=True)
    assert "strings" in str(host.send(np.array([b"a"], object)).error())


def test_an_async_model_keeps_its_event_loop(host):
    host.add("""
    loops = set()
    async def execute(self, requests):
        await asyncio.sleep(0)
        self.loops.add(asyncio.get_running_loop())
        return [answer(len(self.loops) // x_of(requests[0]).item())]
    """)
    assert host.send(1).y() == [1]
    assert "ZeroDivisionError" in str(host.send(0).error())
    assert host.send(1).y() == [1]


def test_requests_of_one_shape_reach_execute_together(host):
    host.add(GATED, PORTS + "max_batch_size: 4 dynamic_batching {}")
    first = host.send([[0]])
    host.wait_until(host.file("begun").exists)
    narrow = [host.send([[n], [n]], rows=2) for n in (1, 2, 3)]
    wide = host.send([[4, 4]])
    host.wait_until(lambda: True)
    host.file("go").touch()
    assert [p.y() for p in (first, *narrow, wide)] == [[0, 1], [1, 2], [2, 2], [3, 1], [4, 1]]


def test_a_batch_waits_only_so_long_to_fill(host):
    delay = "dynamic_batching { max_queue_delay_microseconds: 20000 }"
    host.add(GATED, PORTS + "max_batch_size: 4 " + delay)
    host.file("go").touch()
    assert [p.y() for p in [host.send([[n]]) for n in range(6)]] == [
        *([n, 4] for n in range(4)),
        *([n, 2] for n in (4, 5)),
    ]


def test_a_request_never_waits_while_an_instance_is_idle(host):
    host.add(
        """
    def execute(self, requests):
        if x_of(requests[0])[0] < 0:
            await_file("go")
        return [answer(os.getpid())]
    """,
        PORTS + "instance_group { count: 2 }",
    )
    slow = host.send(-1)
    (pid,) = {p.y()[0] for p in [host.send(1) for _ in range(20)]}
    host.file("go").touch()
    assert slow.y() != [pid]


def test_waiting_requests_are_limited_timed_out_and_cancelled(host):
    host.settings = Settings(max_queue=3)
    host.add(GATED)
    running, late, cancelled, patient, extra = (
        host.send(n, timeout=0.01 if n == 1 else None) for n in range(5)
    )
    host.run(cancel(cancelled))
    assert "3 requests are waiting" in str(extra.error())
    assert "didn't start within 0.01 s" in str(late.error())
    assert cancelled.error().status == Status.CANCELLED
    host.file("go").touch()
    assert (running.y(), patient.y()) == ([0, 1], [3, 1])


def test_a_cancelled_request_that_was_sent_ahead_is_not_executed(host):
    model = host.add("""
    def execute(self, requests):
        touch("begun")
        while not requests[0].is_cancelled():
            time.sleep(0.002)
        return [answer(1)]
    """)
    model.instances[0].last_duration = 0  # as after a quick batch
    running, ahead = host.send(0), host.send(0)
    host.wait_until(lambda: len(model.instances[0].batches) == 2 and host.file("begun").exists())
    host.run(cancel(ahead))
    host.run(cancel(running))
    assert running.y() == [1]
    assert ahead.error().status == Status.CANCELLED


async def cancel(pending):
    pending.request.cancel()


def test_the_logger_writes_to_the_servers_log(host, caplog):
    caplog.set_level(logging.INFO, "tensorkiln")
    host.add("""
    def execute(self, requests):
        pb.Logger.log_verbose("hidden")
        pb.Logger.log_info("100% fine")
        pb.Logger.log(b"careful", pb.Logger.WARNING)
        return [answer(1)]
    """)
    host.send(0).result()
    assert [(record.levelname, record.message) for record in caplog.records] == [
        ("INFO", "model_0_0: 100% fine"),
        ("WARNING", "model_0_0: careful"),
    ]
