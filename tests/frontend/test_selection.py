"""TopK, NonZero, Compress, Unique and NonMaxSuppression: sizes that come from data."""

import numpy as np
import pytest
from frontend.comparing import Call
from frontend.models import assert_same, model, node, normal, typed
from onnx.numpy_helper import from_array

import tensorkiln as kiln
from tensorkiln.frontend.onnx import import_model


def few_values(*shape):
    return np.rint(normal(*shape))


@pytest.mark.parametrize(("axis", "largest"), [(0, 1), (-1, 0)])
def test_top_k_breaks_ties_by_position(axis, largest):
    call = Call("TopK", few_values(9, 40), [1], outputs=2, axis=axis, largest=largest)
    for k in (0, 1, 9):
        call.assert_matches(few_values(9, 40), [k], native=True)
    for k in (-1, 41):
        with pytest.raises(kiln.InputError, match="TopK"):
            call.native(few_values(9, 40), [k])


def test_top_k_took_an_attribute_before_opset_10():
    Call("TopK", normal(3, 7), outputs=2, k=4, opset=9).assert_matches()


def test_nonzero_gives_coordinates():
    call = Call("NonZero", few_values(1, 1, 1))
    odd = np.array([[[np.nan, -0.0, np.inf]]], np.float32)
    for x in (few_values(3, 17, 5), few_values(2, 0, 3), np.zeros((2, 2, 2), np.float32), odd):
        assert_same(call.native(x), [np.array(np.nonzero(x))])


def test_nonzero_of_a_scalar_has_no_rows():
    assert Call("NonZero", np.float32(3)).interpreted()[0].shape == (0, 1)


def test_nonzero_of_ones_is_a_range_of_the_same_size():
    """This is how older exporters spell `arange`."""
    nodes = [
        node("Shape", ["x"], ["shape"]),
        node("ConstantOfShape", ["shape"], ["ones"], value=from_array(np.ones(1, np.int64))),
        node("NonZero", ["ones"], ["y"]),
    ]
    graph = import_model(model(nodes, [typed("x", ["n"])]))
    assert graph.outputs["y"].shape == (1, *graph.inputs[0].shape)


@pytest.mark.parametrize("axis", [{}, {"axis": 0}, {"axis": -1}])
def test_compress_ignores_what_is_past_the_condition(axis):
    call = Call("Compress", normal(5, 6), [True], **axis)
    for condition in ([True, False, True, True], [False] * 5, np.zeros(0, bool)):
        expected = np.compress(condition, normal(5, 6), **axis)
        assert_same(call.interpreted(normal(5, 6), condition), [expected])


@pytest.mark.parametrize("is_sorted", [0, 1])
@pytest.mark.parametrize("axis", [{}, {"axis": 0}, {"axis": -2}])
def test_unique_gives_all_four_outputs(axis, is_sorted):
    call = Call("Unique", normal(1, 1, 1), outputs=4, sorted=is_sorted, **axis)
    for shape in [(40, 2, 1), (1, 40, 2), (1, 1, 1)]:
        call.assert_matches(few_values(*shape), native=bool(is_sorted))


def test_unique_takes_nothing_nans_and_strings():
    call = Call("Unique", normal(1), outputs=4)
    for x in (normal(0), np.array([np.nan, 0, -0.0, np.nan, -1], np.float32)):
        assert_same(call.native(x), np.unique(x, True, True, True))
    words = np.array(["pear", "fig", "", "pear", "Ärt"], object)
    Call("Unique", words, outputs=4).assert_matches(native=True)


def detections(batch, classes, count):
    generator = np.random.default_rng(count)
    boxes = generator.uniform(0, 1, (batch, count, 4)).astype(np.float32)
    boxes[:, ::7, 2:] = boxes[:, ::7, :2]  # some have no area
    return boxes, generator.uniform(0, 1, (batch, classes, count)).astype(np.float32)


def limits(most, overlap, score):
    return np.array([most]), np.float32([overlap]), np.float32([score])


@pytest.mark.parametrize("center_point_box", [0, 1])
def test_suppression_picks_the_boxes_that_onnxruntime_does(center_point_box):
    given = (*detections(1, 1, 1), *limits(1, 0, 0))
    call = Call("NonMaxSuppression", *given, fixed=(2, 3, 4), center_point_box=center_point_box)
    for shape in [(2, 3, 300), (1, 1, 1), (1, 9, 17)]:
        # With little overlap allowed, the few best boxes don't fill a quota of 5.
        for each in [(5, 0.01, 0), (2**63 - 1, 0.5, 0.3), (3, 0.5, 0.99), (0, 0.5, 0), (4, 1, 2)]:
            call.assert_matches(*detections(*shape), *limits(*each), native=not center_point_box)
    for shape in [(0, 2, 3), (2, 0, 3), (2, 3, 0)]:
        run = call.interpreted if center_point_box else call.native
        assert run(*detections(*shape), *limits(5, 0.5, 0))[0].shape == (0, 3)


@pytest.mark.parametrize("count", [0, 1, 2])
def test_suppression_has_defaults(count):
    boxes, scores = detections(2, 2, 30)
    Call("NonMaxSuppression", boxes, scores - 1, *limits(20, 0.3, 0)[:count]).assert_matches()


def test_suppression_drops_a_score_that_is_nan():
    boxes, scores = detections(1, 2, 30)
    scores[..., ::3] = np.nan
    Call("NonMaxSuppression", boxes, scores, *limits(20, 0.3, 0.1)).assert_matches()
