import pytest

from tensorkiln import dtypes
from tensorkiln.signature import Port, with_forced_sizes
from tensorkiln.symbolic import Condition, Symbol

a, b = Symbol("a"), Symbol("b")


@pytest.mark.parametrize(
    ("requirements", "shape"),
    [
        ([(4 * a, "==", 64)], (16, b)),
        ([(b, "==", a + 1), (16, "==", a)], (16, 17)),
        ([(a, "==", b)], (a, b)),
        ([(a * b, "==", 16 * b)], (a, b)),  # `b` may be 0
        ([(a // 2, "==", 8)], (a, b)),
        ([(a, "broadcasts to", 16), (b, "<=", 16)], (a, b)),
        ([(2 * a, "==", 7), (b + 1, "==", 0)], (a, b)),
    ],
)
def test_a_size_is_forced_only_if_it_can_have_just_one_value(requirements, shape):
    conditions = [Condition(*each, "a test") for each in requirements]
    [port] = with_forced_sizes([Port("x", dtypes.float32, (a, b))], conditions)
    assert port.shape == shape
