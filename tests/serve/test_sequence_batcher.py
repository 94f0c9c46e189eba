"""Sequences keep their order, their slot and their own state."""

import os
import signal

import numpy as np
import pytest
from numpy.testing import assert_allclose
from serving import answers, eventually, parsed_model, serving, write_model

from tensorkiln.serve.protocol import Request, Status

LONG = "max_sequence_idle_microseconds: 60000000"
WAIT = "max_queue_delay_microseconds: 50000000"
STATE = 'state { input_name: "old" output_name: "new" data_type: TYPE_FP32 %s }'
TOTAL = "g (float[b, 1] x, float[b, 1] old) => (float[b, 1] y, float[b, 1] new) { %s }"
ADD = "y = Add(x, old) new = Identity(y)"
# As in Silero VAD, the state has its rows along axis 1, and the rate is a scalar.
STREAMING = """
    g (float[b, 1] x, float[2, c, 1] old, float rate) => (float[b, 1] y, float[2, c, 1] new) {
      scaled = Mul(x, rate)
      new = Add(old, scaled)
      first = Constant <value = int64[1] {0}> ()
      y = ReduceSum <keepdims = 0> (new, first)
    }
"""
CACHE = """
    g (float[b, 1] x, float[b, n] old) => (float[b, 1] y, float[b, m] new) {
      new = Concat <axis = 1> (old, x)
      last = Constant <value = int64[1] {1}> ()
      y = ReduceSum(new, last)
    }
"""
TABLE = """
    g (int64[1, 1] x, float[4] old) => (float y, float[4] new) {
      one = Constant <value = float[1] {1}> ()
      new = ScatterND <reduction = "add"> (old, x, one)
      y = ReduceMax <keepdims = 0> (new)
    }
"""
FLAGGED = """
    g (float[b, 1] x, float[b] start, int64[b, 1] id) => (float[b] began, int64[b, 1] who) {
      began = Identity(start)
      who = Identity(id)
    }
"""
CONTROLS = """
    control_input [
      { name: "start" control { kind: CONTROL_SEQUENCE_START fp32_false_true: [-1, 5] } },
      { name: "id" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_%s } }
    ]
"""
# It keeps a sum for each place in the batch, and another as implicit state.
SLOTS = """
    import os
    import numpy as np
    import triton_python_backend_utils as pb

    class TritonPythonModel:
        sums = [0, 0]

        def execute(self, requests):
            return [self.answer(*pair) for pair in enumerate(requests)]

        def answer(self, slot, request):
            given = {x.name(): x.as_numpy() for x in request.inputs()}
            if not given["ready"].item():
                return pb.InferenceResponse([])
            if given["x"].item() < 0:
                return pb.InferenceResponse(error="negative")
            self.sums[slot] = given["x"] + self.sums[slot] * (given["start"].item() < 0)
            new = given["old"] + given["x"]
            pid = np.int64([[os.getpid()]])
            outputs = dict(y=self.sums[slot], new=new, who=given["id"], pid=pid)
            return pb.InferenceResponse([pb.Tensor(*pair) for pair in outputs.items()])
"""
WARMUP = 'model_warmup { inputs { key: "x" value { data_type: TYPE_FP32 dims: 1 } } }'
SLOTS_CONFIG = f"""
    max_batch_size: 2  instance_group {{ count: 2 }}
    input {{ name: "x" data_type: TYPE_FP32 dims: 1 }}
    output {{ name: "y" data_type: TYPE_FP32 dims: 1 }}
    output {{ name: "new" data_type: TYPE_FP32 dims: 1 }}
    output {{ name: "who" data_type: TYPE_STRING dims: 1 }}
    output {{ name: "pid" data_type: TYPE_INT64 dims: 1 }}
    sequence_batching {{ {LONG} {CONTROLS % "STRING"} {STATE % "dims: 1"}
        control_input {{ name: "ready" control {{
            kind: CONTROL_SEQUENCE_READY bool_false_true: [false, true] }} }} }}
"""


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    models = tmp_path_factory.mktemp("models")

    def add(name, text, settings, rows=2):
        config = f"max_batch_size: {rows} sequence_batching {{ {settings} }}"
        return write_model(models, name, parsed_model(text), config).parent

    initial = 'initial_state { data_type: TYPE_FP32 dims: 1 data_file: "hundred" }'
    folder = add("total", TOTAL % ADD, f"{LONG} {STATE % initial}")
    (folder / "initial_state").mkdir()
    (folder / "initial_state" / "hundred").write_bytes(np.float32(100).tobytes())
    add("hasty", TOTAL % ADD, f"max_sequence_idle_microseconds: 20000 {STATE % ''}", rows=1)
    add("streaming", STREAMING, f"{LONG} oldest {{ {WAIT} }} {STATE % 'dims: [2, 1]'}", rows=3)
    mixing = STREAMING.replace("Mul(x, rate)", "Softmax <axis = 0> (x)")
    add("mixing", mixing, f"{LONG} oldest {{ {WAIT} }} {STATE % ''}")
    add("cache", CACHE, f"{LONG} {STATE % 'initial_state { dims: 0 zero_data: true }'}")
    add("table", TABLE, f"{LONG} {STATE % ''}", rows=0)
    add("flagged", FLAGGED, f"{LONG} {CONTROLS % 'INT64'}")
    write_model(models, "slots", SLOTS, SLOTS_CONFIG + WARMUP)
    with serving(models) as served:
        yield served


def step(id, x, marks="", **others):
    """`marks` has [ for a start, and ] for an end."""
    inputs = {name: np.float32([[value]]) for name, value in {"x": x, **others}.items()}
    flags = {"sequence_start": "[" in marks, "sequence_end": "]" in marks}
    return Request(inputs, (), {"sequence_id": id, **flags})


def results(served, name, steps, cancelled=(), output="y"):
    responses = answers(served, name, steps, cancelled)
    return [x.error.status if x.error else x.outputs[output].item() for x in responses]


@pytest.mark.parametrize("id", [2**62 + 1, "a name"])
def test_triton_clients_keep_a_running_sum(client, id):
    def add(**flags):
        return client.run("total", {"x": np.float32([[2]])}, sequence_id=id, **flags).as_numpy("y")

    assert [add(sequence_start=True), add(), add(sequence_end=True)] == [102, 104, 106]
    metadata = client.get_model_metadata("total")
    assert [x["name"] for x in metadata["inputs"] + metadata["outputs"]] == ["x", "y"]


@pytest.mark.parametrize(("name", "initial"), [("total", 100), ("cache", 0), ("slots", 0)])
def test_more_sequences_than_slots_interleave_without_sharing_state(served, name, initial):
    random = np.random.default_rng(0)
    ids = random.permutation(np.repeat(np.arange(1, 13), 9)).tolist()
    steps, expected, seen = [], [], {}
    for id, x in zip(ids, random.integers(0, 1000, len(ids)).tolist(), strict=True):
        seen.setdefault(id, []).append(x)
        steps.append(step(id, x, {1: "[", 9: "]"}.get(len(seen[id]), "")))
        expected.append(initial + sum(seen[id]))
    assert results(served, name, steps) == expected
    assert not served.server.model(name).backend.has_sequences


def test_state_along_axis_1_and_a_scalar_batch_across_streams(served):
    steps = [
        step(id, id * x, marks, rate=10) for x, marks in [(1, "["), (2, "]")] for id in (1, 2, 3)
    ]
    assert results(served, "streaming", steps) == [20, 40, 60, 60, 120, 180]
    assert list(served.server.model("streaming").statistics.batches) == [3]


def test_streams_that_would_affect_each_other_run_alone(served):
    assert results(served, "mixing", [step(id, id, "[]", rate=1) for id in (1, 2)]) == [2, 2]


def test_a_cache_grows_where_it_lies(served):
    sequences, addresses = served.server.model("cache").backend._sequences, []
    for n in range(32):
        assert_allclose(results(served, "cache", [step(1, 1, "" if n else "[")]), n + 1)
        addresses.append(sequences[1].state["old"].ctypes.data)
    assert np.count_nonzero(np.diff(addresses)) <= 4
    assert results(served, "cache", [step(1, 1, "]")]) == [33]


def test_a_scatter_writes_its_state_where_it_lies_and_so_a_failure_ends_it(served):
    def count(position, marks=""):
        request = step(1, 0, marks)
        request.inputs["x"] = np.int64([[position]])
        return results(served, "table", [request])[0]

    assert count(2, "[") == 1
    table = served.server.model("table").backend._sequences[1].state["old"]
    assert [count(0), count(2)] == [1, 2] and table.tolist() == [1, 0, 2, 0]
    assert [count(9), count(0), count(0, "[]")] == [Status.INVALID, Status.INVALID, 1]


def test_controls_have_the_configured_values(served):
    steps = [step(7, 0, "["), step(7, 0, "]"), step("seven", 0, "[]")]
    first, last, named = answers(served, "flagged", steps)
    assert [x.outputs["began"].item() for x in (first, last)] == [5, -1]
    assert first.outputs["who"].item() == 7 and "must be a number" in str(named.error)
    assert results(served, "slots", [step("seven", 0, "[]")], output="who") == [b"seven"]


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (step(0, 1, "["), "non-zero or non-empty correlation ID"),
        (step(True, 1, "["), "non-zero or non-empty correlation ID"),
        (step("x" * 129, 1, "["), "up to 128 characters"),
        (step(5, 1), "must specify the START flag"),
        (step(5, 1, "[", old=0), "no input 'old'"),
    ],
)
def test_a_request_that_fits_no_sequence_is_told_why(served, request_, message):
    assert message in str(answers(served, "total", [request_])[0].error)


def test_a_start_begins_afresh_whether_or_not_there_was_an_end(served):
    steps = [step(1, 1, marks) for marks in ("[", "", "[", "]", "[]", "")]
    assert results(served, "total", steps) == [101, 102, 101, 102, 101, Status.INVALID]


def test_an_idle_sequence_gives_up_its_slot(served):
    assert results(served, "hasty", [step(1, 1, "["), step(2, 5, "[]")]) == [1, 5]
    assert "idle for 0.02 s" in str(answers(served, "hasty", [step(1, 1)])[0].error)


def test_cancelling_a_request_ends_its_sequence(served):
    steps = [step(1, 1, marks) for marks in ("[", "", "", "[", "]")]
    cancelled = [Status.CANCELLED] * 2
    assert results(served, "total", steps, cancelled=[1]) == [101, *cancelled, 101, 102]


def test_a_sequence_outlives_a_rejected_request_but_not_a_rejected_start(served):
    steps = [step(1, 1, "["), step(1, -1), step(1, 2, "]"), step(2, -1, "["), step(2, 1)]
    expected = [1, Status.INTERNAL, 3, Status.INTERNAL, Status.CANCELLED]
    assert results(served, "slots", steps, output="new") == expected


def test_a_sequence_ends_with_its_worker_and_the_others_go_on(served):
    victim, _ = results(served, "slots", [step(1, 1, "["), step(2, 1, "[")], output="pid")
    instances = served.server.model("slots").backend._backend.instances
    os.kill(victim, signal.SIGKILL)
    eventually(lambda: all(x.is_serving and x.process.pid != victim for x in instances))
    assert results(served, "slots", [step(1, 1), step(2, 1, "]")]) == [Status.UNAVAILABLE, 2]
    assert results(served, "slots", [step(1, 1)]) == [Status.INVALID]
