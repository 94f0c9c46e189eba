import math

import numpy as np
import pytest
from harness import random

import tensorkiln as kiln
from tensorkiln import Tensor, lang
from tensorkiln.compiler import find_target
from tensorkiln.compiler.pipeline import fused_graph


@lang.vectorize
def root(x, scale=1.0):
    if x <= 0:
        return 0
    guess = math.sqrt(x) + 0.1
    for _ in range(6):
        guess = (guess + x / guess) / 2
    return scale * guess


@lang.vectorize
def collatz(n, most=1000):
    steps, peak = 0, float(n)
    while n > 1 and steps < most:
        n, steps = 3 * n + 1 if n % 2 else n // 2, steps + 1
        peak = max(peak, n)
    return np.uint8(steps), peak, n == 1


def groups_of(function, **examples):
    program = kiln.trace(function, {name: Tensor(x) for name, x in examples.items()})
    return fused_graph(program._graph, find_target("cpu")).groups


@pytest.mark.parametrize("target", ["cpu", "sim"])
def test_arguments_broadcast(target):
    x, scale = random(5, 1, 3), random(4, 1)
    expected = scale * np.sqrt(np.maximum(x, 0))
    np.testing.assert_allclose(root(x, scale, target=target), expected, rtol=1e-6, strict=True)


def test_numbers_lists_and_empty_arrays():
    assert root(9, scale=2) == 6
    assert root([4, -1]).tolist() == [2, 0]
    assert root(np.zeros((0, 3), "f")).shape == (0, 3)
    with pytest.raises(kiln.InputError, match=r"'x' of shape \(2,\) and 'scale' of shape \(3,\)"):
        root(np.ones(2), np.ones(3))


def test_a_result_that_is_only_python_floats_has_the_arrays_dtype():
    step, same = lang.vectorize(lambda x: 1.0 if x > 0 else 0.0), lang.vectorize(lambda x: x)
    for dtype in ("float16", "float32", "float64"):
        x = np.array([-1, 2], dtype)
        np.testing.assert_array_equal(step(x), np.array([0, 1], dtype), strict=True)
        assert not np.shares_memory(same(x), x)


def test_it_fuses_into_a_product():
    groups = groups_of(lambda x, w: root(x @ w) + 1, x=random(4, 8), w=random(8, 8))
    assert len(groups) == len(groups_of(lambda x, w: x @ w, x=random(4, 8), w=random(8, 8)))


def test_a_side_that_is_not_taken_adds_nothing_to_the_gradient():
    x, scale = Tensor([-4.0, 0.0, 4.0], requires_grad=True), Tensor(3.0, requires_grad=True)
    root(x, scale).sum().backward()
    np.testing.assert_allclose([*x.grad.tolist(), scale.grad.item()], [0, 0, 0.75, 2], rtol=1e-6)


def test_a_tensor_keeps_its_dtype_beside_a_number():
    assert root(Tensor([4.0]), 0.5).numpy().dtype == np.float32


@pytest.mark.parametrize("target", ["cpu", "sim:64"])
def test_loops_that_depend_on_data(target):
    n = np.arange(300).reshape(2, 150)
    expected = np.vectorize(collatz.__wrapped__)(n, 100)
    for actual, wanted in zip(collatz(n, 100, target=target), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted, strict=True)


def test_loops_on_tensors_are_saved_with_a_trace():
    program = kiln.trace(lambda n: collatz(n + 1)[1], {"n": Tensor([1, 2])}, shapes={"n": ("n",)})
    executable = kiln.compile(kiln.load_buffer(kiln.save_buffer(program)))
    assert executable.run({"n": [26, 2, 0]})[0].tolist() == [9232, 16, 1]


def test_a_kernel_can_call_it():
    @lang.kernel
    def roots(x):
        x[lang.local_id(0)] = root(x[lang.local_id(0)], 2)

    roots[1, 2](x := np.array([9.0, -9.0]))
    assert x.tolist() == [6, 0]


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: lang.global_id(0), "has no threads"),
        (lambda x: None, "must return numbers, but the result is None"),
    ],
)
def test_what_is_no_function_of_scalars(function, words):
    with pytest.raises(kiln.UnsupportedError, match=words):
        lang.vectorize(function)(np.ones(1))


def test_results_go_into_out():
    step = lang.vectorize(lambda x: x + 1)
    x, wide, tensor = np.float32([1, 2]), np.zeros((2, 2)), Tensor.zeros(2)
    out = np.zeros_like(x)
    assert step(x, out=out) is out
    assert step(out, out=out[::-1]).tolist() == [3, 4]
    assert step(x, out=wide).tolist() == [[2, 3], [2, 3]]
    assert step(Tensor(x), out=tensor) is tensor
    assert tensor.tolist() == [2, 3]
    for bad in (np.zeros(3, "f"), np.zeros(2, int), (out, out), [0, 0]):
        with pytest.raises(kiln.InputError, match="out"):
            step(x, out=bad)
