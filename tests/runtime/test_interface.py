"""Giving and getting what isn't a plain array of numbers."""

import ml_dtypes
import numpy as np
import pytest
from frontend.flows import parse

import tensorkiln as kiln
from tensorkiln.frontend.onnx import import_model

ONES = np.ones(2, np.float32)
WITH_DEFAULT = "(float[2] x, float[2] w) => (float[2] y) { y = Add(x, w) }"


@pytest.fixture(scope="module")
def mixed():
    text = """(seq(float[n, 2]) s, optional(int64[2]) o, map(int64, float) m, float[2] x)
            => (seq(float[n, 2]) t, optional(int64[2]) p, float[2] y) {
        t = Identity(s)
        p = Identity(o)
        y = Neg(x)
    }"""
    return kiln.compile(parse(text), threads=1)


def test_specs_tell_the_kind_of_each_value(mixed):
    assert list(map(str, mixed.inputs)) == [
        "s: sequence of float32 (n, 2)",
        "o: optional int64 (2,)",
        "m: map from int64 to float32 ()",
        "x: float32 (2,)",
    ]
    assert [(x.kind, x.optional) for x in mixed.outputs[:2]] == [
        ("sequence", False),
        ("tensor", True),
    ]


def test_a_tensor_beside_other_values_can_be_written_in_place(mixed):
    buffer = np.zeros(2, np.float32)
    outputs = mixed.run({"s": [[[1, 2]]], "m": {}, "x": ONES}, out={"y": buffer})
    assert outputs["y"] is buffer
    assert (buffer.tolist(), outputs["p"], outputs["t"][0].tolist()) == ([-1, -1], None, [[1, 2]])
    with pytest.raises(kiln.InputError, match=r"out\['t'\] can't be given"):
        mixed.run({"s": [], "m": {}, "x": ONES}, out={"t": buffer})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"s": ONES}, "'s' must be a list of arrays"),
        ({"s": [ONES]}, r"'s\[0\]' has shape \(2,\)"),
        ({"s": [np.ones((1, 2))]}, r"'s\[0\]' has dtype float64"),
        ({"m": [1]}, "'m' must be a dict"),
        ({"m": {"a": 1.0}}, r"'m.keys\(\)' has dtype"),
        ({"x": None}, "'x' is a NoneType"),
        ({"s.table": ONES}, "There is no input 's.table'"),
    ],
)
def test_a_wrong_value_is_named(mixed, change, message):
    with pytest.raises(kiln.InputError, match=message):
        mixed.run({"s": [], "m": {}, "x": ONES} | change)


def test_an_initializer_that_is_also_an_input_is_its_default():
    executable = kiln.compile(parse(WITH_DEFAULT, w=3 * ONES), threads=1)
    assert [spec.name for spec in executable.inputs] == ["x"]
    assert executable.run({"x": ONES, "w": -ONES})[0].tolist() == [0, 0]
    assert executable.run({"x": ONES})[0].tolist() == [4, 4]
    with pytest.raises(kiln.InputError, match="'x' is missing"):
        executable.run({"w": ONES})


def test_a_default_that_must_be_known_becomes_a_constant():
    text = "(float[2] x, int64[k] axes) => (float[1, 2] y) { y = Unsqueeze(x, axes) }"
    assert kiln.parse_onnx(parse(text, axes=[0])).outputs[0].shape == (1, 2)


def test_defaults_can_be_folded():
    assert import_model(parse(WITH_DEFAULT, w=ONES), fold_defaults=True).interface is None


@pytest.fixture(scope="module")
def echo():
    return kiln.compile(parse("(string[n] x) => (string[n] y) { y = Identity(x) }"), threads=1)


@pytest.mark.parametrize(
    "texts",
    [
        ["é", ""],
        [b"\xc3\xa9", b""],
        np.array(["é", ""]),
        np.array(["é", ""], object),
        np.array(["é", ""], np.dtypes.StringDType()),
        np.array([b"\xc3\xa9", b""]),
        np.array(["", "x", "é"], object)[::-2],
    ],
)
def test_strings_come_in_many_forms(echo, texts):
    [result] = echo.run({"x": texts})
    assert (result.dtype, result.tolist()) == (object, ["é", ""])


@pytest.mark.parametrize("texts", [["a", 1], np.array(["a", None], object), [b"a", b"\xff"], ONES])
def test_what_is_not_text_is_refused(echo, texts):
    with pytest.raises(kiln.InputError, match=r"'x' must hold text|1 of 'x' is not valid UTF-8"):
        echo.run({"x": texts})


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("float16", np.float16),
        ("bfloat16", ml_dtypes.bfloat16),
        ("float8e4m3fn", ml_dtypes.float8_e4m3fn),
        ("int4", ml_dtypes.int4),
    ],
)
def test_narrow_dtypes_go_in_and_out(name, dtype):
    executable = kiln.compile(parse(f"({name}[2] x) => ({name}[2] y) {{ y = Identity(x) }}"))
    spaced = np.array([3, 0, -2, 0], dtype)[::2]
    for x in (spaced, spaced.copy(), [3, -2], spaced.tobytes()):
        for out in (np.zeros(2, dtype), np.zeros(4, dtype)[::2]):
            executable.run({"x": x}, out={"y": out})
            assert out.tolist() == [3, -2]
    with pytest.raises(kiln.InputError, match="has dtype float32"):
        executable.run({"x": ONES})
