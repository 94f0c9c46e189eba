import math

import numpy as np
import onnx
import pytest
from cli.samples import CHAIN, DIGITS, make_model

import tensorkiln
from tensorkiln.cli import verify as verify_command
from tensorkiln.cli.comparison import difference

REFERENCES = ["interpreter", "onnxruntime"]


@pytest.fixture
def miscompile(monkeypatch):
    """Makes the compiler take CHAIN's Tanh for a Sigmoid, when `is_hit(outputs)` says so."""

    def install(is_hit):
        compile = tensorkiln.compile

        def faulty(program, **options):
            names = [spec.name for spec in program.outputs]
            graph = CHAIN.replace("Tanh", "Sigmoid") if is_hit(names) else CHAIN
            return compile(make_model(graph), outputs=names, **options)

        monkeypatch.setattr(tensorkiln, "compile", faulty)

    return install


@pytest.mark.parametrize("reference", REFERENCES)
def test_the_bundled_model_passes(kiln, reference):
    out = kiln("verify", DIGITS / "digits.onnx", "--against", reference).out
    assert "Every output matches" in out


@pytest.mark.parametrize("reference", REFERENCES)
@pytest.mark.parametrize("values_per_probe", [1, 256])
def test_the_first_node_that_differs_is_named(
    kiln, model, miscompile, monkeypatch, reference, values_per_probe
):
    monkeypatch.setattr(verify_command, "VALUES_PER_PROBE", values_per_probe)
    miscompile(lambda outputs: True)
    out = kiln("verify", model(CHAIN), "--against", reference, status=1).out
    assert "The first to differ is node 'second' (Tanh)." in out


def test_a_fault_that_needs_fusion_is_found_too(kiln, model, miscompile):
    miscompile(lambda outputs: "b" not in outputs)
    report = kiln("verify", model(CHAIN), "--json", status=1).json
    assert not report["matches"]
    assert report["first_difference"]["node"] == "node 'third' (Add)"
    assert report["first_difference"]["only_when_fused"]


def test_the_tolerance_can_be_raised(kiln, model, miscompile):
    miscompile(lambda outputs: True)
    kiln("verify", model(CHAIN), "--tolerance", 100)
    kiln("verify", model(CHAIN), "--tolerance", "nan", status=2)


def test_values_inside_a_model_with_external_data_are_compared(kiln, tmp_path):
    path = tmp_path / "folder" / "digits.onnx"
    path.parent.mkdir()
    onnx.save(onnx.load(DIGITS / "digits.onnx"), path, save_as_external_data=True)
    flags = ("--against", "onnxruntime", "--dim", "batch=50", "--tolerance", 0, "--json")
    assert kiln("verify", path, *flags, status=1).json["first_difference"]


@pytest.mark.parametrize(
    ("ours", "reference", "error"),
    [
        ([1.0, -3.0], [1.0, -4.0], 0.25),
        ([np.nan, np.inf, 1.0], [np.nan, np.inf, 2.0], 0.5),
        ([0.5], [0.0], 0.5),
        ([], [], 0),
        (1.0, 2.0, 0.5),
        ([np.nan], [1.0], math.inf),
        ([1.0], [np.nan], math.inf),
        ([-np.inf], [np.inf], math.inf),
        ([2**60], [2**60 + 1], math.inf),
        ([1.0], [[1.0]], math.inf),
    ],
)
def test_an_error_is_relative_to_the_largest_magnitude(ours, reference, error):
    assert difference(np.array(ours), np.array(reference)).error == error
