import pytest

from tensorkiln import dtypes
from tensorkiln.loops import Builder, ValueType, pointer_to, verify


@pytest.fixture
def b():
    return Builder("faulty")


@pytest.fixture
def x(b):
    return b.parameter("x", ValueType(dtypes.float32))


@pytest.fixture
def data(b):
    return b.parameter("data", pointer_to(dtypes.float32))


def assert_rejected(b, fault):
    with pytest.raises(AssertionError, match="invalid loops in faulty") as error:
        verify(b.function)
    assert fault in str(error.value)


def test_a_sound_function_passes(b, x, data):
    with b.range(b.size_parameter("n")) as i, b.when(x > 0):
        b.store(data, i, b.load(data, i) * x)
    verify(b.function)


def test_operands_must_have_one_dtype(b, x):
    _ = x + b.parameter("n")
    assert_rejected(b, "add(float32, int64)")


def test_vectors_must_have_one_width(b):
    narrow, wide = (b.parameter("v", ValueType(dtypes.float32, lanes)) for lanes in (4, 8))
    _ = narrow + wide
    assert_rejected(b, "splat(float32x4)")


def test_a_bitcast_must_keep_the_width(b, x):
    b.bitcast(x, dtypes.int64)
    assert_rejected(b, "bitcast(float32) -> int64")


def test_a_store_must_match_its_pointer(b, data):
    b.store(data, 0, b.parameter("n"))
    assert_rejected(b, "store(int64, float32*)")


def test_a_variable_keeps_its_type(b, x):
    b.variable(x).set(b.parameter("n"))
    assert_rejected(b, "set(float32, int64)")


def test_a_selection_needs_a_mask(b, x):
    b.select(x, x, x)
    assert_rejected(b, "select(float32, float32, float32)")


def test_a_branch_needs_one_bool(b, x):
    with b.when(b.splat(x, 8) > 0):
        b.return_()
    assert_rejected(b, "a condition is no bool")


def test_a_call_must_match_the_parameters(b, x):
    callee = Builder("callee")
    callee.parameter("n")
    b.call(callee.function, x)
    assert_rejected(b, "call(float32)")


def test_a_value_cannot_leave_its_block(b, x, data):
    with b.when(x > 0):
        inner = b.load(data)
    b.store(data, 0, inner)
    assert_rejected(b, "a load is used outside its block")


def test_a_break_needs_a_repeat(b, x):
    b.break_if(x > 0)
    assert_rejected(b, "a break is outside any repeat")
