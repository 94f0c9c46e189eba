"""Fine-tuning programs."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from harness import random
from numpy.testing import assert_allclose
from onnx import TensorProto, helper, numpy_helper

import tensorkiln as kiln
from tensorkiln import Tensor, nn

EXAMPLES = Path(__file__).parents[2] / "examples"


def model_of(nodes, weights, inputs, output_shape):
    graph = helper.make_graph(
        nodes,
        "model",
        [helper.make_tensor_value_info(*each) for each in inputs],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, output_shape)],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()


WEIGHTS = {"w": random(3, 3), "b": random(3), "mean": random(3), "variance": np.ones(3, "f")}
TIED = model_of(
    [
        helper.make_node("Gemm", ["x", "w", "b"], ["h"], name="/first/Gemm", transB=1),
        helper.make_node("BatchNormalization", ["h", "b", "b", "mean", "variance"], ["n"]),
        helper.make_node("MatMul", ["n", "w"], ["y"], name="/second/MatMul"),
    ],
    WEIGHTS,
    [("x", TensorProto.FLOAT, ["rows", 3])],
    ["rows", 3],
)


def tied(x, w, b):
    return ((x @ w.T + b - WEIGHTS["mean"]) / (1 + 1e-5) ** 0.5 * b + b) @ w


def test_a_weight_that_reading_would_fold_gets_its_whole_gradient_and_is_saved(tmp_path):
    original, x = kiln.parse_onnx(TIED), random(2, 3)
    model = nn.ProgramModule(original)
    assert list(model.named_parameters()) == ["w", "b"]
    w, b = (Tensor(WEIGHTS[name], requires_grad=True) for name in "wb")
    for loss in (model(Tensor(x)).sin().sum(), tied(Tensor(x), w, b).sin().sum()):
        loss.backward()
    for mine, expected in zip(model.parameters(), (w, b), strict=True):
        assert_allclose(mine.grad.numpy(), expected.grad.numpy(), rtol=1e-4, atol=1e-5)

    model.load_state_dict({"w": 2 * WEIGHTS["w"], "b": -WEIGHTS["b"]})
    kiln.save(model.to_program(), tmp_path / "tuned.kiln")
    tuned, more = kiln.load(tmp_path / "tuned.kiln"), random(5, 3)
    assert (tuned.inputs, tuned.outputs) == (original.inputs, original.outputs)
    expected = tied(more, 2 * WEIGHTS["w"], -WEIGHTS["b"])
    assert_allclose(kiln.compile(tuned).run({"x": more})["y"], expected, rtol=1e-4, atol=1e-5)
    again = nn.ProgramModule(tuned, ["w"])
    assert_allclose(again.state_dict()["w"].numpy(), 2 * WEIGHTS["w"])
    assert_allclose(again(x=Tensor(more)).numpy(), expected, rtol=1e-4, atol=1e-5)


def test_weights_are_picked_by_their_names_or_their_readers():
    assert list(nn.ProgramModule(TIED, "/second/*").named_parameters()) == ["w"]
    assert list(nn.ProgramModule(TIED, ["b"]).named_parameters()) == ["b"]
    with pytest.raises(kiln.InputError, match=r"No weight matches 'mean'.*'w', 'b'"):
        nn.ProgramModule(TIED, "mean")


def test_the_example_trains_a_last_layer_and_leaves_the_rest():
    example = runpy.run_path(str(EXAMPLES / "finetune" / "finetune.py"))
    names = "input_ids", "attention_mask", "token_type_ids"
    encoder = model_of(
        [
            helper.make_node("Gather", ["table", "input_ids"], ["words"]),
            helper.make_node("MatMul", ["words", "w"], ["y"], name="/encoder/layer.5/MatMul"),
        ],
        {"table": random(6, 4), "w": random(4, 4)},
        [(name, TensorProto.INT64, ["batch", "tokens"]) for name in names],
        ["batch", "tokens", 4],
    )
    model, ids = nn.ProgramModule(encoder, example["LAST_LAYER"]), np.arange(6).reshape(6, 1)
    losses = example["train"](
        model, dict(zip(names, (ids, ids * 0 + 1, ids), strict=True)), 40, 0.05
    )
    assert list(model.named_parameters()) == ["w"]
    assert losses[-1] < losses[0] / 2
