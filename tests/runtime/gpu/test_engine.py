"""Runs on the simulator, and through the CUDA and HIP classes on stand-ins for their libraries."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from fake_gpus import executable_for, release_everything
from harness import assert_close, graph_of, random, weight
from runtime.gpu.samples import LAYER, LOOKUP, SHAPER, layer, on_hardware

import tensorkiln as kiln
from tensorkiln import DeviceArray, ops
from tensorkiln.dtypes import float32, int64
from tensorkiln.ops.randomness import random_key
from tensorkiln.targets import GPU_TARGETS, Target

X = random(5, 8)


@pytest.mark.parametrize("rows", [0, 1, 70])
def test_host_arrays_give_host_arrays(kind, rows):
    x = random(8, rows).T
    (y,) = executable_for(kind, LAYER).run({"x": x})
    assert type(y) is np.ndarray
    assert_close(y, layer(x))


def test_device_arrays_give_device_arrays_that_later_runs_leave_alone(kind):
    executable = executable_for(kind, LAYER)
    (first,) = executable.run({"x": DeviceArray(X, kind)})
    (second,) = executable.run({"x": first})
    executable.run({"x": -X})
    assert (first.device, first.shape, first.dtype) == (
        f"{kind}:0".replace("sim:0", "sim"),
        X.shape,
        X.dtype,
    )
    assert_close(first.numpy(), layer(X))
    assert_close(second.numpy(), layer(layer(X)))


@on_hardware
def test_a_warm_run_on_the_device_allocates_and_copies_nothing(kind, gpus):
    executable, x = executable_for(kind, LAYER), DeviceArray(X, kind)
    executable.run({"x": x})
    assert gpus.uploaded == X.nbytes + executable._image.weights.nbytes
    gpus.calls.clear()
    executable.run({"x": x})
    assert not [name for name in gpus.calls if "Mem" in name or "alloc" in name or "Create" in name]


@pytest.mark.parametrize("input_is_on_device", [False, True])
def test_outputs_go_into_the_callers_memory(kind, input_is_on_device):
    executable = executable_for(kind, LAYER)
    x = DeviceArray(X, kind) if input_is_on_device else X
    plain, gapped, swapped = X * 0, np.zeros((5, 16), float32)[:, ::2], np.zeros((5, 8), ">f4")
    for buffer in (plain, gapped, swapped, DeviceArray(X * 0, kind)):
        assert executable.run({"x": x}, out={"y": buffer})["y"] is buffer
        assert_close(np.asarray(buffer, float32), layer(X))


def test_device_arrays_are_checked_like_any_others(kind):
    executable, x = executable_for(kind, LAYER), DeviceArray(X, kind)
    for feeds, out, message in [
        ({"x": DeviceArray(X.astype("f8"), kind)}, None, "has dtype float64"),
        ({"x": DeviceArray(X.T, kind)}, None, r"has shape \(8, 5\)"),
        ({"z": x}, None, "no input 'z'"),
        ({"x": x}, {"y": DeviceArray(X[1:], kind)}, r"has shape \(4, 8\)"),
        ({"x": x}, {"y": x}, "overlaps 'x'"),
        ({"x": X}, {"y": X}, "overlaps 'x'"),
        ({"x": x}, [x], "must be a dict"),
    ]:
        with pytest.raises(kiln.InputError, match=message):
            executable.run(feeds, out=out)


def test_a_bad_index_fails_only_its_run(kind):
    executable = executable_for(kind, LOOKUP)
    with pytest.raises(kiln.InputError, match="Index 77 is out of range"):
        executable.run({"ids": np.array([1, 77]), "shape": np.array([2, 1])})
    (y,) = executable.run({"ids": np.array([1, -1]), "shape": np.array([2, 1])})
    assert y.tolist() == [[10], [30]]


def test_a_bad_index_is_reported_before_what_it_may_have_caused(kind):
    with pytest.raises(kiln.InputError, match="Index 77 is out of range"):
        executable_for(kind, LOOKUP).run({"ids": np.array([1, 77]), "shape": np.array([5, 5])})


def test_an_outputs_shape_may_come_from_data(kind):
    executable, x = executable_for(kind, SHAPER), random(12)
    feeds = {"x": DeviceArray(x, kind), "shape": np.array([3, 4])}
    (kept,) = executable.run(feeds)
    assert_close(executable.run({"x": -x, "shape": np.array([2, 6])})[0], -2 * x.reshape(2, 6))
    assert_close(kept.numpy(), 2 * x.reshape(3, 4))
    (y,) = executable.run(feeds, out={"y": DeviceArray(np.zeros((3, 4), float32), kind)})
    assert_close(y.numpy(), 2 * x.reshape(3, 4))
    with pytest.raises(kiln.InputError, match=r"has shape \(4, 3\)"):
        executable.run(feeds, out={"y": DeviceArray(np.zeros((4, 3), float32), kind)})
    with pytest.raises(kiln.InputError, match="12"):
        executable.run(feeds | {"shape": np.array([5, 5])})


def _doubling(x, most):
    def step(_, state):
        doubled = state[1] * 2
        return ops.less(ops.reduce(doubled, "add", [0]), most), doubled, doubled

    return ops.loop(step, [ops.constant(np.array([True])), x], conditional=True)[1:]


DOUBLING = graph_of(_doubling, x=("n",), most=(1,))


def test_a_loop_reads_its_condition_and_grows_its_stack(kind):
    feeds = {"x": np.ones(70, float32), "most": np.float32([1e9])}
    results, expected = executable_for(kind, DOUBLING).run(feeds), ops.interpret(DOUBLING, feeds)
    assert results["y1"].shape == (24, 70)
    for name, array in results.items():
        assert_close(array, expected[name])


KEY = graph_of(lambda: random_key() + 1)


def test_the_host_gives_each_run_a_seed(kind):
    executable = executable_for(kind, KEY)
    assert len({executable.run({})[0].item() for _ in range(3)}) == 3


INCREMENT = graph_of(lambda x: x + weight(8), x=("n", 8))


def test_an_output_may_overwrite_its_input(kind):
    executable = executable_for(kind, INCREMENT, overwrites=(("y", "x"),))
    for x in (X.copy(), DeviceArray(X, kind)):
        assert executable.run({"x": x})[0] is x
        assert_close(np.asarray(x), ops.interpret(INCREMENT, {"x": X})["y"])


WRITE = graph_of(lambda x, at: ops.scatter(x, [at], weight(2, 8)) + 1, x=("n", 8), at=(int64, 2))


def test_a_bad_index_leaves_an_overwritten_input_as_it_was(kind):
    executable, x = executable_for(kind, WRITE, overwrites=(("y", "x"),)), DeviceArray(X, kind)
    with pytest.raises(kiln.InputError, match="Index 77"):
        executable.run({"x": x, "at": np.array([0, 77])})
    assert_close(x.numpy(), X)


def test_runs_that_overlap_share_the_weights(kind, gpus):
    executable, inputs = executable_for(kind, LAYER), [random(n, 8) for n in range(1, 25)]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda x: executable.run({"x": x})[0], inputs))
    for x, y in zip(inputs, results, strict=True):
        assert_close(y, layer(x))
    assert len(gpus.modules) == (kind != "sim") and len(gpus.streams) <= 4


def test_a_profile_has_each_launch(kind):
    timings = executable_for(kind, LAYER)._loaded().profile({"x": X})
    assert timings and all(timing.seconds > 0 for timing in timings)
    assert max(timing.flops for timing in timings) >= 2 * 5 * 8 * 8


@on_hardware
def test_a_run_goes_where_its_tensors_are_and_restores_the_current_device(kind, gpus):
    executable = executable_for(kind, LAYER)
    gpus.contexts[:] = [1]
    (y,) = executable.run({"x": DeviceArray(X, f"{kind}:1")})
    assert y.device == f"{kind}:1" and gpus.contexts == [1]
    assert_close(y.numpy(), layer(X))
    with pytest.raises(kiln.InputError, match=f"'x' is on {kind}:1 and 'y' is on {kind}:0"):
        executable.run({"x": y}, out={"y": DeviceArray(X, kind)})
    with pytest.raises(kiln.DeviceError, match="compiled for"):
        executable.run({"x": DeviceArray(X, "sim")})


@on_hardware
def test_a_refused_launch_names_its_kernel(kind, gpus):
    executable, gpus.refuses_launches = executable_for(kind, LAYER), True
    kernel = executable._image.steps[0].kernel
    with pytest.raises(kiln.DeviceError, match=f"launch '{kernel}' on {kind}:0: the fake says no"):
        executable.run({"x": X})
    gpus.refuses_launches = False
    assert_close(executable.run({"x": X})[0], layer(X))


def test_only_hip_limits_a_grid_by_its_threads():
    assert GPU_TARGETS["cuda:sm_90"].max_groups(256) == 2**31 - 1
    assert GPU_TARGETS["amdgpu:gfx942"].max_groups(256) == 2**24 - 1


def test_a_grid_beyond_the_targets_limit_is_refused(monkeypatch):
    monkeypatch.setattr(Target, "max_groups", lambda _, threads: 4)
    executable = executable_for("sim", graph_of(lambda x: -x, x=("n",)))
    assert_close(executable.run({"x": random(1000)})[0], -random(1000))
    with pytest.raises(kiln.DeviceError, match="can't launch"):
        executable.run({"x": random(100_000)})


FILLER = graph_of(lambda n: ops.full(ops.measure(n), 1, float32), n=(int64, 1))


def test_a_size_that_the_device_cannot_hold_is_an_error(kind):
    executable = executable_for(kind, FILLER)
    with pytest.raises(MemoryError, match=f"can't allocate .* GiB on {kind}"):
        executable.run({"n": np.array([1 << 45])})
    assert executable.run({"n": np.array([3])})[0].tolist() == [1, 1, 1]


@on_hardware
def test_everything_goes_back_with_the_executable(kind, gpus):
    executable_for(kind, DOUBLING).run({"x": np.ones(3, float32), "most": np.float32([99])})
    release_everything(gpus)
    assert (gpus.allocations, gpus.streams, gpus.modules) == ({}, {}, {})
