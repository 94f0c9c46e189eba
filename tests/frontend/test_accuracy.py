"""Functions that are spelled in other functions keep their digits over the whole range."""

import numpy as np
import pytest
from frontend.models import run, single

MAGNITUDES = np.concatenate([np.geomspace(1e-30, 1e38, 500), np.linspace(0, 2, 501), [89, np.inf]])
VALUES = np.concatenate([MAGNITUDES, -MAGNITUDES, [np.nan]]).astype(np.float32)

FUNCTIONS = {
    "Acos": np.arccos,
    "Acosh": np.arccosh,
    "Asin": np.arcsin,
    "Asinh": np.arcsinh,
    "Atanh": np.arctanh,
    "Cosh": np.cosh,
    "Sign": np.sign,
    "Sinh": np.sinh,
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Tan": np.tan,
}


@pytest.mark.parametrize("op_type", FUNCTIONS)
def test_is_within_a_few_ulps(op_type):
    with np.errstate(all="ignore"):
        expected = FUNCTIONS[op_type](VALUES.astype(np.float64)).astype(np.float32)
    result = run(single(op_type, ["n"]), x=VALUES)["y"]
    np.testing.assert_allclose(result, expected, rtol=4 * np.finfo(np.float32).eps, atol=1e-44)
