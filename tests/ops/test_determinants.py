import numpy as np
import pytest
from harness import build, random

from tensorkiln import ops


@pytest.fixture(scope="module")
def model():
    return build(ops.determinant, x=("count", "n", "n"))


@pytest.mark.parametrize(("count", "n"), [(0, 3), (2, 0), (3, 1), (9, 2), (4, 17)])
def test_determinants_match_numpy(model, count, n):
    x = random(count, n, n)
    np.testing.assert_allclose(model.run(x=x)[0], np.linalg.det(x), rtol=1e-6, strict=True)


def test_small_pivots_are_passed_over(model):
    x = np.float32([[[0, 1], [1, 0]], [[0, 1], [0, 2]], [[1, 2], [2, 4]], [[1e-30, 1e9], [1, 1]]])
    assert model.run(x=x)[0].tolist() == [-1, 0, 0, -1e9]


def test_the_running_product_does_not_overflow(model):
    x = np.diag(np.float32([2**100, 2**100, 2**-100, 2**-99]))
    assert model.run(x=x[None])[0].tolist() == [2]
