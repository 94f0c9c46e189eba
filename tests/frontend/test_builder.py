import sys

import numpy as np
import onnx
import pytest
from frontend.models import graph, node, random

import tensorkiln as kiln
from tensorkiln import ops

X = random(2, 6)


@pytest.fixture
def b():
    return kiln.Builder()


@pytest.fixture
def x(b):
    return b.input("x", "float32", ("batch", 6))


def assert_matches_onnxruntime(b, *results):
    import onnxruntime

    outputs = {f"y{number}": value for number, value in enumerate(results)}
    model = b.to_onnx(outputs)
    onnx.checker.check_model(model, full_check=True)
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": X})
    actual = ops.interpret(b.finish(outputs)._graph, {"x": X})
    for name, wanted in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(actual[name], wanted, rtol=1e-5, atol=1e-6, strict=True)
        assert outputs[name].dtype == wanted.dtype


def test_a_built_program_compiles(b, x):
    weights = random(6, 100)
    y = b.op.Relu(b.op.MatMul(x, b.constant(weights)))
    expected = np.maximum(X @ weights, 0)
    weights[:] = 0  # the builder has its own copy
    program = b.finish({"y": y}, metadata={"by": "hand"})
    assert (y.dtype, y.shape) == (np.float32, ("batch", 100))
    assert (program.outputs[0].shape, program.metadata) == (y.shape, {"by": "hand"})
    np.testing.assert_allclose(kiln.compile(program).run({"x": X})["y"], expected, atol=1e-5)
    assert_matches_onnxruntime(b, y)


CALLS = {
    "numbers take the dtype beside them": lambda op, x: [op.Sub(1, op.Mul(x, 2))],
    "numbers among themselves": lambda op, x: [op.Range(0, 1, 0.25), op.Sqrt(4)],
    "lists and arrays": lambda op, x: [op.Reshape(op.Add(x, random(6)), [0, 2, -1])],
    "omitted operands": lambda op, x: [op.Clip(x, None, 0.5), op.Clip(x, 0, None)],
    "an int for a float": lambda op, x: [op.Elu(x, alpha=2), op.Softmax(x, axis=None)],
    "dtypes as attributes": lambda op, x: [op.Cast(x, to=to) for to in ("int8", np.int32, 11)],
    "a tensor attribute": lambda op, x: [op.ConstantOfShape(op.Shape(x), value=[7])],
    "required outputs": lambda op, x: op.TopK(x, [2], largest=False),
    "optional outputs": lambda op, x: op.LayerNormalization(x, random(6), outputs=3),
    "a split by sizes": lambda op, x: op.Split(x, [1, 2, 3], axis=1),
    "even splits": lambda op, x: op.Split(x, axis=1, num_outputs=2) + op.Split(x, outputs=2),
    "a function's body": lambda op, x: [op.MeanVarianceNormalization(x, axes=np.array([1]))],
    "a classical operator": lambda op, x: [op.Scaler(x, offset=[1], scale=[2])],
    "one value twice, and an input": lambda op, x: [*[op.Neg(x)] * 2, x],
    "a sequence": lambda op, x: [op.SequenceAt(op.SequenceConstruct(x, op.Neg(x)), 1)],
    "a branch": lambda op, x: op.If(
        op.Greater(op.ReduceSum(x), 0),
        then_branch=lambda: (op.Neg(x), x),
        else_branch=lambda: (op.Exp(x), op.Add(x, 1)),
    ),
    "a loop": lambda op, x: op.Loop(
        5, True, x, body=lambda n, go, y: (op.Less(n, 2), op.Concat(y, x, axis=1), op.Mul(n, n))
    ),
    "a scan": lambda op, x: op.Scan(
        np.zeros(6, "float32"), x, num_scan_inputs=1, body=lambda a, row: [op.Add(a, row)] * 2
    ),
    "a map over a sequence": lambda op, x: [
        op.ConcatFromSequence(op.SequenceMap(op.SequenceConstruct(x, x), body=op.Tanh), axis=0)
    ],
    "a GraphProto": lambda op, x: [
        op.If(
            op.Less(op.ReduceSum(x), 0),
            then_branch=graph([node("Abs", [x.name], ["inner"])], outputs=["inner"]),
            else_branch=lambda: x,
        )
    ],
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_means_what_it_does_in_onnxruntime(b, x, name):
    assert_matches_onnxruntime(b, *CALLS[name](b.op, x))


def test_another_domain(b, x):
    assert_matches_onnxruntime(b, b.domain("com.microsoft").QuickGelu(x, alpha=1.5))


def test_the_opset_decides_what_an_operator_takes():
    b = kiln.Builder(opset=11)
    x = b.input("x", np.float32, [None, 6])
    assert_matches_onnxruntime(b, b.op.Unsqueeze(x, axes=[0]), *b.op.Split(x, split=[2, 4], axis=1))
    with pytest.raises(kiln.UnsupportedError, match="Gelu needs opset 20"):
        b.op.Gelu(x)


def leaked(b, x):
    inside = []
    b.op.If(True, then_branch=lambda: inside.append(b.op.Neg(x)) or x, else_branch=lambda: x)
    return inside[0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b, x: b.op.MatMul(x, random(5, 4)), r"at test_builder.py:\d+.*6 is not 5"),
        (lambda b, x: b.op.Concat(x, random(7, 6), random(3), axis=1), "one rank"),
        (lambda b, x: b.op.Add(x, np.ones(6)), "float32 and float64"),
        (lambda b, x: b.op.Not(x), "can't take float32"),
        (lambda b, x: b.op.Add(b.op.Shape(x), 0.5), "doesn't fit in int64"),
        (lambda b, x: b.op.Add(x), "missing"),
        (lambda b, x: b.op.Relu(x, x), "at most 1"),
        (lambda b, x: b.op.Relu(x, outputs=2), "can't give 2"),
        (lambda b, x: b.op.Relu({}), "numbers or text"),
        (lambda b, x: b.op.Sofmax(x), "did you mean Softmax"),
        (lambda b, x: b.op.Softmax(x, axes=1), "did you mean axis"),
        (lambda b, x: b.op.Softmax(x, axis=0.5), "takes int"),
        (lambda b, x: b.op.Split(x), "how many"),
        (lambda b, x: b.op.Resize(x, None, [1, 2], mode="sinc"), "sinc"),
        (lambda b, x: b.op.If(True, then_branch=lambda: b.op.Not(x)), "can't take"),
        (lambda b, x: b.op.Neg(leaked(b, x)), "inside a subgraph"),
        (lambda b, x: b.op.Neg(kiln.Builder().input("x", "float32", ())), "another builder"),
        (lambda b, x: b.finish({"y": kiln.Builder().constant(1)}), "another builder"),
        (lambda b, x: b.finish({"x": b.op.Neg(x)}), "can't be named 'x'"),
        (lambda b, x: b.finish({}), "at least one"),
        (lambda b, x: b.input("x", "float32", ()), "taken"),
        (lambda b, x: b.input("z", "float33", ()), "not a dtype"),
        (lambda b, x: b.input("z", "float32", (2.5,)), "whole number"),
        (lambda b, x: b.input("z", "float32", "batch"), "tuple"),
    ],
)
def test_a_wrong_call_raises_and_leaves_the_builder_usable(b, x, call, message):
    with pytest.raises(kiln.KilnError, match=message):
        call(b, x)
    assert_matches_onnxruntime(b, b.op.Neg(x))


def test_a_size_that_is_wrong_only_at_run_time_is_traced_to_its_line(b, x):
    y, line = b.op.Reshape(x, [3, 6]), sys._getframe().f_lineno
    with pytest.raises(kiln.InputError, match=f"test_builder.py:{line}"):
        kiln.compile(b.finish({"y": y})).run({"x": X})
    assert_matches_onnxruntime(b, b.op.Neg(x))  # which needs nothing of the reshape


def test_sequences_and_maps_can_be_outputs(b, x):
    import onnxruntime

    outputs = {
        "rows": b.op.SplitToSequence(x),
        "scores": b.op.ZipMap(x, classlabels_strings=list("abcdef")),
    }
    session = onnxruntime.InferenceSession(b.to_onnx(outputs).SerializeToString())
    with kiln.Runner(kiln.compile(b.finish(outputs))) as runner:
        actual = runner.submit({"x": X}).result(30)
    np.testing.assert_equal(list(actual), session.run(None, {"x": X}))


def test_float_means_what_it_does_in_onnx(b):
    assert b.op.Cast(b.input("i", "int8", (2,)), to="float").dtype == np.float32


def test_operands_that_are_given_the_wrong_way_are_explained(b, x):
    with pytest.raises(kiln.ModelError, match=r"by position, as in Clip\(input, min, max\)"):
        b.op.Clip(x, min=0)
    with pytest.raises(kiln.ModelError, match="Spread it"):
        b.op.Concat([x, x], axis=0)
