"""Order, functions and branches; invalid graphs; and the report of what is unsupported."""

import numpy as np
import pytest
from frontend.models import graph, model, node, random, run, single, typed
from onnx import AttributeProto, TensorProto, helper

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontend.onnx import import_model

X = [typed("x", [2])]
VALUES = np.array([-2, 3], np.float32)


def function(name, inputs, nodes, **options):
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("local", 1)]
    return helper.make_function("local", name, inputs, ["out"], nodes, opsets, **options)


def call(name, inputs, output, **attributes):
    return node(name, inputs, [output], domain="local", **attributes)


def test_unsorted_nodes_load():
    nodes = [node("Neg", ["hidden"], ["y"]), node("Relu", ["x"], ["hidden"])]
    assert run(model(nodes, X), x=VALUES)["y"].tolist() == [0, -3]


@pytest.mark.parametrize(("attributes", "expected"), [({}, -1), ({"slope": 2.0}, -4)])
def test_a_function_takes_attributes_or_their_defaults(attributes, expected):
    leaky = node("LeakyRelu", ["a"], ["out"])
    leaky.attribute.add(name="alpha", ref_attr_name="slope", type=AttributeProto.FLOAT)
    default = helper.make_attribute("slope", 0.5)
    functions = [function("Leak", ["a"], [leaky], attribute_protos=[default])]
    proto = model([call("Leak", ["x"], "y", **attributes)], X, functions=functions)
    assert run(proto, x=VALUES)["y"].tolist() == [expected, 3]


def test_a_function_passes_on_an_omitted_operand():
    clip = function("Cap", ["a", "low", "high"], [node("Clip", ["a", "low", "high"], ["out"])])
    proto = model([call("Cap", ["x", "", "one"], "y")], X, functions=[clip], one=np.float32(1))
    assert run(proto, x=VALUES)["y"].tolist() == [-2, 1]


def test_a_recursive_function_is_refused():
    endless = function("Again", ["a"], [call("Again", ["a"], "out")])
    with pytest.raises(ModelError, match="nest more than"):
        import_model(model([call("Again", ["x"], "y")], X, functions=[endless]))


def test_functions_cannot_multiply_without_limit(monkeypatch):
    monkeypatch.setattr("tensorkiln.frontend.onnx.importer.MAX_INLINED_NODES", 1000)
    functions = [function("F0", ["a"], [node("Neg", ["a"], ["out"])])]
    for level in range(30):
        twice = [call(f"F{level}", ["a"], "b"), call(f"F{level}", ["b"], "out")]
        functions.append(function(f"F{level + 1}", ["a"], twice))
    with pytest.raises(ModelError, match="expand to more than"):
        import_model(model([call("F30", ["x"], "y")], X, functions=functions))


def test_folding_cannot_exhaust_memory(monkeypatch):
    monkeypatch.setattr("tensorkiln.ops.folding.FOLDING_ALLOWANCE", 1 << 20)
    nodes = [node("Concat", [f"v{k}"] * 2, [f"v{k + 1}"], axis=0) for k in range(40)]
    imported = import_model(model(nodes, outputs=["v40"], v0=random(1)))
    assert imported.outputs["v40"].shape == (2**40,)


def test_if_converts_only_the_branch_that_is_taken():
    taken = graph([node("Neg", ["later"], ["t"])], outputs=["t"])
    invalid = graph([node("Transpose", ["x"], ["e"], perm=[1, 0])], outputs=["e"])
    choice = node("If", ["yes"], ["y"], then_branch=taken, else_branch=invalid)
    proto = model([choice, node("Relu", ["x"], ["later"])], X, yes=True)
    assert run(proto, x=VALUES)["y"].tolist() == [0, -3]


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node("Neg", ["z"], ["y"]), node("Neg", ["y"], ["z"])], r"node 'z' \(Neg\).*cycle"),
        ([node("Neg", ["ghost"], ["y"], "n")], r"node 'n' \(Neg\) reads 'ghost'"),
        ([node("Neg", ["x"], ["y"]), node("Abs", ["x"], ["y"])], "defines 'y', and so does"),
        ([node("Neg", ["x"], ["z"])], "nothing defines the output 'y'"),
        ([node("Add", ["x"], ["y"])], r"input 1 \(b\) is missing.\n.*float32\[2\]"),
        ([node("Neg", ["x", "x"], ["y"])], "2 inputs, but takes at most 1"),
        ([node("Neg", ["x"], ["y", "z"])], "2 outputs, but gives at most 1"),
        ([node("Concat", ["x"], ["y"])], "attribute 'axis' is missing"),
        ([node("Concat", ["x"], ["y"], axis="first")], "attribute 'axis' has the wrong type"),
        ([node("Add", ["x", "w"], ["y"])], r"\(Add\).*\n.*float32\[2\], float32\[3\]"),
    ],
)
def test_an_invalid_graph_names_the_node(nodes, message):
    with pytest.raises(ModelError, match=message):
        import_model(model(nodes, X, w=random(3)))


def test_weights_of_the_wrong_length():
    proto = single("Add", [3], random(3))
    proto.graph.initializer[0].dims[0] = 4
    with pytest.raises(ModelError, match=r"initializer 'operand0'.*needs 16 bytes, but has 12"):
        import_model(proto)


def test_one_report_lists_everything_unsupported():
    branch = graph([node("Hidden", ["x"], ["t"])], outputs=["t"])
    nodes = [
        node("Mystery", ["x"], ["a"]),
        node("Mystery", ["a"], ["b"]),
        node("Fused", ["b"], ["c"], domain="com.example"),
        node("Relu", ["c"], ["d"], leak=1),
        node("Gelu", ["d"], ["e"], approximate="guess"),
        node("If", ["e"], ["f"], then_branch=branch, else_branch=branch),
        node("Cast", ["x"], ["g"], to=TensorProto.COMPLEX64),
        node("Reshape", ["x", "shape"], ["y"]),
    ]
    inputs = [*X, typed("shape", ["n"], TensorProto.INT64), typed("s", [1], TensorProto.COMPLEX128)]
    with pytest.raises(UnsupportedError) as raised:
        import_model(model(nodes, inputs))
    for lack in (
        "the operator Mystery: 2 times, first at node 'a' (Mystery)",
        "the operator com.example.Fused: once",
        "the operator Hidden",
        "Relu with the attribute 'leak'",
        "Gelu with approximate='guess'",
        "tensors of complex64",
        "tensors of complex128: once, at input 's'",
        "Reshape's shape",
    ):
        assert lack in str(raised.value)
