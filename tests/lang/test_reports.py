"""`print` and `assert`."""

import numpy as np
import pytest

import tensorkiln as kiln
from tensorkiln import Tensor, jit, lang


@lang.kernel
def pick(table, picks, out):
    i = lang.global_id(0)
    print("thread", i, (picks[i], i > 0), f"{table[0]:.2f}", table[1])
    assert picks[i] < len(table), f"there is no item {picks[i]}"
    out[i] = table[picks[i]]


TABLE = np.float32([0.5, 0.1])
LINES = "thread 0 (1, False) 0.50 0.1\nthread 1 (0, True) 0.50 0.1\n"


@pytest.mark.parametrize("target", ["cpu", "sim"])
def test_threads_print_in_order_and_stop_at_a_false_assertion(target, capsys):
    out = np.zeros(2, np.float32)
    pick[2, 1](TABLE, np.int8([1, 0]), out, target=target)
    assert (capsys.readouterr().out, out.tolist()) == (LINES, TABLE[::-1].tolist())
    with pytest.raises(AssertionError, match=r"(?s)no item 9.*test_reports.py:14.*group 1"):
        pick[2, 1](TABLE, np.int8([0, 9]), out, target=target)


def test_they_work_in_a_saved_graph(capsys, tmp_path):
    def picked(picks):
        out = Tensor.zeros(2)
        pick[2, 1](Tensor(TABLE), picks, out)
        return out

    kiln.save(kiln.trace(picked, {"picks": np.int8([0, 0])}), tmp_path / "pick.kiln")
    kiln.compile(kiln.load(tmp_path / "pick.kiln")).run({"picks": np.int8([1, 0])})
    assert capsys.readouterr().out == LINES
    with pytest.raises(AssertionError, match="no item 7"):
        jit(picked)(Tensor(np.int8([7, 0])))


def test_too_much_printing_is_cut_short_and_says_so(capsys):
    @lang.kernel
    def chatter(count):
        for n in range(count):
            print(n)

    chatter[1, 1](100_000)
    lines = capsys.readouterr().out.splitlines()
    assert lines[:-1] == list(map(str, range(len(lines) - 1)))
    assert "more than" in lines[-1]


def test_an_assertion_in_a_loop_of_a_vectorized_function():
    @lang.vectorize
    def halved(x, times):
        for _ in range(times):
            assert x % 2 == 0
            x //= 2
        return x

    assert halved(np.array([8, 12]), 2).tolist() == [2, 3]
    with pytest.raises(AssertionError):
        halved(np.array([8, 12]), 3)
