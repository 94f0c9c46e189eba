import pytest

from tensorkiln import dtypes
from tensorkiln.loops import Builder, For, If, Value, ValueType, pointer_to, reachable

FLOAT = ValueType(dtypes.float32)


@pytest.fixture
def b():
    return Builder("f")


def ops_in(block):
    return [x.op if isinstance(x, Value) else type(x) for x in block]


def test_equal_pure_values_are_made_once(b):
    x = b.parameter("x", FLOAT)
    assert x * x + 1 is x * x + 1
    assert ops_in(b.function.body) == ["mul", "add"]


def test_loads_are_never_shared(b):
    data = b.parameter("data", pointer_to(dtypes.float32))
    assert b.load(data) is not b.load(data)


def test_the_two_zeros_are_different_constants(b):
    assert b.constant(0.0, dtypes.float32) is not b.constant(-0.0, dtypes.float32)


def test_integer_constants_wrap(b):
    assert b.constant(-1, dtypes.uint8).detail == 255
    assert b.constant(128, dtypes.int8).detail == -128


def test_a_value_is_hoisted_as_far_as_its_operands_allow(b):
    x, n = b.parameter("x"), b.size_parameter("n")
    with b.range(n) as i, b.range(n) as j:
        _ = (x * x - b.index(i)) ^ b.index(j)
    outer = b.function.body[-1]
    assert ops_in(b.function.body) == ["mul", For]
    assert ops_in(outer.body) == ["sub", For]
    assert ops_in(outer.body[-1].body) == ["xor"]


def test_the_outer_part_of_an_address_leaves_the_inner_loop(b):
    data, n = b.parameter("data", pointer_to(dtypes.float32)), b.size_parameter("n")
    with b.range(n) as row, b.range(n) as column:
        b.store(data, row * n + column, 0)
    assert ops_in(b.function.body[-1].body[-1].body) == ["offset", "store"]


def test_an_effect_stays_in_its_branch(b):
    data = b.parameter("data", pointer_to(dtypes.int64))
    with b.when(b.parameter("x") > 0):
        _ = b.load(data) + 1
    assert ops_in(b.function.body) == ["lt", If]
    assert ops_in(b.function.body[-1].body) == ["load", "add"]


def test_a_loop_of_one_trip_disappears(b):
    with b.range(8, start=3, step=5) as i:
        assert i == 3
    assert b.function.body == []


def test_a_comparison_that_can_be_proved_is_a_constant(b):
    n = b.size_parameter("n")
    with b.range(n) as i:
        assert b.below(i, n).detail is True
        assert b.below(n, i).detail is False
        assert b.below(i + 1, n).op == "lt"


def test_numbers_and_scalars_take_the_type_of_a_vector(b):
    vector = b.parameter("v", ValueType(dtypes.float32, 8))
    assert b.fma(b.parameter("x", FLOAT), vector, 1).type == vector.type


def test_a_value_has_no_truth(b):
    with pytest.raises(TypeError, match="use `when` or `select`"):
        bool(b.parameter("x") > 0)


@pytest.mark.parametrize(
    ("index", "op", "lanes"),
    [
        pytest.param(lambda i: i + 3, "load", 8, id="contiguous"),
        pytest.param(lambda i: i % 64, "load", 8, id="within one row"),
        pytest.param(lambda i: 3 * (i // 3) + i % 3, "load", 8, id="split and joined"),
        pytest.param(lambda i: i // 64, "load", 1, id="uniform"),
        pytest.param(lambda i: 2 * i, "shuffle", 8, id="a short stride"),
        pytest.param(lambda i: 5 * i, "gather", 8, id="strided"),
        pytest.param(lambda i: i % 5, "gather", 8, id="scattered"),
    ],
)
def test_an_index_decides_the_kind_of_access(b, index, op, lanes):
    data = b.parameter("data", pointer_to(dtypes.float32))
    with b.range(b.size_parameter("n"), step=8) as start:
        loaded = b.load(data, index(b.lanes(start, 8)))
    assert (loaded.op, loaded.lanes) == (op, lanes)


def test_reachable_follows_calls_and_addresses(b):
    middle, leaf = Builder("middle"), Builder("leaf")
    middle.address_of(leaf.function)
    b.call(middle.function)
    b.call(middle.function)
    assert [function.name for function in reachable([b.function])] == ["f", "middle", "leaf"]


def test_lanes_that_repeat_neighbours_are_loaded_together(b):
    x, i = b.parameter("x", pointer_to(dtypes.float32)), b.size_parameter("i")
    doubled = b.load(x, b.lanes(8 * i, 8) // 2)
    assert (doubled.op, doubled.detail) == ("shuffle", (0, 0, 1, 1, 2, 2, 3, 3))
    assert doubled.operands[0].lanes == 4
    assert b.load(x, b.lanes(i, 8) // 2).op == "gather"  # the pattern depends on `i`
