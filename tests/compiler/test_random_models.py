"""A sample of `make fuzz`, and checks that it would notice a fault."""

import os
import signal
import subprocess
import sys

import fuzz
import numpy as np
import pytest
from fuzzing import steps
from fuzzing.cases import Case, case_of
from fuzzing.operands import Operands
from fuzzing.recording import JUMPS, Unfit, smooth
from harness import HOST


def run_python(*arguments):
    environment = os.environ | {"KILN_CHECKED": "1"}
    return subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True
    )


def test_random_models_agree_with_onnxruntime(tmp_path):
    done = run_python(fuzz.__file__, "--count=16", "--workers=1", f"--folder={tmp_path}")
    assert done.stdout.startswith("16 of 16 agree"), done.stdout + done.stderr


def test_a_seed_always_gives_the_same_case():
    first, second = case_of(3), case_of(3)
    assert (first.model, str(first)) == (second.model, str(second))
    np.testing.assert_equal(first.runs, second.runs)


def test_one_term_dropped_from_a_long_sum_is_noticed():
    g = Operands(0)
    a, b = g.data((2, 40_000), np.float32), g.data((40_000, 3), np.float32)
    y = steps.product(g, g.input([a] * g.bindings), g.constant(b, b.dtype))
    case = Case(g.model([y]), [], [y], HOST, 1)
    case.compare(0, [a @ b])
    with pytest.raises(AssertionError):
        case.compare(0, [a[:, 1:] @ b[1:]])


def test_a_rounded_value_never_reaches_a_discontinuous_operator():
    g = Operands(0)
    rounded = g.emit("Tanh", smooth(), g.fresh([5], np.float32))
    with pytest.raises(Unfit):
        g.emit("Floor", JUMPS, rounded)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    ("fault", "report"),
    [(signal.SIGKILL, "its process ended with -9"), (signal.SIGALRM, "it hangs")],
)
def test_a_crash_or_a_hang_is_reported_with_its_model(fault, report, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("KILN_CACHE_BYTES", "0")  # so that what `main` sets is undone
    monkeypatch.setattr(fuzz, "check", lambda seed: seed == 8 and signal.raise_signal(fault))
    monkeypatch.setattr(sys, "argv", ["fuzz", "--seed=7", "--count=3", f"--folder={tmp_path}"])
    assert fuzz.main() == 1
    printed = capsys.readouterr().out
    assert f"Seed 8 crashes: {report}" in printed
    assert "2 of 3 agree" in printed
    assert (tmp_path / "8" / "model.onnx").read_bytes() == case_of(8).model.SerializeToString()
