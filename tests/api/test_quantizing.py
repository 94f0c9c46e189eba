import math
import mmap
import re
from pathlib import Path

import numpy as np
import pytest
from cli.samples import DIGITS, make_model
from harness import graph_of, random
from onnx import numpy_helper

import tensorkiln as kiln
from tensorkiln import ops
from tensorkiln.api.deviation import Deviation, OutputError
from tensorkiln.passes.quantization import quantizer

IMAGES = np.load(DIGITS / "images.npy")
BATCHES = [{"images": IMAGES[:8]}, {"images": IMAGES[8:20]}]


@pytest.fixture(scope="module")
def digits():
    return kiln.parse_onnx(DIGITS / "digits.onnx")


@pytest.mark.parametrize(
    ("mode", "shrinkage"),
    [
        ("float16", 1.9),
        ("bfloat16", 1.9),
        ("int8-weights", 3.5),
        ("int4-weights", 4),
        ("int8", 3.5),
    ],
)
def test_a_quantized_model_is_smaller_portable_and_still_right(digits, mode, shrinkage):
    before = str(digits)
    quantized = kiln.quantize(digits, mode, calibration=iter(BATCHES))
    assert str(digits) == before
    assert (quantized.inputs, quantized.outputs) == (digits.inputs, digits.outputs)

    reloaded = kiln.load_buffer(kiln.save_buffer(quantized))
    actual, expected = (kiln.compile(x).run({"images": IMAGES})[0] for x in (reloaded, digits))
    np.testing.assert_array_equal(actual.argmax(axis=1), expected.argmax(axis=1))

    report = kiln.quantization_report(
        digits, quantized, [{"images": x} for x in np.split(IMAGES, 2)]
    )
    error = report.errors["probabilities"]
    assert error.largest == pytest.approx(np.abs(actual - expected).max())
    norms = [np.linalg.norm(x) for x in (actual - expected, expected)]
    assert error.relative == pytest.approx(norms[0] / norms[1], rel=1e-4)
    assert report.bytes_before > shrinkage * report.bytes_after
    assert report.batches == 2


def dense(text):
    model = make_model(text)
    model.graph.initializer.append(numpy_helper.from_array(random(64, 32), "w"))
    return kiln.parse_onnx(model)


def test_every_batch_counts_towards_a_range():
    program = dense("(float[n, 64] x) => (float[n, 32] y) { y = MatMul(x, w) }")
    batches = [{"x": x} for x in (random(0, 64), -100 * abs(random(4, 64)), random(4, 64))]
    quantized = kiln.quantize(program, "int8", calibration=batches)
    assert "int16" in str(quantized)
    assert kiln.quantization_report(program, quantized, batches).errors["y"].relative < 0.015


def test_calibration_takes_sequences_as_a_run_does():
    program = dense("""(seq(float[n, 64]) xs) => (float[m, 32] y) {
        x = ConcatFromSequence <axis = 0> (xs)
        y = MatMul(x, w)
    }""")
    batches = [{"xs": [random(2, 64), random(3, 64)]}]
    quantized = kiln.quantize(program, "int8", calibration=batches)
    assert "int16" in str(quantized)
    assert kiln.quantization_report(program, quantized, batches).errors["y"].relative < 0.015


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        (None, "needs typical inputs"),
        ([], "calibration is empty"),
        (BATCHES[0], "iterable of dicts of inputs, not dict"),
        (3, "iterable of dicts of inputs, not int"),
        ([IMAGES], r"calibration\[0\] must be a dict"),
        ([BATCHES[0], {"pixels": IMAGES}], r"calibration\[1\]: .*'(images|pixels)'"),
        ([{"images": IMAGES * np.float32("nan")}], r"calibration\[0\] gives nan at"),
    ],
)
def test_bad_calibration_is_explained(digits, calibration, message):
    with pytest.raises(kiln.InputError, match=message):
        kiln.quantize(digits, "int8", calibration=calibration)


def test_an_unknown_mode_lists_the_modes(digits):
    with pytest.raises(kiln.InputError, match=r"'int3'.*int4-weights"):
        kiln.quantize(digits, "int3")


def test_a_report_needs_two_versions_of_one_model(digits):
    other = kiln.Program(graph_of(lambda x: -x, x=(1,)))
    with pytest.raises(kiln.InputError, match="outputs"):
        kiln.quantization_report(digits, other, BATCHES)


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([3.0, 5.0, np.nan, -np.inf], [3.0, 4.0, np.nan, -np.inf], (1, 0.2)),
        ([np.nan, 1.0], [1.0, 1.0], (math.inf, math.inf)),
        ([1.0], [1.0, 1.0], (math.inf, math.inf)),
        ([0.0], [0.0], (0, 0)),
        ([1, 9, 3, 4], [1, 2, 3, 4], (1, 0.25)),
        (["cat", "dog"], ["cat", "cow"], (1, 0.5)),
    ],
)
def test_the_error_of_each_kind_of_output(actual, expected, error):
    deviation = Deviation()
    deviation.add(np.array(actual), np.array(expected))
    assert deviation.total() == OutputError(*error)


def test_a_mapped_file_is_never_resident_as_a_whole(tmp_path, monkeypatch):
    path, count, side = tmp_path / "weights", 8, 1024
    np.ones((count, side, side), np.float32).tofile(path)
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    matrices = np.frombuffer(mapping, np.float32).reshape(count, side, side)

    def resident_share():
        entry = Path("/proc/self/smaps").read_text().partition(str(path))[2]
        return int(re.search(r"Rss: +(\d+) kB", entry)[1]) * 1024 / len(mapping)

    def to_int8(*arguments, to_int8=quantizer.to_int8):
        rounded = to_int8(*arguments)
        shares.append(resident_share())
        return rounded

    def layers(x):
        for matrix in matrices:
            x = ops.matmul(x, ops.constant(matrix))
        return x

    shares = []
    monkeypatch.setattr(quantizer, "to_int8", to_int8)
    kiln.quantize(kiln.Program(graph_of(layers, x=(1, side))), "int8-weights")
    assert len(shares) == count
    assert 0 < max(shares) < 0.5
