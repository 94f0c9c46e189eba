import native
import pytest

from tensorkiln import dtypes
from tensorkiln.loops import Builder


@pytest.fixture
def b():
    return Builder("f")


@pytest.mark.parametrize(("start", "step"), [(0, 1), (2, 3), (5, 8)])
def test_a_loop_visits_what_pythons_range_does(b, start, step):
    total = b.variable(b.constant(0, dtypes.int64))
    with b.range(b.size_parameter("stop"), start=start, step=step) as i:
        total.set(total.get() + i)
    b.return_(total.get())
    function = native.build(b.function)
    for stop in range(20):
        assert function(stop) == sum(range(start, stop, step))


def test_branches_work_inside_a_repeat(b):
    x, steps = b.variable(b.parameter("x")), b.variable(b.constant(0, dtypes.int64))
    with b.repeat():
        b.break_if(x.get().equals(1))
        with b.when((x.get() & 1).equals(0)):
            x.set(x.get() >> 1)
        with b.otherwise():
            x.set(3 * x.get() + 1)
        steps.set(steps.get() + 1)
    b.return_(steps.get())
    collatz_steps = native.build(b.function)
    assert [collatz_steps(x) for x in (1, 6, 27)] == [0, 8, 111]


@pytest.mark.parametrize("condition", [False, True])
def test_a_constant_condition_takes_one_branch(b, condition):
    with b.when(condition):
        b.return_(1)
    with b.otherwise():
        b.return_(0)
    assert native.build(b.function)() == condition


def test_a_function_is_called_by_name_or_by_address(b):
    double = Builder("double")
    double.return_(double.parameter("x") * 2)
    once = b.call(double.function, b.parameter("x"))
    b.return_(b.call(b.address_of(double.function), once))
    assert native.build(b.function)(5) == 20
