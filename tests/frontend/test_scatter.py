"""The scatters, MaxUnpool, and the operators on a window's columns."""

import numpy as np
import pytest
from frontend.comparing import Call
from frontend.models import assert_same, normal

import tensorkiln as kiln

REDUCTIONS = ["add", "mul", "max", "min"]


def indices(size, *shape):
    return np.random.default_rng(shape).integers(-size, size, shape)


@pytest.mark.parametrize("reduction", ["none", *REDUCTIONS])
@pytest.mark.parametrize("axis", [0, -1])
def test_scatter_elements_combines_repeats(axis, reduction):
    given = normal(4, 5, 4), indices(4, 3, 2, 4), normal(3, 2, 4)
    Call("ScatterElements", *given, axis=axis, reduction=reduction).assert_matches()


def test_scatter_is_the_older_name():
    Call("Scatter", normal(4, 5), indices(5, 3, 2), normal(3, 2), axis=1, opset=9).assert_matches()


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("depth", [1, 2, 3])
def test_scatter_nd_writes_slices(depth, reduction):
    given = normal(3, 3, 3), indices(3, 2, 6, depth), normal(2, 6, *[3] * (3 - depth))
    Call("ScatterND", *given, reduction=reduction).assert_matches()


def test_scatter_nd_takes_no_updates_and_refuses_wild_ones():
    call = Call("ScatterND", normal(3, 4), indices(3, 2, 1), normal(2, 4))
    assert_same(call.native(normal(3, 4), indices(3, 0, 1), normal(0, 4)), [normal(3, 4)])
    with pytest.raises(kiln.InputError, match="out of range"):
        call.native(normal(3, 4), [[3]], normal(1, 4))
    with pytest.raises(kiln.InputError, match="the updates must have the shape"):
        call.native(normal(3, 4), [[0], [1]], normal(4, 2))


@pytest.mark.parametrize("dtype", [np.int8, np.int64])
def test_a_mean_of_integers_rounds_down_and_does_not_overflow(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    data, updates = np.array([high, low, -1, 7], dtype), np.array([high, low, 0, high - 1], dtype)
    call = Call("ScatterElements", data, [0, 1, 2, 0], updates, reduction="mean", opset=29)
    assert call.native()[0].tolist() == [high - 1, low, -1, 7]


def test_booleans_add_as_or():
    given = [False, True, False], [0, 1, 0], [True, False, False]
    Call("ScatterElements", *given, reduction="add").assert_matches()


def test_a_circular_cache_wraps_and_a_linear_one_must_not():
    given = np.zeros((2, 3, 1), np.float32), np.float32([[[1], [2]], [[3], [4]]]), [0, 2]
    (cache,) = Call("TensorScatter", *given, mode="circular", opset=24).native()
    assert cache[..., 0].tolist() == [[1, 2, 0], [4, 0, 3]]
    with pytest.raises(kiln.InputError, match="out of range"):
        Call("TensorScatter", *given, opset=24).interpreted()


@pytest.mark.parametrize("output_shape", [(), ([2, 3, 7, 9],)])
def test_max_unpool_puts_values_back(output_shape):
    places = np.random.default_rng(0).permutation(2 * 3 * 5 * 8)[:72].reshape(2, 3, 3, 4)
    window = {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [1, 0, 0, 0]}
    Call("MaxUnpool", normal(2, 3, 3, 4), places, *output_shape, **window).assert_matches()


def test_col2im_adds_overlapping_blocks():
    window = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 0, 2]}
    call = Call("Col2Im", normal(2, 12, 15), [6, 7], [2, 3], fixed=(1, 2), **window)
    call.assert_matches(native=True)
    call.assert_matches(normal(1, 5, 12), [4, 2], [1, 1], native=True)
    assert call.native(normal(0, 12, 15), [6, 7], [2, 3])[0].shape == (0, 2, 6, 7)
    with pytest.raises(kiln.InputError, match="its input must have the shape"):
        call.native(normal(2, 12, 14), [6, 7], [2, 3])


@pytest.mark.parametrize(("group", "offset_group"), [(1, 1), (2, 3)])
def test_deformable_convolution_reads_between_pixels(group, offset_group):
    def given(batch):
        offsets, mask = (normal(batch, offset_group * 6 * n, 3, 5) for n in (2, 1))
        return normal(batch, 6, 6, 7), normal(4, 6 // group, 2, 3), offsets * 3, normal(4), mask

    window = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 0, 2]}
    options = {"group": group, "offset_group": offset_group, **window}
    Call("DeformConv", *given(2)[:3], **options).assert_matches()
    call = Call("DeformConv", *given(2), constant=(1, 3), **options)
    call.assert_matches(native=group > 1)
    assert call.interpreted(*given(0))[0].shape == (0, 4, 3, 5)
