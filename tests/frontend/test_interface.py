"""Inputs, outputs and metadata: what the file declares and what the user asks for."""

import numpy as np
import pytest
from frontend.models import model, node, random, run, single, typed
from onnx import TensorProto, helper

from tensorkiln.errors import InputError, ModelError
from tensorkiln.frontend.onnx import import_model


def adder(a, b):
    return model([node("Add", ["a", "b"], ["y"])], [typed("a", a), typed("b", b)])


def input_shapes(proto, **options):
    return [port.spec.shape for port in import_model(proto, **options).inputs]


@pytest.mark.parametrize("unknown", [None, -1, "?"])
def test_anonymous_sizes_are_never_shared(unknown):
    assert input_shapes(adder([unknown], [unknown])) == [("a[0]",), ("b[0]",)]


def test_zero_is_a_size_and_an_expression_is_a_name():
    assert input_shapes(single("Relu", [0, "past + 1"])) == [(0, "past + 1")]


def test_dims_pins_a_name_everywhere():
    assert input_shapes(adder(["n", "m"], ["n", 1]), dims={"n": 4}) == [(4, "m"), (4, 1)]


def test_a_name_need_not_be_shared():
    shapes = input_shapes(adder(["n", "m"], ["n", "m"]), dims={"m": 4}, share_dim_names=False)
    assert shapes == [("a[0]", 4), ("b[0]", 4)]


def test_shapes_pins_and_names_sizes():
    proto = adder(["n", None, None], ["n", 1, 1])
    assert input_shapes(proto, shapes={"a": (2, 3, "width")}) == [(2, 3, "width"), (2, 1, 1)]


def test_a_name_frees_a_size_that_the_model_fixes():
    proto, shapes = single("Relu", [1, 3, 224, 224]), {"x": ("n", 3, "h", "w")}
    assert input_shapes(proto, shapes=shapes, dims={"h": 96}) == [("n", 3, 96, "w")]


def test_an_unknown_rank_needs_shapes():
    with pytest.raises(ModelError, match=r"input 'x'.*shapes="):
        import_model(single("Relu", None))
    assert input_shapes(single("Relu", None), shapes={"x": ("n",)}, dims={"n": 2}) == [(2,)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dims": {"m": 1}}, "'m'.*There are: 'n'"),
        ({"dims": {"n": -2}}, "not -2"),
        ({"dims": {"n": 1.5}}, "not 1.5"),
        ({"shapes": {"c": (1,)}}, "'c'.*There are: 'a', 'b'"),
        ({"shapes": {"a": (1,)}}, r"declares \(n, 3\)"),
        ({"shapes": {"a": (1, 4)}}, r"declares \(n, 3\)"),
        ({"shapes": {"a": (1, 3)}, "dims": {"n": 2}}, "where n is 2"),
        ({"shapes": {"a": (1, 3), "b": (2, 3)}}, "where n is 1"),
        ({"outputs": ["z"]}, "'z'.*'y'"),
        ({"outputs": []}, "at least one"),
    ],
)
def test_options_that_contradict_the_model(options, message):
    with pytest.raises(InputError, match=message):
        import_model(adder(["n", 3], ["n", 3]), **options)


def test_outputs_can_stop_short_of_what_is_unsupported():
    nodes = [node("Relu", ["x"], ["hidden"]), node("Mystery", ["hidden"], ["y"])]
    graph = import_model(model(nodes, [typed("x", [2])]), outputs=["hidden"])
    assert list(graph.outputs) == ["hidden"]


def test_declared_output_shapes_are_ignored():
    proto = single("Relu", [2])
    proto.graph.output[0].CopyFrom(typed("y", [7, 7]))
    assert import_model(proto).outputs["y"].shape == (2,)


def test_old_models_list_their_constants_among_the_inputs():
    inputs = [typed("x", [2]), typed("w", [2])]
    proto = model([node("Add", ["x", "w"], ["y"])], inputs, w=random(2))
    proto.ir_version = 3
    assert [port.name for port in import_model(proto).inputs] == ["x"]


def test_metadata_survives():
    proto = single("Relu", [2])
    helper.set_model_props(proto, {"labels": "cat,dog"})
    assert import_model(proto).metadata == {"labels": "cat,dog"}


def test_a_newer_opset_loads_with_a_warning():
    with pytest.warns(UserWarning, match="opset 99"):
        import_model(single("Relu", [2], opset=99))


def test_an_operator_may_be_newer_than_the_opset():
    import_model(single("LayerNormalization", [2, 3], random(3), opset=11))


def test_a_bad_index_is_traced_to_its_input():
    nodes = [node("Abs", ["ids"], ["rows"]), node("Gather", ["table", "rows"], ["y"], "embed")]
    proto = model(nodes, [typed("ids", ["n"], TensorProto.INT64)], table=random(4, 2))
    with pytest.raises(InputError, match=r"node 'embed' \(Gather\), indexed by 'ids': index 9"):
        run(proto, ids=np.array([1, 9]))
