"""What a model asks of the server."""

import os
import signal

import numpy as np
from serve.python.hosting import ADD_ONE, DECOUPLED, PORTS

REPEAT = """
    def execute(self, requests):
        sender = requests[0].get_response_sender()
        for n in range(x_of(requests[0])[0]):
            sender.send(answer(n))
        sender.send(flags=FINAL)
"""
EVALUATE = """
    def execute(self, requests):
        return [answer(eval(x_of(requests[0])[0], globals() | {"self": self}))]
"""


def evaluate(host, code, name="model"):
    return host.send(np.array([code], object), name)


def test_a_model_calls_others(host):
    host.add(ADD_ONE, name="add")
    host.add(REPEAT, DECOUPLED, name="repeat")
    host.add(EVALUATE)
    for code, expected in {
        "y_of(call(b'add', [1, 2]).exec())": [2, 3],
        "y_of(call('add', 1, model_version=1, timeout=60_000_000).exec())": [2],
        "[y_of(r)[0] for r in call('add', 1).exec(decoupled=True)]": [2],
        "[len(r.output_tensors()) for r in call('repeat', 2).exec(decoupled=True)]": [1, 1, 0],
        "call('absent', 1).exec().error().code() == pb.TritonError.NOT_FOUND": [True],
        "call('add', 1, model_version=2).exec().has_error()": [True],
        "'decoupled=True' in call('repeat', 1).exec().error().message()": [True],
        "'TypeError' in call('add', 'text').exec().error().message()": [True],
        "[pb.is_model_ready('add'), pb.is_model_ready('add', '2')]": [True, False],
        "pb.load_model('new', '{}', {'file:1/model.py': b'text'}) or 0": [0],
    }.items():
        assert evaluate(host, code).y() == expected, code
    assert host.controlled == [("load", "new", "{}", {"file:1/model.py": b"text"})]
    error = evaluate(host, "pb.unload_model('add')").error()
    assert str(error).startswith("TritonModelException: Model control is off.")


def test_calls_run_side_by_side_from_coroutines_and_threads(host):
    host.add(ADD_ONE, name="add")
    host.add(REPEAT, DECOUPLED, name="repeat")
    host.add("""
    async def execute(self, requests):
        sums = await asyncio.gather(*(call("add", n).async_exec() for n in range(20)))
        threads = [asyncio.to_thread(call("add", n).exec) for n in range(20, 40)]
        sums += await asyncio.gather(*threads)
        stream = await call("repeat", 3).async_exec(decoupled=True)
        counts = [response async for response in stream] + list(stream)
        return [answer([y_of(r)[0] for r in sums + counts if r.output_tensors()])]
    """)
    assert host.send(0).y() == [*range(1, 41), 0, 1, 2, 0, 1, 2]


def test_a_call_is_cancelled_on_request_or_when_its_caller_dies(host):
    host.add(
        """
    def execute(self, requests):
        sender = requests[0].get_response_sender()
        sender.send(answer(0))
        while not sender.is_cancelled():
            time.sleep(0.002)
        touch(f"cancelled{x_of(requests[0])[0]}")
        sender.send(flags=FINAL)
    """,
        DECOUPLED,
        name="endless",
    )
    host.add(EVALUATE)
    cancelling = "(s := call('endless', 1).exec(True), next(s), s.cancel(), len(list(s)))[-1]"
    assert evaluate(host, cancelling).y() == [1]
    assert evaluate(host, "next(call('endless', 2).exec(True)) and os._exit(1)").error()
    host.wait_until(host.file("cancelled2", "endless").exists)


METERED = (
    EVALUATE
    + """
    def initialize(self, args):
        self.count = pb.MetricFamily("seen", "Seen", pb.MetricFamily.COUNTER).Metric({"a": "b"})
        self.level = pb.MetricFamily("level", "", kind=pb.MetricFamily.GAUGE).Metric()
        self.sizes = pb.MetricFamily("size", "", pb.MetricFamily.HISTOGRAM).Metric(buckets=[1, 2.5])
        self.count.increment(1)
"""
)


def test_metrics_are_shared_and_outlive_workers(host):
    model = host.add(METERED, PORTS + "instance_group { count: 2 }")
    host.add(METERED, name="other")
    value = host.metrics.get_sample_value
    assert evaluate(host, "self.count.value()").y() == [3]
    assert evaluate(host, "self.level.set(5) or self.level.increment(-1.5) or 0").y() == [0]
    assert evaluate(host, "len([self.sizes.observe(x) for x in (1, 2, 9)])", "other").y() == [3]
    assert [value("size_bucket", {"le": le}) for le in ("1", "2.5", "+Inf")] == [1, 2, 3]
    assert (value("level"), value("size_count"), value("size_sum")) == (3.5, 3, 12)
    for code, reason in {
        "self.count.increment(-1)": "can only grow",
        "self.count.set(1)": "counter has no set",
        "self.sizes.value()": "histogram has no value",
        "pb.MetricFamily('seen', '', pb.MetricFamily.GAUGE)": "is a counter already",
        "pb.MetricFamily('a b', '', pb.MetricFamily.GAUGE)": "valid name",
        "pb.MetricFamily('size_sum', '', pb.MetricFamily.GAUGE)": "clashes",
        "pb.MetricFamily('size', '', pb.MetricFamily.HISTOGRAM).Metric()": "buckets",
        "pb.MetricFamily('size', '', pb.MetricFamily.HISTOGRAM).Metric({}, [2, 1])": "ascending",
    }.items():
        assert reason in str(evaluate(host, code).error())

    os.kill(model.instances[0].process.pid, signal.SIGKILL)
    host.wait_until(lambda: value("seen", {"a": "b"}) == 4)
    host.remove()
    assert value("seen", {"a": "b"}) == 4
    host.remove("other")
    assert not list(host.metrics.collect())
