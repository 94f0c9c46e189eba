import numpy as np
import pytest
from lang.references import defined

import tensorkiln as kiln
from tensorkiln import lang

# Each statement, what its error says, and what the error underlines.
REFUSED = [
    ("input(i)", "input can't be called", "input(i)"),
    ("print(x)", "printed whole", "print(x)"),
    ("a = [1, 2]", "lists", "[1, 2]"),
    ("a = sum(v for v in x)", "comprehensions", "(v for v in x)"),
    ("raise ValueError", "exceptions", "raise ValueError"),
    ("import os", "imports", "import os"),
    ("with x: pass", "`with`", "with x: pass"),
    ("global z", "`global`", "global z"),
    ("a = np.zeros(3)", "zeros can't be called", "np.zeros(3)"),
    ("a = np.ones(3)", "ones can't be called", "np.ones(3)"),
    ("a = 1 + nothing", "'nothing' is not defined", "nothing"),
    ("a = a + 1", "'a' has no value yet", "a"),
    ("x[0] = 'é' * i", "a number is needed here, not 'é'", "'é' * i"),
    ("a = x + 1", "not the array 'x'", "x + 1"),
    ("a = x == 0", "not the array 'x'", "x == 0"),
    ("a = x @ x", "`matmult`", "x @ x"),
    ("if x: pass", "neither true nor false", "x"),
    ("a = x[i / 2]", "an integer is needed", "x[i / 2]"),
    ("a = x[0, 1]", "1 axes, but 2", "x[0, 1]"),
    ("a = x[::2]", "step", "x[::2]"),
    ("x[:] = x", "a number is needed", "x[:] = x"),
    ("a = x.sum()", "no 'sum'", "x.sum"),
    ("a = x.shape[1]", "no item 1", "x.shape[1]"),
    ("a, b = x.shape", "1 values can't be unpacked into 2", "a, b = x.shape"),
    ("a = x[0] & 1", "not defined for float32", "x[0] & 1"),
    ("a = x if i else 0", "the array 'x' on one path, and 0 on another", "x if i else 0"),
    ("a = lang.shared(len(x), 'float32')", "constant", "lang.shared(len(x), 'float32')"),
    ("a = lang.shared(4, 'flaot')", "'flaot' is not a dtype", "lang.shared(4, 'flaot')"),
    ("a = lang.shared(4)", "arguments", "lang.shared(4)"),
    ("a = lang.local_id(3)", "axes are 0, 1 and 2", "lang.local_id(3)"),
    ("a = lang.sync()", "no attribute 'sync'", "lang.sync"),
    ("lang.atomic_or(x, 0, 1)", "needs integers", "lang.atomic_or(x, 0, 1)"),
    ("a = math.sqrt()", "arguments", "math.sqrt()"),
    ("assert x.ndim == 2", "false", "assert x.ndim == 2"),
    ("for a in range(0, 5, 0): pass", "step can't be 0", "range(0, 5, 0)"),
    ("return i", "can't return a value", "return i"),
    ("f(x)", "recursive", "f(x)"),
]


@pytest.mark.parametrize(("statement", "words", "marked"), REFUSED, ids=[x[0] for x in REFUSED])
def test_an_error_shows_the_line(statement, words, marked):
    function = defined(f"def f(x):\n    i = lang.global_id(0)\n    {statement}")
    with pytest.raises(kiln.UnsupportedError) as caught:
        lang.kernel(function)[1, 1](np.zeros(4, "f"))
    reason, place, line, carets = str(caught.value).splitlines()
    assert words in reason
    assert place == f"  {function.__code__.co_filename}:3, in f"
    assert (line.strip(), line[carets.index("^") : len(carets)]) == (statement, marked)


def test_an_error_in_a_device_function_shows_its_caller_too():
    @lang.device
    def halve(n):
        if n > 0:
            return n / 2
        return None

    @lang.device
    def outer(n):
        return halve(n) + 1

    with pytest.raises(kiln.UnsupportedError, match=r"(?s)None on another.*halve\(n\).*outer\(n\)"):
        lang.kernel(lambda n: outer(n)).compile(1, group=1)
    assert outer(4) == 3


def test_arrays_cannot_swap_in_a_loop():
    @lang.kernel
    def swap(a, b):
        for _ in range(len(a)):
            a[0] = b[0]
            a, b = b, a

    with pytest.raises(kiln.UnsupportedError, match="the array 'b' on one path"):
        swap.compile(np.zeros(1), np.zeros(1), group=1)


def test_shared_memory_is_limited_on_every_target():
    @lang.kernel
    def greedy():
        lang.shared((200, 200), "float32")[0, 0] = 1

    with pytest.raises(kiln.UnsupportedError, match="160000 bytes of shared memory"):
        greedy[1, 1]()


def test_a_function_without_a_file():
    with pytest.raises(kiln.UnsupportedError, match="source of lambda can't be found"):
        lang.kernel(eval("lambda: None"))[1, 1]()


def test_misuse_from_python():
    with pytest.raises(RuntimeError, match="inside a kernel"):
        lang.barrier()
    with pytest.raises(TypeError, match=r"Launch a kernel as lambda\["):
        lang.kernel(lambda: None)()
    with pytest.raises(TypeError, match="Only a Python function"):
        lang.vectorize(["float32(float32)"])
