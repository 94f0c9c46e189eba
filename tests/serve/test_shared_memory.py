import os
import uuid
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from tritonclient.utils import InferenceServerException, shared_memory

from tensorkiln.serve.protocol import ServeError
from tensorkiln.serve.settings import Settings
from tensorkiln.serve.shared_memory import Regions

X = np.float32([[1, -2, 3]])


@pytest.fixture
def key():
    return f"/kiln-test-{uuid.uuid4().hex}"


@pytest.fixture
def memory(client, key):
    """64 bytes, of which the last 56 are the region "r". It starts with X."""
    handle = shared_memory.create_shared_memory_region("r", key, 64)
    shared_memory.set_shared_memory_region(handle, [X], offset=8)
    client.register_system_shared_memory("r", key, 56, offset=8)
    yield handle
    client.unregister_system_shared_memory()
    shared_memory.destroy_shared_memory_region(handle)


def shared_input(client, name, size=12, offset=0, region="r"):
    return client.module.InferInput(name, X.shape, "FP32").set_shared_memory(region, size, offset)


def shared_output(client, name, size=12, offset=16):
    output = client.module.InferRequestedOutput(name)
    output.set_shared_memory("r", size, offset)
    return output


def test_shared_and_inline_inputs_mix(client, memory):
    inputs = [shared_input(client, "a"), *client.inputs({"b": 3 * X})]
    assert_array_equal(client.infer("subtract", inputs).as_numpy("c"), -2 * X)


def test_shared_and_inline_outputs_mix(client, memory):
    result = client.run("negate", {"x": X}, [shared_output(client, "y", size=40), "z"])
    assert_array_equal(shared_memory.get_contents_as_numpy(memory, np.float32, X.shape, 24), -X)
    assert_array_equal(result.as_numpy("z"), abs(X))
    if client.protocol == "grpc":
        assert list(result.get_response().raw_output_contents) == [b"", abs(X).tobytes()]
    else:
        assert result.get_output("y") == {"name": "y", "datatype": "FP32", "shape": [1, 3]}


def test_regions_are_listed_until_they_are_unregistered(client, memory, key):
    status = client.get_system_shared_memory_status()
    [region] = status if client.protocol == "http" else status["regions"].values()
    assert (region["key"], int(region["offset"]), int(region["byte_size"])) == (key, 8, 56)
    with pytest.raises(InferenceServerException, match="registered already"):
        client.register_system_shared_memory("r", key, 8)
    client.unregister_system_shared_memory("r")
    with pytest.raises(InferenceServerException, match="Unknown shared memory region 'r'"):
        client.infer("negate", [shared_input(client, "x")])


@pytest.mark.parametrize(
    ("size", "offset", "cause"),
    [
        (12, 48, "out of bounds"),
        (12, -4, "from 0 up"),
        (2**62, 2**62, "bounds"),
        (8, 0, "needs 12"),
    ],
)
def test_an_input_must_lie_in_its_region(client, memory, size, offset, cause):
    with pytest.raises(InferenceServerException, match=cause):
        client.infer("negate", [shared_input(client, "x", size, offset)])


def test_an_output_must_fit_in_its_range(client, memory):
    with pytest.raises(InferenceServerException, match="has 12 bytes, but its shared memory has"):
        client.run("negate", {"x": X}, [shared_output(client, "y", size=8)])


def test_a_region_that_shrinks_fails_only_the_request(client, memory, key):
    os.truncate(f"/dev/shm{key}", 0)
    with pytest.raises(InferenceServerException, match="has shrunk"):
        client.infer("negate", [shared_input(client, "x")])
    assert client.is_server_live()


def test_a_region_must_lie_in_its_memory(client, memory, key):
    with pytest.raises(InferenceServerException, match="has 64 bytes, so 60 at offset 8 are out"):
        client.register_system_shared_memory("s", key, 60, offset=8)


def test_a_key_cannot_name_another_file(client, key, tmp_path):
    (file := tmp_path / "file").write_bytes(bytes(8))
    with pytest.raises(InferenceServerException, match="not the key of a shared memory object"):
        client.register_system_shared_memory("s", f"../..{file}", 8)
    (link := Path(f"/dev/shm{key}")).symlink_to(file)
    try:
        with pytest.raises(InferenceServerException, match="can't be opened"):
            client.register_system_shared_memory("s", key, 8)
    finally:
        link.unlink()


def test_it_is_off_by_default(key):
    with pytest.raises(ServeError, match="--allow-client-shm"):
        Regions(Settings()).register("r", key, 0, 8)
