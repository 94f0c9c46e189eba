"""`kiln compile --quantize`."""

import numpy as np
import pytest
from cli.samples import DIGITS

import tensorkiln

IMAGES = np.load(DIGITS / "images.npy")
COMPILE = ("compile", DIGITS / "digits.onnx", "-o", "out.kiln")


def test_the_error_is_reported_on_made_up_inputs(kiln):
    printed = kiln(*COMPILE, "--quantize", "int8-weights").out
    assert "39.7 kB to 10.7 kB" in printed
    assert "made-up inputs" in printed
    assert "probabilities" in printed


@pytest.mark.parametrize(
    ("images", "options", "batches"),
    [(IMAGES, (), 5), (IMAGES[:, None], (), 40), (IMAGES, ("--dim", "batch=20"), 2)],
)
def test_calibration_comes_from_a_file_in_batches(kiln, images, options, batches):
    np.savez("data.npz", images=images)
    arguments = ("--quantize", "int8", "--calibration", "data.npz", "--json", *options)
    report = kiln(*COMPILE, *arguments).json["quantization"]
    assert (report["mode"], report["batches"]) == ("int8", batches)

    saved, original = tensorkiln.load("out.kiln"), tensorkiln.compile(DIGITS / "digits.onnx")
    halves = [{"images": half} for half in np.split(IMAGES, 2)]
    largest = max(np.abs(saved.run(x)[0] - original.run(x)[0]).max() for x in halves)
    assert 0 < report["errors"]["probabilities"]["largest"] == pytest.approx(largest)


def test_a_model_for_another_machine_is_measured_on_this_one(kiln):
    report = kiln(*COMPILE, "--quantize", "float16", "--target", "cpu:aarch64", "--json").json
    assert 0 < report["quantization"]["errors"]["probabilities"]["relative"] < 0.01


def test_a_model_is_saved_even_if_no_inputs_can_be_made_up(kiln, model):
    path = model("""(float[3] x, int64[2] ids) => (float[2] y) <int64 first = {5000}> {
        rows = Sub(ids, first)
        y = Gather(x, rows)
    }""")
    printed = kiln("compile", path, "-o", "out.kiln", "--quantize", "float16").out
    assert "give --calibration" in printed
    assert "Wrote out.kiln" in printed


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        (("--quantize", "int8"), 2, "--calibration"),
        (("--quantize", "int3"), 2, "int4-weights"),
        (("--calibration", "empty.npz"), 2, "--quantize"),
        (("--quantize", "int8", "--calibration", "absent.npz"), 1, "can't be read"),
        (("--quantize", "int8", "--calibration", "empty.npz"), 1, "no array for the input"),
    ],
)
def test_slips_are_explained(kiln, tmp_path, options, status, message):
    np.savez("empty.npz")
    assert message in kiln(*COMPILE, *options, status=status).err
    assert not (tmp_path / "out.kiln").exists()
