import subprocess
import sys
import weakref

import numpy as np
import onnx
import pytest
from cli.samples import make_model

import tensorkiln as kiln
from tensorkiln.api import compilation, model_cache
from tensorkiln.cli import main
from tensorkiln.formats import files, images

X = {"x": np.ones((1, 300), np.float32)}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiles(monkeypatch):
    """Grows by one whenever a model is really compiled."""
    calls, original = [], compilation._compiled
    monkeypatch.setattr(compilation, "_compiled", lambda *x: calls.append(x) or original(*x))
    return calls


def save_model(path, addend=1, **options):
    model = make_model("(float[n, 300] x) => (float[n, 300] y) { y = Add(x, w) }")
    weight = onnx.numpy_helper.from_array(np.full(300, addend, np.float32), "w")
    model.graph.initializer.append(weight)
    onnx.save(model, path, **options)
    return path


@pytest.fixture
def model(tmp_path):
    return save_model(tmp_path / "model.onnx")


def result(model, **options):
    return kiln.compile(model, **options).run(X)[0].max()


def executables_in(folder):
    return [path for path in folder.iterdir() if files.read_file(path).kind == "executable"]


def test_a_second_compile_only_loads(model, compiles, folder):
    assert [result(model), result(str(model), threads=1), result(model.read_bytes())] == [2, 2, 2]
    assert len(compiles) == 1
    (entry,) = executables_in(folder)
    assert kiln.load(entry)._program() == kiln.parse_onnx(model)


def test_a_saved_file_is_sent_to_load(model, tmp_path):
    kiln.save(kiln.parse_onnx(model), tmp_path / "saved")
    with pytest.raises(kiln.ModelError, match=r"kiln\.load"):
        kiln.compile(tmp_path / "saved")


def test_the_key_covers_the_bytes_the_options_and_the_release(model, compiles, monkeypatch):
    assert [result(model), result(save_model(model, 2))] == [2, 3]
    assert kiln.compile(model, dims={"n": np.int64(1)}).inputs[0].shape == (1, 300)
    assert kiln.compile(model, target="cpu:aarch64").target == "cpu:aarch64"
    monkeypatch.setattr(images, "release", lambda: "a later one")
    assert result(model) == 3 and len(compiles) == 5


def test_external_files_are_checked_too(tmp_path, compiles):
    path = save_model(tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    assert [result(path), result(path), len(compiles)] == [2, 2, 1]
    np.full(300, 5, np.float32).tofile(tmp_path / "weights")
    assert [result(path), result(path), len(compiles)] == [6, 6, 2]
    with pytest.raises(kiln.ModelError, match="model in memory"):
        kiln.compile(path.read_bytes())
    (tmp_path / "weights").unlink()
    with pytest.raises(kiln.ModelError, match="does not exist"):
        kiln.compile(path)


def test_a_damaged_entry_is_replaced(model, compiles, folder):
    result(model)
    (entry,) = executables_in(folder)
    entry.write_bytes(entry.read_bytes()[:-99] + bytes(99))
    assert [result(model), result(model), len(compiles)] == [2, 2, 2]


def test_a_folder_that_cannot_be_written_is_no_error(model, folder):
    folder.write_text("a file, where a folder should be")
    assert result(model) == 2


def test_nothing_too_large_is_kept(model, folder, monkeypatch):
    monkeypatch.setenv("KILN_CACHE_BYTES", "0")
    assert result(model) == 2 and not list(folder.iterdir())


def test_a_large_entry_is_written_later_but_is_waited_for(model, compiles, folder, monkeypatch):
    monkeypatch.setattr(model_cache, "MAX_BYTES_WRITTEN_AT_ONCE", 0)
    monkeypatch.setattr(model_cache, "POLL_SECONDS", 600)
    first = kiln.compile(model)
    written_at_once = executables_in(folder)
    assert [result(model), len(compiles), written_at_once] == [2, 1, []]
    assert first.run(X)[0].max() == 2


def test_an_unwritten_entry_keeps_no_dropped_weights_alive(model, folder, monkeypatch):
    monkeypatch.setattr(model_cache, "MAX_BYTES_WRITTEN_AT_ONCE", 0)
    monkeypatch.setattr(model_cache, "POLL_SECONDS", 600)
    executable = kiln.compile(model)
    image = weakref.ref(executable._image)
    del executable
    assert image() is None and len(executables_in(folder)) == 1


def test_the_command_shares_entries_with_python(model, compiles):
    for _ in range(2):
        with pytest.raises(SystemExit, match="0"):
            main(["run", str(model)])
    assert [result(model), len(compiles)] == [2, 1]


def test_processes_that_race_and_exit_at_once_leave_one_entry(model, folder):
    script = f"""if True:
        import tensorkiln
        from tensorkiln.api import model_cache
        model_cache.MAX_BYTES_WRITTEN_AT_ONCE, model_cache.POLL_SECONDS = 0, 0.05
        tensorkiln.compile({str(model)!r})
    """
    processes = [subprocess.Popen([sys.executable, "-c", script]) for _ in range(2)]
    assert [process.wait(100) for process in processes] == [0, 0]
    (entry,) = executables_in(folder)
    assert kiln.load(entry).run(X)[0].max() == 2
