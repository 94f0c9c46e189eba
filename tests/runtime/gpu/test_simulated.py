import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from simulated import at, build, new_kernel, thread_of

from tensorkiln import codegen, dtypes
from tensorkiln.backends.gpu.simulation import simulated_module
from tensorkiln.compiler.target_lookup import find_target
from tensorkiln.errors import DeviceError, OutOfMemoryError
from tensorkiln.runtime.gpu.device import ALIGNMENT, Device
from tensorkiln.runtime.gpu.discovery import open_device


def test_fresh_memory_is_aligned_and_poisoned():
    device, seen = open_device("sim"), np.zeros(5, np.float32)
    address = device.allocate(seen.nbytes)
    device.download(seen.ctypes.data, address, seen.nbytes, 0)
    device.free(address)
    assert address % ALIGNMENT == 0
    assert np.isnan(seen).all()
    with pytest.raises(OutOfMemoryError):
        device.allocate(2**59)


def test_the_launch_function_passes_on_faults_and_refuses_bad_shapes():
    x, device, target = np.zeros(8), open_device("sim"), find_target("sim")
    b, array = new_kernel(4, x=x)
    b.locate = lambda: 'a "naïve"\\path.py:3'
    b.store(array, 4 * at(b.group_id()) + thread_of(b), 1)
    binary = codegen.object_code(simulated_module([b.function], target), target)
    with pytest.raises(DeviceError, match="no kernel 'other'"):
        device.load(binary, ["other"])
    module = device.load(binary, ["kernel"])

    def launch(grid, group):
        Device.launch(device, *module.kernels, grid, group, [ctypes.c_void_p(x.ctypes.data)])

    with pytest.raises(DeviceError, match=r'out of bounds at a "naïve"\\path.py:3'):
        launch([3], [4])
    with pytest.raises(DeviceError, match=r"is for groups of \(4, 1, 1\), not \(2, 2, 1\)"):
        launch([1], [2, 2])
    with pytest.raises(DeviceError, match=r"a grid of \(1, 0, 1\)"):
        launch([1, 0], [4])
    x[:] = 0
    launch([2], [4])
    assert x.all()
    device.unload(module)


@pytest.mark.parametrize("target", ["sim:32", "cpu:32"])
def test_launches_from_several_threads_keep_their_shared_memory_apart(target):
    arrays = [np.arange(300 * 64).reshape(300, 64) + n for n in range(4)]
    b, array = new_kernel(64, x=arrays[0])
    t, start, tile = thread_of(b), 64 * at(b.group_id()), b.shared(dtypes.int64, 64)
    b.store(tile, t, b.load(array, start + t))
    b.barrier()
    b.store(array, start + t, b.load(tile, 63 - t))
    launch, expected = build(b.function, target), [x[:, ::-1].copy() for x in arrays]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda x: [launch(300, x) for _ in range(11)], arrays))
    np.testing.assert_array_equal(arrays, expected)
