"""Each way to a Fourier transform, in native code, against NumPy in float64."""

import numpy as np
import pytest
from harness import build, graph_of, random

from tensorkiln import ops


def transform(real, imag):
    return ops.fft(ops.Complex(real, imag)).parts


def assert_accurate(model, rows, n):
    real, imag = random(rows, n), random(rows, n, seed=1)
    result = model.run(real=real, imag=imag)
    expected = np.fft.fft(real.astype(np.float64) + 1j * imag)
    assert np.linalg.norm(result[0] + 1j * result[1] - expected) <= 1e-6 * np.linalg.norm(expected)


# One matrix, a prime's, two factors, three, a large prime, and one with a factor.
@pytest.mark.parametrize("n", [1, 10, 251, 400, 8192, 1009, 2 * 257])
def test_fixed_lengths(n):
    model = build(transform, real=("rows", n), imag=("rows", n))
    for rows in (0, 3):
        assert_accurate(model, rows, n)


def test_lengths_that_are_known_only_at_run_time():
    model = build(transform, real=("rows", "n"), imag=("rows", "n"))
    for n in (1, 2, 3, 8, 12, 1009, 1 << 15):
        assert_accurate(model, 2, n)
    assert_accurate(model, 0, 7)
    assert model.run(real=random(2, 0), imag=random(2, 0))[0].shape == (2, 0)


def products_per_element(n):
    nodes = graph_of(transform, real=(n,), imag=(n,)).nodes
    return sum(x.size * x.inputs[0].shape[-1] for x in nodes if x.op is ops.MATMUL) / n


@pytest.mark.parametrize(("short", "long"), [(1 << 10, 1 << 20), (1009, 1_000_003)])
def test_the_work_per_element_grows_with_the_logarithm(short, long):
    assert products_per_element(long) <= 2 * products_per_element(short)
