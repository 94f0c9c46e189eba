"""Each scalar function's native code means what the interpreter says, above all at the edges."""

from functools import partial

import lanewise
import numpy as np
import pytest
from lanewise import assert_identical, combinations

from tensorkiln import dtypes, ops
from tensorkiln.backends.kernels.scalar_functions import SCALARS
from tensorkiln.errors import ModelError

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

DTYPES = sorted(dtypes.NATIVE, key=str)
UNARY = {"neg", "absolute", "floor", "ceil", "rint", "sqrt", "bit_not"}
# The math library's own tests hold these to tighter bounds.
APPROXIMATE = {"exp", "expm1", "log", "log1p", "sin", "cos", "atan", "tanh", "erf"}
MOST_ULPS = 8

each_width = pytest.mark.parametrize("lanes", [1, 8])
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def edge_values(dtype):
    if dtype == dtypes.bool_:
        return np.array([False, True])
    if dtypes.is_float(dtype):
        info = np.finfo(dtype)
        extremes = [info.smallest_subnormal, info.max, np.inf, np.nan]
        positive = np.array([0, 0.3, 0.5, 1, 1.5, 2, 2.5, 3, 7, 100.7, 1e10, *extremes], dtype)
        return np.concatenate([positive, -positive])
    info = np.iinfo(dtype)
    small = [0, 1, 2, 3, 7, 100, info.bits - 1, info.bits, info.bits + 1]
    values = [*small, *(-x for x in small), info.min, info.min + 1, info.max - 1, info.max]
    return np.array(sorted({x for x in values if x >= info.min}), dtype)


def integer_limits(dtype):
    """The numbers of `dtype` at and beside the ends of each integer dtype."""
    ends = np.array([sign * 2.0**k for k in (7, 8, 15, 16, 31, 32, 63, 64) for sign in (1, -1)])
    if dtypes.is_float(dtype):
        ends = ends.astype(dtype)
        return np.concatenate([ends, ends - 1, ends + 1, ends - 0.5, np.nextafter(ends, 0)])
    near = [int(end) + step for end in ends for step in (-1, 0, 1)]
    return np.array([x for x in near if dtypes.lowest(dtype) <= x <= dtypes.highest(dtype)], dtype)


def arity(name):
    return 1 if name in UNARY | APPROXIMATE else 2


def accepts(name, dtype):
    try:
        ops.SCALAR_OPS[name](*[ops.constant(np.ones(1), dtype)] * arity(name))
    except ModelError:
        return False
    return True


CASES = [
    (name, dtype)
    for name in sorted(SCALARS.keys() - {"where", "cast", "bitcast", "copy"})
    for dtype in DTYPES
    if accepts(name, dtype)
]
BINARY_CASES = [(name, dtype) for name, dtype in CASES if arity(name) == 2]


def assert_means_the_same(name, actual, operands):
    expected = ops.SCALAR_OPS[name].evaluate(*operands)
    if dtypes.is_float(expected.dtype) and name in {*APPROXIMATE, "power"}:
        info = np.finfo(expected.dtype)
        np.testing.assert_allclose(actual, expected, rtol=MOST_ULPS * info.eps / 2, strict=True)
    elif name in ("maximum", "minimum"):  # which of two zeros NumPy gives depends on the machine
        np.testing.assert_array_equal(actual, expected, strict=True)
    else:
        assert_identical(actual, expected)


def test_every_operator_has_native_code():
    assert SCALARS.keys() >= ops.SCALAR_OPS.keys()


@each_width
@pytest.mark.parametrize(("name", "dtype"), CASES, ids=str)
def test_matches_the_interpreter(name, dtype, lanes):
    operands = combinations(*[edge_values(dtype)] * arity(name))
    assert_means_the_same(name, lanewise.run(SCALARS[name], *operands, lanes=lanes), operands)


@pytest.mark.parametrize("lanes", [(1, 4), (4, 1)], ids=str)
@pytest.mark.parametrize(
    ("name", "dtype"), [case for case in BINARY_CASES if case[1].itemsize == 4], ids=str
)
def test_a_scalar_pairs_with_a_vector(name, dtype, lanes):
    values = edge_values(dtype)
    steady, varying = combinations(values, np.resize(values, 4 * len(values)))
    operands = (steady, varying) if lanes[0] == 1 else (varying, steady)
    assert_means_the_same(name, lanewise.run(SCALARS[name], *operands, lanes=lanes), operands)


@pytest.mark.parametrize("number", [0, np.nan])
@pytest.mark.parametrize("name", ["maximum", "minimum"])
@pytest.mark.parametrize("step", [1, -1], ids=["first", "second"])
def test_an_extreme_with_a_constant_keeps_nan(name, number, step):
    def with_constant(x):
        return SCALARS[name](*[x.builder.constant(number, x.dtype), x][::step])

    x = edge_values(dtypes.float32)
    assert_means_the_same(name, lanewise.run(with_constant, x), [x, np.full_like(x, number)])


@each_dtype
@pytest.mark.parametrize("lanes", [(1, 1, 1), (4, 4, 4), (4, 1, 1)], ids=str)
def test_where_picks_by_its_condition(dtype, lanes):
    a, b, condition = combinations(*[edge_values(dtype)] * 2, [False, True, True, False])
    actual = lanewise.run(SCALARS["where"], condition, a, b, lanes=lanes)
    assert_means_the_same("where", actual, [condition, a, b])


@each_dtype
def test_copy_changes_nothing(dtype):
    assert_identical(lanewise.run(SCALARS["copy"], edge_values(dtype)), edge_values(dtype))


@each_width
@each_dtype
@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_cast_matches_the_interpreter(source, dtype, lanes):
    x = np.concatenate([edge_values(source), integer_limits(source)])
    actual = lanewise.run(partial(SCALARS["cast"], dtype=dtype), x, lanes=lanes)
    assert_identical(actual, ops.SCALAR_OPS["cast"].evaluate(x, dtype=dtype))
