import random

import numpy as np
import pytest
from harness import graph_of
from lang.references import defined, in_a_kernel, in_python

from tensorkiln import lang, ops
from tensorkiln.lang.custom_ops import Operand

X, Y = (a.ravel() for a in np.meshgrid(np.arange(-3, 9), np.arange(-2, 7)))
TABLE = np.array([[3, 1, 4], [1, 5, 9]])
SETTINGS = {"scale": 3}


def first_multiple(x, y):
    for i in range(1, 1000):
        if i * 7 % 11 == x % 11:
            return i + y
    return -1


def prime_or_factor(x, y):
    for i in range(2, x + y):
        if (x + y) % i == 0:
            break
    else:
        i = 0
    return i


def ranges_of_any_step(x, y):
    total = 0
    for i in range(x, 2 * y, y - 3 or 1):
        total = total * 3 + i
    for n, i in enumerate(reversed(range(y, x, 2)), 5):
        total += n * i
    return total


def a_loop_variable_can_be_assigned(x, y):
    total = 0
    for i in range(x):
        x, i = x - 1, i * y
        total += i + x
    return total


def an_integer_becomes_a_float(x, y):
    a = b = c = 0
    while x > 0:
        a, b, c, x = b, c, c + 0.5 * y, x - 1
    return a


def a_name_is_used_again_with_another_type(x, y):
    a = x / 4
    b = a + 1
    a = y % 3
    return b + TABLE[1, a] + (10, 20, 30)[a] + TABLE[x & 1][-1]


def leaves_nested_loops(x, y):
    count = 0
    while True:
        for j in range(y):
            count += 1
            if j == x:
                continue
            if count > 9:
                return count * j
        if y <= 1:
            return -5


def tuples_pass_through_branches_and_loops(x, y):
    pair = (0, 1)
    for _ in range(x):
        pair = (pair[1], sum(pair)) if y > 0 else pair[::-1]
    for a, b in zip(pair, (2, 0.5), strict=True):
        y += a * b
    return y


def local_arrays_sort(x, y):
    a = [0] * 5 if IS_PYTHON else lang.local(5, "int64")
    for i in range(len(a)):
        j, value = i, (x * i + y) % 7
        while j > 0 and a[j - 1] > value:
            a[j] = a[j - 1]
            j -= 1
        a[j] = value
    total = 0
    for value in a[1:-1]:
        total = 10 * total + value
    return total


def power(x, n=2, *, offset=0):
    return offset + 1 if n == 0 else x * power(x, n - 1)


def calls_with_defaults_and_recursion(x, y):
    settings = SETTINGS
    if x > y:
        settings = SETTINGS
    return power(x) + power(y, settings["scale"]) + power(*(x, 0), offset=y)


IS_PYTHON = False


@pytest.mark.parametrize(
    "function",
    [
        *(first_multiple, prime_or_factor, ranges_of_any_step, a_loop_variable_can_be_assigned),
        *(an_integer_becomes_a_float, a_name_is_used_again_with_another_type, leaves_nested_loops),
        *(tuples_pass_through_branches_and_loops, local_arrays_sort),
        calls_with_defaults_and_recursion,
    ],
)
def test_a_kernel_does_what_python_does(function, monkeypatch):
    actual = in_a_kernel(function, X, Y, float, "sim"), interpreted(function)
    monkeypatch.setitem(globals(), "IS_PYTHON", True)
    np.testing.assert_array_equal(actual, [in_python(function, X, Y)] * 2)


def interpreted(function):
    apply = lang.vectorize(function)
    described = {name: (X.dtype, len(X)) for name in "xy"}
    graph = graph_of(lambda x, y: apply(Operand(x), Operand(y))._node, **described)
    return ops.interpret(graph, {"x": X, "y": Y})["y"]


def random_function(seed):
    """Branches, loops and every way out of them. The total depends on the whole path."""
    rng = random.Random(seed)

    def value():
        return rng.choice(["x", "y", "a", "b", "t % 5", "(a + b) % 7", "x - a", "0", "1", "3"])

    def test():
        first = f"{value()} {rng.choice(['<', '==', '>=', '!='])} {value()}"
        return first if rng.random() < 0.7 else f"{first} {rng.choice(['and', 'or'])} {test()}"

    def block(depth, in_loop):
        lines = []
        for _ in range(rng.randint(1, 3)):
            kind = rng.choice(["set", "set", "if", "if", "for", "while"] if depth < 3 else ["set"])
            if kind == "set":
                lines += [f"{rng.choice('ab')} = {value()}", f"t = (t * 3 + {value()}) % 1009"]
                continue
            start = []
            if kind == "if":
                lines += [f"if {test()}:"]
            elif kind == "for":
                lines += [f"for {rng.choice('abi')} in range(min({value()}, 4)):"]
            else:
                lines += [f"n{depth} = 0", f"while n{depth} < 3 and ({test()}):"]
                start = [f"n{depth} += 1"]
            lines += ["    " + x for x in start + block(depth + 1, in_loop or kind != "if")]
            if rng.random() < 0.3:
                lines += ["else:", *("    " + x for x in block(depth + 1, in_loop))]
        if depth and rng.random() < 0.35:
            lines += [rng.choice(["return -t", *["break", "continue"] * in_loop])]
        return lines

    body = ["a, b, t = 1, y, 0", *block(0, False), *block(0, False), "return t + 2000 * (a - b)"]
    return "def f(x, y):\n" + "".join(f"    {line}\n" for line in body)


@pytest.mark.parametrize("seed", range(12))
def test_random_control_flow(seed):
    function = defined(source := random_function(seed))
    expected = in_python(function, X, Y)
    np.testing.assert_array_equal(in_a_kernel(function, X, Y, int), expected, err_msg=source)
    np.testing.assert_array_equal(interpreted(function), expected, err_msg=source)


def test_an_untaken_side_never_runs():
    @lang.kernel
    def guarded(x, out):
        i = lang.global_id(0)
        out[i] = (i < len(x) and x[i] > 0) + (x[i - 1] if 0 < i <= len(x) else 9)

    guarded[1, 5](np.array([1, 0, 3]), out := np.zeros(5, int), target="sim")
    assert out.tolist() == [10, 1, 1, 3, 9]
