from pathlib import Path

import pytest

import tensorkiln
from tensorkiln import compiler

NEGATE = "(float[n, 3] x) => (float[n, 3] y) { y = Neg(x) }"


@pytest.mark.parametrize("format", ["msgpack", "json"])
def test_a_saved_executable_serves_as_the_model_without_compiling(kiln, model, format, monkeypatch):
    report = kiln("compile", model(NEGATE), "-o", "a", "--dim", "n=2", "--format", format, "--json")
    assert report.json["bytes"] == Path("a").stat().st_size
    monkeypatch.delattr(compiler, "compile_graph")
    assert kiln("run", "a", "--json").json["outputs"][0]["shape"] == [2, 3]
    assert kiln("verify", "a", "--json").json["matches"]
    assert kiln("inspect", "a", "--json").json["operators"] == {"neg": 1}


def test_a_saved_file_can_be_compiled_again_for_another_target(kiln, model):
    tensorkiln.save(tensorkiln.parse_onnx(model(NEGATE)), "program.kiln")
    assert (
        "Wrote arm.kiln"
        in kiln("compile", "program.kiln", "-o", "arm.kiln", "--target", "cpu:aarch64").out
    )
    kiln("compile", "arm.kiln", "-o", "here.kiln")
    assert tensorkiln.load("here.kiln").target == "cpu"


def test_mistakes_are_explained(kiln, model):
    assert "no folder" in kiln("compile", model(NEGATE), "-o", "nowhere/a.kiln", status=2).err
    kiln("compile", model(NEGATE), "-o", "a.kiln")
    assert "sizes are settled" in kiln("run", "a.kiln", "--dim", "n=2", status=2).err
    assert "ONNX model" in kiln("verify", "a.kiln", "--against", "onnxruntime", status=1).err
    Path("cut.kiln").write_bytes(Path("a.kiln").read_bytes()[:500])
    assert "is truncated" in kiln("run", "cut.kiln", status=1).err


def test_a_saved_executable_runs_without_its_graph_being_read(kiln, model, monkeypatch):
    kiln("compile", model(NEGATE), "-o", "a.kiln")
    monkeypatch.delattr("tensorkiln.formats.graphs.decode_graph")
    assert "Ran in" in kiln("run", "a.kiln").out
