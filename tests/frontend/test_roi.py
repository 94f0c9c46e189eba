"""RoiAlign and MaxRoiPool."""

import numpy as np
import pytest
from frontend.comparing import Call
from frontend.models import normal

import tensorkiln as kiln

IMAGES = normal(2, 11, 9, 13)


def regions(count):
    """Some stick out of the image, some are outside it, and some are inside out."""
    generator = np.random.default_rng(count)
    starts = generator.uniform(-8, 28, (count, 2))
    corners = np.hstack([starts, starts + generator.uniform(-2, 20, (count, 2))])
    return corners.astype(np.float32), generator.integers(0, 2, count)


def align(**attributes):
    sizes = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5}
    return Call("RoiAlign", IMAGES, *regions(30), **sizes, **attributes)


@pytest.mark.parametrize("opset", [10, 16])
@pytest.mark.parametrize("sampling_ratio", [0, 2])
@pytest.mark.parametrize("mode", ["avg", "max"])
def test_roi_align_matches_onnxruntime(mode, sampling_ratio, opset):
    align(mode=mode, sampling_ratio=sampling_ratio, opset=opset).assert_matches()


def test_roi_align_takes_any_number_of_regions():
    call = align()
    call.assert_matches(native=True)
    assert call.native(IMAGES, *regions(0))[0].shape == (0, 11, 2, 3)
    with pytest.raises(kiln.InputError, match="out of range"):
        call.native(IMAGES, np.float32([[0, 0, 5, 5]]), [2])


def test_max_roi_pool_matches_onnxruntime():
    corners, images = regions(30)
    rois = np.hstack([images[:, None], np.rint(corners)], dtype=np.float32)  # halves get rounded
    call = Call("MaxRoiPool", IMAGES, rois, pooled_shape=[2, 3], spatial_scale=0.5)
    call.assert_matches(native=True)
    assert call.native(IMAGES, rois[:0])[0].shape == (0, 11, 2, 3)
