import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from cli.samples import CHAIN, SUM

import tensorkiln

COMMANDS = ["run", "inspect", "bench", "verify"]


def test_version(kiln):
    assert kiln("--version").out == f"kiln {tensorkiln.__version__}\n"


@pytest.mark.parametrize("command", COMMANDS)
def test_help(kiln, command):
    assert "hf://OWNER/REPO[@REVISION]/PATH" in kiln(command, "--help").out


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (b"<html>", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
    ],
)
def test_a_bad_model_is_named_as_such(kiln, command, content, words):
    if content is not None:
        Path("bad.onnx").write_bytes(content)
    result = kiln(command, "bad.onnx", status=1)
    assert words in result.err and result.out == ""


def test_a_web_address_is_not_taken_for_a_path(kiln):
    assert "hf://OWNER" in kiln("run", "https://example.invalid/model.onnx", status=1).err


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        (["--dim", "n"], 2, "batch=8"),
        (["--dim", "n=-1"], 2, "not a size"),
        (["--dim", "n=1", "--dim", "n=2"], 2, "twice"),
        (["--dim", "m=1"], 1, "--dim names 'm'"),
        (["--shape", "a=1x3"], 2, "not a size"),
        (["--shape", "a=1,3"], 1, "--shape gives 'a'"),
        (["--threads", "0"], 2, "--threads"),
        (["--target", "abacus"], 1, "no target 'abacus'"),
        (["-i", "a=gone.npy"], 1, "'gone.npy' can't be read"),
        (["-i", "a=."], 1, "directory"),
        (["-i", "a=model.onnx"], 1, "not a NumPy file"),
        (["-i", "a=cut.npy"], 1, "'cut.npy' can't be read"),
        (["-i", "a=pickled.npy"], 1, "'pickled.npy' can't be read"),
        (["-i", "a=wide.npy"], 1, "can't hold 1e+300"),
        (["-i", "c=good.npy"], 1, "no input 'c'"),
        (["-i", "good.npy"], 1, "NAME=good.npy"),
        (["-i", "a=good.npy", "-i", "a=good.npy"], 1, "twice"),
        (["-o", "gone/out.npz"], 1, "can't be written"),
        (["-o", "."], 1, "can't be written"),
    ],
)
def test_a_bad_option_is_explained(kiln, model, flags, status, words):
    np.save("good.npy", np.zeros(9, np.float32))
    np.save("wide.npy", np.full(9, 1e300))
    np.save("pickled.npy", np.array([{}]))
    Path("cut.npy").write_bytes(Path("good.npy").read_bytes()[:-4])
    assert words in kiln("run", model(SUM), *flags, status=status).err


@pytest.mark.parametrize("command", ["run", "inspect", "verify"])
def test_names_are_neither_markup_nor_escapes(kiln, model, command):
    name = "[/bold]:smile:\x1b[2J"
    path = model(f'(float[2] "{name}") => (float[2] y) {{ y = Neg("{name}") }}')
    assert r"[/bold]:smile:\x1b[2J" in kiln(command, path).out
    assert r"[/bold]:smile:\x1b[2J" in kiln(command, path, "--shape", "z=1", status=1).err


@pytest.mark.parametrize("command", ["bench", "verify"])
def test_a_missing_peer_says_how_to_get_it(kiln, model, monkeypatch, command):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    result = kiln(command, model(CHAIN), "--against", "onnxruntime", status=1)
    assert "pip install onnxruntime" in result.err


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_closed_pipe_is_quiet(model, flags):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "tensorkiln", "inspect", model(CHAIN), *flags]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert result.stderr == b""
