import numpy as np
import pytest
from harness import random

from tensorkiln import dtypes
from tensorkiln.passes.quantization.rounding import BLOCKS_AT_ONCE, to_half, to_int4, to_int8


def restored(scaled):
    return scaled.codes.astype(float) * scaled.scales


def test_int8_is_within_half_a_step_of_each_columns_own_scale():
    weights = random(50, 7) * np.float32([1e-20, 1e-3, 1, 1e3, 1e30, 0, -1])
    steps = np.abs(weights).max(axis=0) / 127
    assert (np.abs(restored(to_int8(weights, (0,))) - weights) <= 0.5001 * steps).all()


def test_subnormal_weights_do_not_wrap():
    weights = np.float32([[190], [-190], [3]]) * np.finfo(np.float32).smallest_subnormal
    assert to_int8(weights, (0,)).codes.ravel().tolist() == [127, -127, 3]


@pytest.mark.parametrize("shape", [(32, 1), (4096, 33), (64, BLOCKS_AT_ONCE + 5)])
def test_no_int4_block_is_worse_than_with_its_peak_at_minus_eight(shape):
    weights = (random(*shape[::-1]) ** 3).T
    blocks = weights.reshape(-1, 32, shape[1]).astype(float)
    steps = np.take_along_axis(blocks, np.abs(blocks).argmax(1, keepdims=True), 1) / -8
    usual = np.square(np.rint(blocks / steps).clip(-8, 7) * steps - blocks).sum(1)
    ours = np.square(restored(to_int4(weights)) - blocks).sum(1)
    assert (ours <= usual * 1.0001).all()
    assert ours.sum() < usual.sum()


@pytest.mark.parametrize("lowest", [-8, -7])
def test_weights_that_were_int4_are_recovered(lowest):
    codes = np.random.default_rng(0).integers(lowest, 8, (1, 32, 4))
    codes[:, 0] = lowest
    weights = np.float32(codes * [0.5, -3, 0, 1e-3])
    np.testing.assert_allclose(restored(to_int4(weights[0])), weights, rtol=1e-6)


@pytest.mark.parametrize(
    ("peak", "dtype", "fits"),
    [
        (65504, dtypes.float16, True),
        (-70000, dtypes.float16, False),
        (1e-6, dtypes.float16, False),
        (0, dtypes.float16, True),
        (1e38, dtypes.named("bfloat16"), True),
        (np.finfo(np.float32).min, dtypes.named("bfloat16"), False),
    ],
)
def test_halves_are_only_used_within_their_range(peak, dtype, fits):
    assert (to_half(np.float32([peak, peak / 3]), dtype) is not None) == fits
