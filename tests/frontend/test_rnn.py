"""RNN, GRU and LSTM."""

import numpy as np
import pytest
from frontend.comparing import Call
from frontend.models import assert_same, normal

import tensorkiln as kiln
from tensorkiln import ops
from tensorkiln.frontend.onnx import import_model

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
HIDDEN = 5


def operands(op_type, direction="forward", steps=4, batch=3):
    passes, rows = 1 + (direction == "bidirectional"), GATES[op_type] * HIDDEN
    weights = [normal(passes, rows, 6), normal(passes, rows, HIDDEN), normal(passes, 2 * rows)]
    lengths = np.arange(batch, dtype=np.int32)[::-1] * 2 % (steps + 1)
    given = [normal(steps, batch, 6), *(w / 2 for w in weights), lengths]
    given.append(normal(passes, batch, HIDDEN))
    if op_type == "LSTM":
        given += [normal(passes, batch, HIDDEN, seed=1), normal(passes, 3 * HIDDEN, seed=2)]
    return given


def call(op_type, *given, **options):
    return Call(op_type, *given, outputs=2 + (op_type == "LSTM"), hidden_size=HIDDEN, **options)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("op_type", GATES)
def test_each_optional_input_may_be_given_or_not(op_type, direction):
    given = operands(op_type, direction)
    for left_out in [(), range(3, 8), [3], [4], [5], [6, 7]]:
        some = [None if k in left_out else x for k, x in enumerate(given)]
        call(op_type, *some, direction=direction, opset=7).assert_matches()


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("RNN", {"clip": 0.4}),
        ("RNN", {"activations": ["Relu", "Softsign"]}),
        ("GRU", {"clip": 0.4}),
        ("GRU", {"linear_before_reset": 1}),
        ("GRU", {"linear_before_reset": 1, "clip": 0.4}),
        ("LSTM", {"clip": 0.4}),
        ("LSTM", {"input_forget": 1}),
        (
            "GRU",
            {
                "activations": ["HardSigmoid", "ScaledTanh", "Sigmoid", "LeakyRelu"],
                "activation_alpha": [0.3, 0.8, 0.1],
                "activation_beta": [0.4, 1.5],
            },
        ),
        (
            "LSTM",
            {
                "activations": ["Sigmoid", "Elu", "Affine", "Sigmoid", "Softplus", "Softsign"],
                "activation_alpha": [0.7, 0.5],
                "activation_beta": [0.1],
            },
        ),
    ],
)
def test_attributes_mean_what_they_do_in_onnxruntime(op_type, attributes):
    given = operands(op_type, "bidirectional")
    call(op_type, *given, direction="bidirectional", **attributes).assert_matches()


@pytest.mark.parametrize("op_type", GATES)
def test_the_batch_may_come_first(op_type):
    given = operands(op_type, "bidirectional")
    history, *last = call(op_type, *given, direction="bidirectional").expected()
    swapped = [x.swapaxes(0, 1) if k in (0, 5, 6) else x for k, x in enumerate(given)]
    results = call(op_type, *swapped, direction="bidirectional", layout=1).interpreted()
    assert_same(results, [history.transpose(2, 0, 1, 3), *(x.swapaxes(0, 1) for x in last)])


@pytest.mark.parametrize("op_type", GATES)
def test_one_executable_serves_every_length(op_type):
    given = operands(op_type, "bidirectional")
    layer = call(op_type, *given, direction="bidirectional", constant=(1, 2, 3))
    for steps, batch in [(1, 1), (9, 7)]:
        layer.assert_matches(*operands(op_type, "bidirectional", steps, batch), native=True)
    for steps, batch in [(0, 2), (3, 0)]:
        history, *last = layer.native(*operands(op_type, "bidirectional", steps, batch))
        assert history.shape == (steps, 2, batch, HIDDEN)
        assert_same(last, [np.zeros((2, batch, HIDDEN), np.float32)] * len(last))
    for wrong in (-1, 5):
        with pytest.raises(kiln.InputError, match="sequence_lens"):
            layer.native(*given[:4], np.array([1, wrong, 1], np.int32), *given[5:])


@pytest.mark.parametrize("op_type", GATES)
def test_weights_are_constants_inside_the_loop(op_type):
    graph = import_model(call(op_type, *operands(op_type), constant=(1, 2, 3)).proto)
    (loop,) = (node for node in graph.nodes if node.op is ops.LOOP)
    products = [node for node in loop.attrs["body"].nodes if node.op is ops.MATMUL]
    assert {product.inputs[1].op for product in products} == {ops.CONSTANT}


def test_faults_are_named():
    x, w, r = operands("GRU")[:3]
    with pytest.raises(kiln.ModelError, match="no activation 'Swoosh'"):
        call("GRU", x, w, r, activations=["Sigmoid", "Swoosh"]).interpreted()
    with pytest.raises(kiln.ModelError, match=r"W must have the shape \(1, 20, 6\)"):
        call("LSTM", x, w, r, constant=(1, 2)).interpreted()
