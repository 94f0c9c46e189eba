"""Which devices there are, what is said when there are none, and who may use them."""

import sys

import numpy as np
import pytest
from cli.samples import DIGITS
from fake_gpus import CORES, MEMORY, TARGETS, executable_for
from harness import assert_close, random
from msgspec.structs import replace
from runtime.gpu.samples import LAYER, layer, on_hardware

import tensorkiln as kiln
from tensorkiln import DeviceArray
from tensorkiln.runtime.gpu import discovery, hip

X = random(5, 8)


@on_hardware
def test_gpus_are_listed_without_being_used(kind, gpus):
    listed = [x for x in kiln.devices() if x.kind == kind]
    description = f"Fake GPU ({TARGETS[kind].partition(':')[2]})"
    assert [(x.name, x.description, x.memory, x.cores) for x in listed] == [
        (f"{kind}:{n}", description, MEMORY, CORES) for n in range(2)
    ]
    assert not gpus.calls["cuDevicePrimaryCtxRetain"]
    assert discovery.exact_target(kind) == TARGETS[kind]
    with pytest.raises(kiln.DeviceError, match=f"no {kind}:2. This machine has {kind}:0, {kind}:1"):
        discovery.open_device(f"{kind}:2")


@on_hardware
def test_a_driver_without_a_gpu_says_so(kind, gpus):
    gpus.count = 0
    assert kind not in {x.kind for x in kiln.devices()}
    with pytest.raises(kiln.DeviceError, match=r"finds no (AMD )?GPU"):
        executable_for(kind, LAYER).run({"x": X})


@pytest.mark.only_on("Linux", reason="it loads ROCm's library")
def test_a_missing_library_is_named(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(kiln.DeviceError, match=r"tensorkiln\[cuda\]"):
        discovery.open_device("cuda")
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    monkeypatch.setattr(hip, "_NAMES", ["libabsent.so"])
    with pytest.raises(kiln.DeviceError, match="Install ROCm"):
        discovery.open_device("amdgpu")
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libabsent.so").write_bytes(b"not a library")
    with pytest.raises(kiln.DeviceError, match=r"libabsent\.so\) can't be loaded: "):
        discovery.open_device("amdgpu")


@pytest.mark.parametrize(("kind", "suited"), [("cuda", "cuda:sm_86"), ("amdgpu", "amdgpu:gfx1100")])
def test_another_architecture_is_refused(kind, suited, gpus):
    gpus.generation, gpus.architecture = (8, 6), b"gfx1100"
    with pytest.raises(kiln.DeviceError, match=f"(?s)for {TARGETS[kind]}, but .*'{suited}'"):
        executable_for(kind, LAYER).run({"x": X})


@on_hardware
def test_a_gpu_that_is_too_old_has_no_target(kind, gpus):
    gpus.generation, gpus.architecture = (7, 5), b"gfx906"
    with pytest.raises(kiln.DeviceError, match=r"is (sm_75|gfx906), and tensorkiln compiles only"):
        kiln.compile(DIGITS / "digits.onnx", target=kind)


@pytest.mark.parametrize("kind", ["cuda"])
def test_ptx_runs_on_later_generations(kind, gpus):
    gpus.generation = (13, 0)
    assert_close(executable_for(kind, LAYER).run({"x": X})[0], layer(X))


@on_hardware
def test_a_rejected_binary_is_an_error(kind):
    image = executable_for(kind, LAYER)._image
    broken = replace(image, device_code=replace(image.device_code, binary=b"nonsense"))
    with pytest.raises(kiln.DeviceError, match=f"can't load the kernels on {kind}:0") as caught:
        kiln.Executable(broken, 1).run({"x": X})
    assert ("this isn't PTX" in str(caught.value)) == (kind == "cuda")


@on_hardware
def test_replicas_are_placed_on_gpus(kind, gpus):
    executable = executable_for(kind, LAYER)
    places = [x for x in kiln.devices() if x.kind == kind] + [kind]
    with kiln.Runner(executable, replicas=places) as runner:
        assert len(gpus.modules) == 2
        for future in [runner.submit({"x": X}) for _ in range(8)]:
            assert_close(future.result(60)[0], layer(X))


def test_a_runner_joins_host_requests_and_passes_device_ones_through(kind):
    buffer, x = DeviceArray(X * 0, kind), DeviceArray(X, kind)
    with kiln.Runner(
        executable_for(kind, LAYER), replicas=2, max_batch=16, allow_row_mixing=True
    ) as runner:
        futures = [runner.submit({"x": given}) for given in (X, x, X, x)]
        futures.append(runner.submit({"x": X}, out={"y": buffer}))
        wrong = runner.submit({"x": DeviceArray(X.T, kind)})
    results = [future.result()[0] for future in futures]
    assert [type(y) for y in results[:2]] == [np.ndarray, DeviceArray] and results[-1] is buffer
    for y in results:
        assert_close(np.asarray(y), layer(X))
    assert isinstance(wrong.exception(), kiln.InputError)


@on_hardware
def test_a_replica_never_lands_on_another_kind_of_device(kind):
    for place in ("cpu", {0}, "sim"):
        with pytest.raises(kiln.DeviceError, match="can't have a replica"):
            kiln.Runner(executable_for(kind, LAYER), replicas=[place])
    with pytest.raises(kiln.DeviceError, match="Code for the CPU can't have a replica"):
        kiln.Runner(kiln.compile(kiln.Program(LAYER)), replicas=[f"{kind}:0"])
