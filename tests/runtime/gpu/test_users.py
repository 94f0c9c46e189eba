"""Saved files, the cache, the command and the other libraries' interfaces, with GPU targets."""

import json
import pickle

import numpy as np
import pytest
from fake_gpus import TARGETS, executable_for
from gpu_tools import need
from harness import assert_close, random
from runtime.gpu.samples import LAYER, layer, on_hardware
from typer.testing import CliRunner

import tensorkiln as kiln
from tensorkiln.api import compilation
from tensorkiln.cli.app import app
from tensorkiln.compat import migraphx, onnx_backend
from tensorkiln.compat import onnxruntime as ort
from tensorkiln.formats import images
from tensorkiln.runtime.gpu import discovery

X = random(5, 8)
PROVIDERS = {"cuda": "CUDAExecutionProvider", "amdgpu": "MIGraphXExecutionProvider"}
CPU = "CPUExecutionProvider"


def model():
    b = kiln.Builder()
    x = b.input("x", "float32", ("n", 8))
    return b.to_onnx({"y": b.op.Neg(x), "parts": b.op.SequenceConstruct(x, b.op.Abs(x))})


MODEL = model()
BYTES = MODEL.SerializeToString()


@pytest.fixture
def no_gpus(monkeypatch):
    def missing(kind):
        raise kiln.DeviceError(f"{kind} is missing")

    monkeypatch.setattr(discovery, "devices_of", missing)


@pytest.fixture
def compiles_for_fakes(monkeypatch, tmp_path):
    monkeypatch.setenv("KILN_CACHE", str(tmp_path))  # the fakes' code has a real target's key

    def compiled(program, target, overwrites):
        return executable_for(target.partition(":")[0], program._graph)._image

    monkeypatch.setattr(compilation, "_compiled", compiled)


@pytest.mark.parametrize("target", ["cuda:sm_90", "amdgpu:gfx942"])
def test_without_its_gpu_an_executable_loads_and_refuses_to_run(target, no_gpus, monkeypatch):
    if target.startswith("amdgpu"):
        need("ld.lld")
    original = kiln.compile(BYTES, target=target)
    saved = kiln.save_buffer(original)
    copies = [kiln.load_buffer(saved), kiln.load_buffer(saved, recompile=True)]
    with monkeypatch.context() as patch:
        patch.setattr(compilation, "_compiled", lambda *_: pytest.fail("it wasn't cached"))
        copies.append(kiln.compile(BYTES, target=target))
    monkeypatch.setattr(images, "release", lambda: "another")
    with pytest.warns(UserWarning, match="Recompiling"):
        copies.append(kiln.load_buffer(saved))
    assert copies[0].assembly() == original.assembly()
    for executable in copies:
        assert executable.target == target
        assert executable._image.device_code == original._image.device_code
        with pytest.raises(kiln.DeviceError, match="is missing"):
            executable.run({"x": X})
    with pytest.raises(kiln.DeviceError, match="is missing"):
        kiln.Runner(original)


def test_a_saved_executable_runs(kind):
    executable = executable_for(kind, LAYER)
    for loaded in (
        pickle.loads(pickle.dumps(executable)),
        kiln.load_buffer(kiln.save_buffer(executable, "json")),
    ):
        assert loaded.target == TARGETS[kind]
        assert_close(loaded.run({"x": X})[0], layer(X))


def test_a_sequence_comes_back_on_the_host():
    y, parts = kiln.compile(BYTES, target="sim").run({"x": kiln.DeviceArray(X, "sim")})
    assert_close(y.numpy(), -X)
    assert_close(np.stack(parts), np.stack([X, abs(X)]))


def test_the_commands_take_a_gpu_target(tmp_path, no_gpus, monkeypatch):
    def command(*words):
        return CliRunner().invoke(app, [words[0], str(path), *words[1:]])

    (path := tmp_path / "model.onnx").write_bytes(BYTES)
    assert "cuda is missing" in str(command("run", "--target", "cuda:sm_90").exception or "")
    monkeypatch.undo()
    assert "Running on sim (" in command("verify", "--target", "sim").output
    timed = command("bench", "--target", "sim", "--profile", "--rounds", "1", "--json")
    assert all(kernel["seconds"] > 0 for kernel in json.loads(timed.output)["kernels"])


def test_a_request_for_a_gpu_fails_without_one(no_gpus):
    for provider in (*PROVIDERS.values(), "DmlExecutionProvider"):
        with pytest.raises(kiln.DeviceError, match=f"'{provider}' is not available"):
            ort.InferenceSession(BYTES, providers=[provider])
    with pytest.raises(kiln.DeviceError, match=r"(?s)no GPU.*amdgpu is missing.*cuda is missing"):
        migraphx.get_target("gpu")
    assert not onnx_backend.supports_device("CUDA")
    assert (ort.get_available_providers(), ort.get_device()) == ([CPU], "CPU")


def test_the_cpu_stands_in_only_if_it_is_listed_and_with_a_warning(no_gpus):
    with pytest.warns(UserWarning, match=f"(?s)cuda is missing.*Using '{CPU}'"):
        session = ort.InferenceSession(BYTES, providers=[PROVIDERS["cuda"], CPU])
    assert session.get_providers() == [CPU]


@on_hardware
def test_a_provider_runs_on_its_gpu(kind, gpus, compiles_for_fakes):
    provider = PROVIDERS[kind]
    assert provider in ort.get_available_providers() and ort.get_device() == "GPU"
    session = ort.InferenceSession(BYTES, providers=[(provider, {"device_id": 1}), CPU])
    assert_close(session.run(["y"], {"x": X})[0], -X)
    assert session.get_provider_options() == {provider: {"device_id": "1"}, CPU: {}}
    assert {context for context, _ in gpus.allocations.values()} == {2}


@on_hardware
def test_migraphxs_gpu_is_whichever_there_is(kind):
    if len({x.kind for x in kiln.devices()}) > 2:
        pytest.skip("this machine has a real GPU of the other kind")
    assert migraphx.get_target("gpu").name == TARGETS[kind]


@pytest.mark.parametrize("kind", ["cuda"])
def test_the_onnx_backend_runs_on_cuda(kind, gpus, compiles_for_fakes):
    assert onnx_backend.supports_device("CUDA:1")
    assert_close(onnx_backend.run_model(MODEL, [X], "CUDA:1")[0], -X)
    assert gpus.calls["cuLaunchKernel"]
