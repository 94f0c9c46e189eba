"""Models load when they are asked for, and the least recently used make room."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from serving import onnx_model, serving, write_model
from tritonclient.utils import InferenceServerException

SIZE = 400_000  # bytes of weights in each model, of which the limit holds two
INPUTS = {"i": np.int64([5])}
WRAPPER = """
    platform: "ensemble"
    input { name: "i" data_type: TYPE_INT64 dims: 1 }
    output { name: "y" data_type: TYPE_FP32 dims: 1 }
    ensemble_scheduling { step {
        model_name: "a" input_map { key: "i" value: "i" } output_map { key: "y" value: "y" }
    } }
"""


def table(size):
    values = np.random.default_rng(0).random(size // 4, np.float32)
    values[5] = 7
    return onnx_model(lambda op, i: {"y": op.Gather(values, i)}, i=("int64", (1,)))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name in "abc":
        write_model(folder, name, table(SIZE))
    write_model(
        folder,
        "stateful",
        table(SIZE),
        "sequence_batching { max_sequence_idle_microseconds: 60000000 }",
    )
    write_model(folder, "huge", table(3 * SIZE))
    write_model(folder, "wrapper", None, WRAPPER)
    write_model(folder, "broken", b"not a model")
    return folder


@pytest.fixture
def served(models):
    with serving(models, load_on_demand=True, memory_limit=int(2.5 * SIZE)) as served:
        yield served


def use(client, *names, **options):
    for name in names:
        assert client.run(name, INPUTS, **options).as_numpy("y") == [7]


def test_the_least_recently_used_model_is_evicted(served, client):
    assert client.is_server_ready() and not served.server.loaded
    use(client, *"abac")
    assert set(served.server.loaded) == {"a", "c"}
    assert client.get_model_metadata("b")["name"] == "b"
    assert set(served.server.loaded) == {"b", "c"}


def test_a_model_that_cannot_load_evicts_nothing_and_spares_readiness(served):
    use(client := served.client("http"), "a", "b")
    for name, message in [
        ("huge", "--memory-limit"),
        ("broken", "failed to load"),
        ("x", "unknown"),
    ]:
        with pytest.raises(InferenceServerException, match=message):
            use(client, name)
    assert client.is_server_ready() and set(served.server.loaded) == {"a", "b"}


def test_an_ensemble_brings_its_steps_and_leaves_before_them(served):
    use(client := served.client("grpc"), "wrapper", "b", "c")
    assert set(served.server.loaded) == {"b", "c"} and client.is_server_ready()


def test_open_sequences_and_chosen_models_stay(models):
    with serving(
        models, load_on_demand=True, memory_limit=int(2.5 * SIZE), load_model=["a"]
    ) as served:
        use(client := served.client("http"), "stateful", sequence_id=1, sequence_start=True)
        with pytest.raises(InferenceServerException, match="no room for 'b'"):
            use(client, "b")
        use(client, "stateful", sequence_id=1, sequence_end=True)
        use(client, "b")
        assert set(served.server.loaded) == {"a", "b"}


def test_clients_that_compete_for_room_are_all_answered(served):
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda name: use(served.client("grpc"), *name * 5), "abcabc"))
    assert len(served.server.loaded) == 2
