"""Every command works with sequences, optionals, maps, defaults and sizes from data."""

import numpy as np
import onnx
import pytest
from frontend.flows import parse

MIXED = """(seq(float[n, 2]) s, float[n, 2] x, optional(float[2]) o, map(int64, float) m,
            float[2] w)
        => (seq(float[n, 2]) t, optional(float[2]) p, seq(map(string, float)) rows,
            int64[2, ?] found) <float[2] w = {1, 2}> {
    t = SequenceMap(s, x) <body = b (float[n, 2] u, float[n, 2] v) => (float[n, 2] r) {
        r = Add(u, v)
    }>
    p = Identity(o)
    vector = ai.onnx.ml.DictVectorizer<int64_vocabulary = [0, 1]>(m)
    scaled = Mul(vector, w)
    rows = ai.onnx.ml.ZipMap<classlabels_strings = ["b", "a"]>(scaled)
    found = NonZero(x)
}"""


@pytest.fixture
def mixed(tmp_path):
    onnx.save(parse(MIXED), tmp_path / "mixed.onnx")
    return tmp_path / "mixed.onnx"


@pytest.mark.parametrize("against", ["interpreter", "onnxruntime"])
def test_made_up_values_are_verified(kiln, mixed, against):
    report = kiln("verify", mixed, "--against", against, "--json").json
    assert [x["name"] for x in report["outputs"] if x["matches"]] == ["t", "p", "rows", "found"]


def test_values_are_read_and_written_in_parts(kiln, mixed):
    x = np.ones((1, 2), np.float32)
    parts = {"s[0]": x, "s[1]": 2 * x, "m[keys]": [1], "m[values]": [5.0], "w": 3 * x[0]}
    np.savez("in.npz", x=x, **parts)
    kiln("run", mixed, "--input", "in.npz", "-o", "out.npz")
    with np.load("out.npz") as results:
        assert results["t[1]"].tolist() == [[3, 3]]
        assert results["rows[keys]"].tolist() == ["a", "b"]
        assert results["rows[values]"].tolist() == [[15, 0]]


def test_a_part_that_fits_nowhere_is_refused(kiln, mixed):
    np.save("x.npy", np.ones((1, 2), np.float32))
    assert "NAME[0], NAME[1]" in kiln("run", mixed, "--input", "s[1]=x.npy", status=1).err


def test_kernels_are_profiled(kiln, mixed):
    assert kiln("bench", mixed, "--profile", "--rounds", 1, "--json").json["kernels"]


def test_the_summary_tells_kinds_and_defaults(kiln, mixed):
    report = kiln("inspect", mixed, "--json").json
    assert report["inputs"][0] == {"name": "s", "dtype": "sequence of float32", "shape": ["n", 2]}
    assert [x["name"] for x in report["defaults"]] == ["w"]
    assert "input with a default" in kiln("inspect", mixed).out


def test_the_summary_lists_host_calls(kiln, tmp_path):
    proto = parse("(string[n] x) => (string[n] y) { y = StringConcat(x, x) }")
    onnx.save(proto, tmp_path / "text.onnx")
    [call] = kiln("inspect", "text.onnx", "--json").json["host_calls"]
    assert call["origin"] == "node 'y' (StringConcat)"
    assert call["function"] in kiln("inspect", "text.onnx").out
