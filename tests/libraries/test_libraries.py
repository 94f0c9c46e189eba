"""Each program runs on ONNX Runtime, and then unchanged under `kiln exec`."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

PROGRAMS = Path(__file__).with_name("programs.py")
NO_TELEMETRY = {"ANONYMIZED_TELEMETRY": "False", "HF_HUB_DISABLE_TELEMETRY": "1"}

# The largest difference, over the largest magnitude. Integers must be equal.
TOLERANCES = {
    "optimum_encoder": 1e-4,
    "optimum_decoder": 1e-4,
    "optimum_merged_decoder": 1e-4,
    "sentence_transformers": 1e-4,
    "fastembed": 1e-4,
    "chromadb": 1e-4,
    "kokoro_onnx": 0,  # only its length and finiteness: the waveforms differ
    "kokoro_onnx_without_phases": 1e-2,  # it takes the sines of float32 angles of 7,000 radians
    "nudenet": 1e-4,
    "faster_whisper": 1e-4,
}


def results_of(name, folder, *launcher):
    command = [*launcher, sys.executable, PROGRAMS, name, folder, out := folder / "results.npz"]
    subprocess.run(command, env=os.environ | NO_TELEMETRY, check=True)
    return dict(np.load(out))


@pytest.mark.parametrize("name", TOLERANCES)
def test_a_library_agrees_with_onnxruntime(name, tmp_path):
    theirs = results_of(name, tmp_path)
    ours = results_of(name, tmp_path, sys.executable, "-m", "tensorkiln", "exec", "--")
    assert ["tensorkiln" in str(x.pop("engine")) for x in (theirs, ours)] == [False, True]
    assert ours.keys() == theirs.keys()
    for key, expected in theirs.items():
        allowed = TOLERANCES[name] * np.abs(expected).max(initial=0) * (expected.dtype.kind == "f")
        np.testing.assert_allclose(ours[key], expected, 0, allowed, err_msg=key, strict=True)
