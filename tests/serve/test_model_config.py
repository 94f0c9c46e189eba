"""Instance groups that ask for GPUs."""

from collections import Counter

import numpy as np
import pytest
from fake_gpus import faking
from numpy.testing import assert_array_equal
from serving import GATE, GATE_CONFIG, negation, serving, write_model

import tensorkiln as kiln
from tensorkiln.runtime.gpu.discovery import open_device
from tensorkiln.serve import model_config
from tensorkiln.serve.model_config import ModelConfig

ON_GPU = "instance_group { kind: KIND_GPU }"


def test_without_a_gpu_onnx_fails_to_load_and_python_is_warned(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(model_config, "devices", lambda: kiln.devices()[:1])
    write_model(tmp_path, "kind", negation(), ON_GPU)
    write_model(tmp_path, "listed", negation(), "instance_group { gpus: 0 }")
    write_model(tmp_path, "python", GATE, GATE_CONFIG + ON_GPU)
    with serving(tmp_path) as served:
        assert list(served.server.loaded) == ["python"]
        for name in ("kind", "listed"):
            assert "KIND_GPU, but there is no GPU" in served.reason(name)
    assert "'python' must find a GPU by itself" in caplog.text


def test_a_group_has_its_count_on_each_of_its_gpus(tmp_path_factory):
    groups = [{"kind": "KIND_GPU", "count": 2}, {"kind": "KIND_GPU", "count": 1, "gpus": [1]}]
    with faking("cuda", tmp_path_factory):
        config = ModelConfig(instance_group=groups)
        assert Counter(model_config.assign_gpus(config)) == {"cuda:0": 2, "cuda:1": 3}
        assert config.instance_group[0].gpus == [0, 1]
        config.instance_group[1].gpus[0] = 2
        with pytest.raises(kiln.DeviceError, match="GPU 2, but there is only cuda:0, cuda:1"):
            model_config.assign_gpus(config)


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_model_runs_on_the_gpu_that_it_asks_for(tmp_path, monkeypatch, is_saved):
    simulator = open_device("sim").properties
    monkeypatch.setattr(model_config, "devices", lambda: [simulator])
    folder = write_model(tmp_path, "m", None if is_saved else negation(), ON_GPU)
    if is_saved:
        kiln.save(kiln.compile(negation()), folder / "model.kiln")
    x = np.float32([[1, -2, 3]])
    with serving(tmp_path) as served:
        assert_array_equal(served.client("grpc").run("m", {"x": x}).as_numpy("y"), -x)
        assert served.server.model("m").backend.target == "sim"
