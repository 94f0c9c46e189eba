"""Which models load at start-up, what a failure does to readiness, and following the repository."""

import json
import shutil

import grpc
import numpy as np
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from serving import PATIENCE, eventually, negation, serving, write_model

from tensorkiln import ModelError

PORTS = [("input", "x"), ("output", "y")]


@pytest.fixture
def models(tmp_path):
    write_model(tmp_path, "good", negation())
    write_model(tmp_path, "bad", b"not a model")
    return tmp_path


def test_only_the_chosen_models_load(models):
    with serving(models, load_model=["go*"], exit_on_error=True, strict_readiness=True) as served:
        assert served.client("http").index()[0] == {"name": "bad"} and served.server.is_serving
    with pytest.raises(ModelError, match="no model 'goood'"), serving(models, load_model=["goood"]):
        pass


def test_a_failure_may_stop_the_start(models):
    with (
        pytest.raises(ModelError, match="failed to load 'bad'"),
        serving(models, exit_on_error=True),
    ):
        pass


def test_a_bad_rollout_fails_every_probe_until_it_is_mended(models):
    with (
        serving(models, strict_readiness=True, poll=0.02) as served,
        grpc.insecure_channel(f"127.0.0.1:{served.endpoints.grpc_port}") as channel,
    ):
        health = HealthStub(channel)
        status, body = served.fetch("/v2/health/ready")
        assert status == 400 and json.loads(body)["ready"] is False
        assert (
            health.Check(HealthCheckRequest(service="liveness")).status
            == HealthCheckResponse.SERVING
        )
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            health.Check(HealthCheckRequest(service="other"))
        assert 'kiln_model_state{model="bad",state="failed"} 1.0' in served.metrics()
        assert 'kiln_model_load_failures_total{model="bad"} 1.0' in served.metrics()
        changes = health.Watch(HealthCheckRequest(), timeout=PATIENCE)
        assert next(changes).status == HealthCheckResponse.NOT_SERVING
        write_model(models, "bad", negation())
        assert next(changes).status == HealthCheckResponse.SERVING
        assert served.fetch("/v2/health/ready") == (200, b'{"ready":true}')
        assert 'kiln_model_state{model="bad",state="ready"} 1.0' in served.metrics()


def test_an_ensemble_loads_once_its_missing_step_arrives(tmp_path):
    ports = [f'{kind} {{ name: "{x}" data_type: TYPE_FP32 dims: [-1, 3] }}' for kind, x in PORTS]
    maps = [f'{kind}_map {{ key: "{x}" value: "{x}" }}' for kind, x in PORTS]
    step = f'ensemble_scheduling {{ step {{ model_name: "late" {" ".join(maps)} }} }}'
    write_model(tmp_path, "wrapper", None, " ".join([*ports, step]))
    with serving(tmp_path, poll=0.02, load_model=["wrapper"]) as served:
        assert not served.server.is_serving
        write_model(tmp_path, "late", negation())
        eventually(lambda: served.server.is_ready("wrapper"))


def test_polling_follows_new_changed_and_removed_models(models):
    with serving(models, poll=0.02) as served:
        client, loaded = served.client("grpc"), served.server.loaded
        write_model(models, "new", negation())
        write_model(models, "good", negation(2), version=2)
        eventually(lambda: "new" in loaded and 2 in loaded["good"].versions)
        untouched = loaded["new"]
        write_model(models, "good", b"half a model", version=3)
        eventually(lambda: 'failures_total{model="good"} 1.0' in served.metrics())
        assert client.run("good", {"x": np.ones((1, 3), "float32")}).as_numpy("y")[0, 0] == -2
        for name in ("good", "bad"):
            shutil.rmtree(models / name)
        eventually(lambda: "good" not in loaded and not served.server.reasons)
        assert loaded == {"new": untouched}
