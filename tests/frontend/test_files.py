"""Reading from disk: mapped weights, external data, and files that aren't what they should be."""

import mmap
import subprocess
import sys

import numpy as np
import onnx
import pytest
from frontend.models import graph, model, node, random, run, single
from onnx import TensorProto, helper, numpy_helper

from tensorkiln import ops, snapshots
from tensorkiln.errors import ModelError
from tensorkiln.frontend.onnx import external_files, import_model

WEIGHTS = random(40, 50)


@pytest.fixture(autouse=True)
def small_files_are_mapped_too(monkeypatch):
    monkeypatch.setattr(snapshots, "MAX_COPIED_BYTES", 0)


def holding_weights(place):
    tensor = numpy_helper.from_array(WEIGHTS)
    if place == "initializer":
        return model([node("Identity", ["w"], ["y"])], w=WEIGHTS)
    if place == "list of floats":
        tensor = helper.make_tensor("w", TensorProto.FLOAT, WEIGHTS.shape, WEIGHTS.ravel())
    constant = node("Constant", [], ["y"], value=tensor)
    if place != "branch":
        return model([constant])
    branch = graph([node("Constant", [], ["w"], value=tensor)], outputs=["w"])
    return model([node("If", ["yes"], ["y"], then_branch=branch, else_branch=branch)], yes=True)


def assert_maps_weights(path):
    array = owner = ops.known(import_model(path).outputs["y"])
    while isinstance(owner, np.ndarray):
        owner = owner.base
    assert isinstance(owner, mmap.mmap)
    assert not array.flags.writeable
    np.testing.assert_array_equal(array, WEIGHTS, strict=True)


@pytest.fixture
def external(tmp_path):
    path = tmp_path / "model" / "model.onnx"
    path.parent.mkdir()
    onnx.save(holding_weights("initializer"), path, save_as_external_data=True, location="w.bin")
    return path


@pytest.mark.parametrize("place", ["initializer", "constant", "list of floats", "branch"])
def test_weights_are_views_of_the_file(tmp_path, place):
    onnx.save(holding_weights(place), tmp_path / "model.onnx")
    assert_maps_weights(tmp_path / "model.onnx")


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview])
def test_a_model_can_be_a_buffer(kind):
    buffer = kind(holding_weights("initializer").SerializeToString())
    np.testing.assert_array_equal(run(buffer)["y"], WEIGHTS)


def test_external_data_is_mapped(external):
    assert_maps_weights(external)


def test_external_files_are_listed_before_they_exist(external):
    (external.parent / "w.bin").unlink()
    assert external_files(external) == ["w.bin"]


def test_files_may_be_links_as_in_the_hugging_face_cache(external, tmp_path):
    (tmp_path / "blobs").mkdir()
    for number, link in enumerate([external, external.parent / "w.bin"]):
        link.symlink_to(link.rename(tmp_path / "blobs" / str(number)))
    assert_maps_weights(external)


def test_external_data_that_is_short_or_missing(external):
    (external.parent / "w.bin").write_bytes(bytes(100))
    with pytest.raises(ModelError, match="too short: it has 100 bytes"):
        import_model(external)
    (external.parent / "w.bin").unlink()
    with pytest.raises(ModelError, match=r"w\.bin' does not exist"):
        import_model(external)


def test_external_data_needs_the_path_of_the_model(external):
    with pytest.raises(ModelError, match="Pass the model's path"):
        import_model(external.read_bytes())


@pytest.mark.parametrize("location", ["../w.bin", "a/../../w.bin", "{folder}/w.bin"])
def test_external_data_cannot_leave_the_folder(external, tmp_path, location):
    (external.parent / "w.bin").rename(tmp_path / "w.bin")
    proto = onnx.load(external, load_external_data=False)
    proto.graph.initializer[0].external_data[0].value = location.format(folder=tmp_path)
    external.write_bytes(proto.SerializeToString())
    for read in (import_model, external_files):
        with pytest.raises(ModelError, match="outside the model's folder"):
            read(external)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "is empty"),
        (b"<!DOCTYPE html><html></html>", "is not an ONNX model"),
        (b"PK\x03\x04" + bytes(100), "is not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
    ],
)
def test_a_file_that_is_no_model(tmp_path, contents, message):
    (tmp_path / "model.onnx").write_bytes(contents)
    with pytest.raises(ModelError, match=message):
        import_model(tmp_path / "model.onnx")


def test_a_path_that_is_no_file(tmp_path):
    with pytest.raises(ModelError, match="is a directory"):
        import_model(tmp_path)
    with pytest.raises(ModelError, match="does not exist"):
        import_model(tmp_path / "model.onnx")


def test_a_file_cut_anywhere_is_called_truncated():
    proto = single("Add", [3], random(3))
    del proto.opset_import[1:]
    whole = proto.SerializeToString()
    for length in range(1, len(whole)):
        with pytest.raises(ModelError, match="truncated"):
            import_model(whole[:length])


def test_the_onnx_package_is_not_imported_but_still_can_be(tmp_path):
    onnx.save(single("Relu", [2]), tmp_path / "model.onnx")
    script = """
import sys
from tensorkiln.frontend.onnx import import_model
import_model(sys.argv[1])
assert "onnx" not in sys.modules
import onnx
import_model(onnx.load(sys.argv[1]))
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "model.onnx"], check=True)
