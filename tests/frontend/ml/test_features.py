import numpy as np
import pytest
from frontend.comparing import assert_agrees, call, results_of

import tensorkiln as kiln

X = np.float32([[-4, 2, np.nan], [0, 0, 0], [-1, -2, 1.5]])
FINITE = np.nan_to_num(X)
NAMES = {"cats_strings": ["a", "b", ""], "cats_int64s": [7, -1, 9]}

CASES = [
    ("Scaler", [X], {"offset": [1.0, 2.0, 3.0], "scale": [0.5, 2.0, 1.0]}),
    ("Scaler", [np.int64([1, 5])], {"offset": [0.5], "scale": [3.0]}),
    *(("Normalizer", [FINITE], {"norm": norm}) for norm in ("MAX", "L1", "L2")),
    ("Imputer", [X], {"imputed_value_floats": [1.0, 2.0, 3.0], "replaced_value_float": np.nan}),
    ("Imputer", [np.int64([[1, 0]])], {"imputed_value_int64s": [9]}),
    ("Binarizer", [FINITE], {"threshold": -1.0}),
    ("ArrayFeatureExtractor", [X, [[2], [0]]], {}),
    ("ArrayFeatureExtractor", [["a", "b"], [1, 1, 0]], {}),
    ("FeatureVectorizer", [X, X], {"inputdimensions": [2, 5]}),
    ("OneHotEncoder", [FINITE], {"cats_int64s": [1, -4, 0]}),
    ("OneHotEncoder", [["b", "c", "a"]], {"cats_strings": ["a", "b"]}),
    ("CategoryMapper", [["", "b", "z"]], NAMES),
    ("CategoryMapper", [[9, 7, 0]], NAMES),
    ("LabelEncoder", [["b", "z"]], {"classes_strings": ["a", "b"], "version": 1}),
    ("LabelEncoder", [-X], {"keys_floats": [0.0, np.nan], "values_int64s": [1, 2], "version": 4}),
]


@pytest.mark.parametrize(("name", "inputs", "attributes"), CASES, ids=[x[0] for x in CASES])
def test_a_step_agrees_with_onnxruntime(name, inputs, attributes):
    assert_agrees(*call(f"ai.onnx.ml.{name}", *inputs, **attributes))


@pytest.mark.parametrize("kind", ["strings", "int64s"])
def test_a_big_table_is_searched_without_a_host_call(kind):
    numbers = np.random.default_rng(0).permutation(6000) << 20
    x = numbers.astype(str) if kind == "strings" else numbers
    table = {f"keys_{kind}": x[:5000].tolist(), "values_int64s": list(range(5000))}
    model, feeds = call("ai.onnx.ml.LabelEncoder", x.reshape(3, -1), **table)
    assert "host_call" not in str(kiln.parse_onnx(model))
    assert_agrees(model, feeds, native=True)


def test_an_unknown_category_can_fail_the_run():
    model = call("ai.onnx.ml.OneHotEncoder", ["a", "z"], cats_strings=["a", "b"], zeros=0)
    with pytest.raises(kiln.InputError, match="OneHotEncoder"):
        results_of(*model, native=True)
