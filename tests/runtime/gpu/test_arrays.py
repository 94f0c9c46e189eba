import ctypes
import gc
import pickle
import weakref

import numpy as np
import pytest
from fake_gpus import MEMORY, executable_for
from harness import assert_close, build, random
from runtime.gpu.samples import LAYER, layer, on_hardware

import tensorkiln as kiln
from tensorkiln import DeviceArray, dtypes
from tensorkiln.runtime import dlpack
from tensorkiln.runtime.gpu.device import DEFAULT_STREAM

X = random(5, 8)
DLPACK_TYPES = {"cuda": 2, "amdgpu": 10, "sim": 12}


class Foreign:
    """Another library's view of an array. The fakes' memory is the host's, so NumPy can make it."""

    def __init__(self, array, choose=lambda whole: whole):
        self.array, self.streams = array, []
        memory = (ctypes.c_char * array.nbytes).from_address(array._address)
        self.view = choose(np.frombuffer(memory, array.dtype).reshape(array.shape))

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, *, stream, **options):
        self.streams.append(stream)
        capsule = self.view.__dlpack__(**options)
        dlpack.description(capsule).device[:] = self.__dlpack_device__()
        return capsule


class Forwarding:
    """It hides what the array is, so it is taken by DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "bfloat16", "float64"])
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_values_survive_the_trip_and_dlpack(kind, dtype, shape):
    values = random(*shape).astype(dtypes.named(dtype))
    array = DeviceArray(values, kind)
    viewed = DeviceArray(Forwarding(array), kind)
    assert viewed is not array and viewed._address == array._address
    for result in (np.asarray(array), viewed.numpy(), pickle.loads(pickle.dumps(array)).numpy()):
        assert (result.dtype, result.shape) == (values.dtype, shape)
        assert result.tobytes() == values.tobytes()


def test_a_capsule_describes_the_device_and_keeps_the_memory(kind):
    array = DeviceArray(X, kind)
    address, allocation = array._address, weakref.ref(array._owner.allocation)
    for version in (None, (1, 0)):
        described = dlpack.description(capsule := array.__dlpack__(max_version=version))
        assert (described.data, *described.device) == (address, DLPACK_TYPES[kind], 0)
    del array
    assert DeviceArray(-X, kind)._address != address and allocation() and capsule


def test_a_foreign_tensor_is_kept_for_as_long_as_it_is_viewed(kind):
    foreign = Foreign(whole := DeviceArray(X, kind))
    viewed, kept = DeviceArray(foreign, kind), weakref.ref(foreign.view)
    del foreign
    assert kept() is not None and viewed._address == whole._address
    del viewed
    gc.collect()
    assert kept() is None


def test_numpy_can_ask_for_a_copy_but_not_for_a_view(kind):
    array = DeviceArray(X, kind)
    with pytest.raises((BufferError, RuntimeError), match="device"):
        np.from_dlpack(array)
    with pytest.raises(ValueError, match="copied"):
        np.asarray(array, copy=False)
    if np.lib.NumpyVersion(np.__version__) >= "2.1.0":
        assert_close(np.from_dlpack(array, device="cpu"), X)


def test_a_run_waits_for_the_producers_work(kind, gpus):
    executable, foreign = executable_for(kind, LAYER), Foreign(DeviceArray(X * 0, kind))
    executable.run({"x": X})
    source = DeviceArray(X, kind)
    foreign.array._copy_from(source, DEFAULT_STREAM)  # the fakes leave this pending
    assert_close(executable.run({"x": foreign})[0].numpy(), layer(X))
    assert foreign.streams == [{"cuda": 1, "amdgpu": 0, "sim": None}[kind]]


@on_hardware
def test_a_producer_is_asked_with_its_own_device_current(kind, gpus):
    """PyTorch refuses otherwise."""
    array, contexts = DeviceArray(X, f"{kind}:1"), []

    def export(**options):
        contexts.append(gpus.contexts[-1])
        return array.__dlpack__(**options)

    foreign = Forwarding(array)
    foreign.__dlpack__ = export
    DeviceArray(foreign, f"{kind}:1")
    assert contexts == [2]


@pytest.mark.parametrize(
    "choose",
    [lambda x: x[::-2, 1:9], lambda x: x[:8, :5].T, lambda x: x.ravel()[1:41].reshape(5, 8)],
    ids=["gaps", "transposed", "misaligned"],
)
def test_an_input_may_have_any_layout(kind, choose):
    whole = random(9, 9)
    (y,) = executable_for(kind, LAYER).run({"x": Foreign(DeviceArray(whole, kind), choose)})
    assert_close(y.numpy(), layer(choose(whole)))


def test_an_output_may_be_misaligned_but_not_have_gaps(kind):
    executable, whole = executable_for(kind, LAYER), DeviceArray(np.zeros(80, "f4"), kind)
    executable.run({"x": X}, out={"y": Foreign(whole, lambda x: x[1:41].reshape(5, 8))})
    assert_close(whole.numpy(), np.pad(layer(X).ravel(), (1, 39)))
    with pytest.raises(kiln.InputError, match="must be contiguous"):
        executable.run({"x": X}, out={"y": Foreign(whole, lambda x: x.reshape(5, 16)[:, :8])})


@on_hardware
def test_memory_that_a_library_may_still_read_is_not_used_again_too_soon(kind):
    array, copied = DeviceArray(X, kind), DeviceArray(X * 0, kind)
    viewed, address = DeviceArray(Forwarding(array), kind), array._address
    copied._copy_from(viewed, their_stream := array._device.new_stream())
    del array, viewed
    assert DeviceArray(-X, kind)._address == address
    copied._device.wait(their_stream)
    assert_close(copied.numpy(), X)


@on_hardware
def test_idle_memory_is_bounded_and_given_up_when_it_is_needed(kind, gpus):
    for size in range(1, 20):
        DeviceArray(np.zeros(size * MEMORY // 200, "u1"), kind)
    assert 0 < sum(size for _, size in gpus.allocations.values()) <= MEMORY / 8
    assert DeviceArray(np.zeros(MEMORY, "u1"), kind).nbytes == MEMORY


def test_an_array_moves_between_devices():
    array = DeviceArray([[1, 2]], "sim")
    assert DeviceArray(array, "sim:0") is array
    assert repr(array) == "<tensorkiln.DeviceArray int64[1, 2] on sim>"


def test_what_cannot_be_on_a_device():
    with pytest.raises(kiln.InputError, match="holds numbers"):
        DeviceArray(["text"], "sim")
    with pytest.raises(kiln.DeviceError, match="isn't a GPU's name"):
        DeviceArray(X, "cpu")


def test_code_for_the_cpu_refuses_a_device_array():
    with pytest.raises(kiln.InputError, match=r"'x' .* it is on sim,"):
        build(lambda x: -x, x=(5, 8)).run(x=DeviceArray(X, "sim"))
