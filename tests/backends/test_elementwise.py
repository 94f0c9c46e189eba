import itertools

import numpy as np
import pytest
from harness import (
    EDGE_SIZES,
    SCHEDULES,
    assert_matches_at,
    assert_matches_interpreter,
    build,
    random,
    weight,
)

from tensorkiln import InputError, ops
from tensorkiln.dtypes import bool_, float32, float64, int8, int32, int64, uint8, uint64


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_mixed_widths_at_every_length(schedule):
    def mixed(x, small, flag):
        return ops.where(flag, ops.cast(x, float64), ops.cast(small, float64)), ops.less(x, 0)

    model = build(mixed, SCHEDULES[schedule], x=("n",), small=(int8, "n"), flag=(bool_, "n"))
    assert_matches_at(model, n=[*EDGE_SIZES, 31, 32, 33, 8191, 8193, 100_003])


def test_scalars():
    assert_matches_at(build(lambda x, y: x * y + 1, x=(), y=()))


def test_a_symbolic_size_of_one_broadcasts():
    model = build(lambda x, y: x - y, x=("a", "b"), y=("c", "d"))
    for (a, c), (b, d) in itertools.product([(1, 1), (1, 9), (9, 1), (9, 9), (0, 1)], repeat=2):
        assert_matches_at(model, a=[a], b=[b], c=[c], d=[d])


def test_a_symbolic_size_of_one_broadcasts_against_a_total():
    model = build(lambda x, y: y - ops.reduce(x, "add", [1]), x=("a", 9), y=("b", 9))
    assert_matches_at(model, a=[1, 5], b=[5])
    assert_matches_at(model, a=[5], b=[1])


def test_every_transpose():
    def transposes(x):
        return [ops.transpose(x, order) for order in itertools.permutations(range(3))]

    assert_matches_at(build(transposes, x=("a", 3, "c")), a=[0, 1, 9], c=[1, 8, 17])


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slices(step):
    def cut(x):
        size = x.shape[1]
        count = (size - 2) // abs(step) + 1
        return ops.narrow(x, 1, 1 if step > 0 else size - 2, count, step)

    assert_matches_at(build(cut, x=(3, "n")), n=EDGE_SIZES[2:])


def test_padding():
    def padded(x):
        n = x.shape[1]
        return ops.pad(ops.exp(x), [(1, 0), (3, 9)], -2.5), ops.pad(x, [(0, 2), (n, n % 3)])

    assert_matches_at(build(padded, x=("rows", "n")), rows=[0, 2], n=EDGE_SIZES)


@pytest.mark.parametrize("axis", [0, 1])
def test_joining_pieces_that_may_be_empty(axis):
    def joined(x, y):
        return ops.concat([x, weight(*ops.with_size((9, 9), axis, 2)), -y, x], axis)

    model = build(joined, **{x: ops.with_size((9, 9), axis, n) for x, n in ("xa", "yb")})
    assert_matches_at(model, a=[0, 1, 7, 8, 17], b=[0, 1, 9])


def test_joining_many_pieces():
    model = build(lambda x: ops.concat([x + n for n in range(40)], 1), x=(2, "n"))
    assert_matches_at(model, n=[0, 1, 9])


def test_sizes_and_positions_as_data():
    def counted(x):
        return ops.dims([x.shape[0], 7, x.size]), x + ops.cast(ops.positions(x.shape, 0), float32)

    assert_matches_at(build(counted, x=("n", 3)), n=[0, 1, 17])


@pytest.mark.parametrize("dtype", [int64, int32, int8, uint8, uint64], ids=str)
def test_gathering_along_each_axis(dtype):
    def both(table, ids):
        return ops.gather(table, [ids], 0), ops.gather(table, [ids], 1)

    assert_matches_at(build(both, table=(10, 11), ids=(dtype, 2, "n")), n=EDGE_SIZES)


def test_gathering_with_several_indices():
    model = build(
        lambda x, i, j: ops.gather(x, [i, j], 1),
        x=(2, 10, 10, "c"),
        i=(int64, "n", 1),
        j=(int32, 3),
    )
    assert_matches_at(model, n=[0, 1, 9], c=[0, 1, 17])


def test_masked_lanes_are_not_indices():
    """A lane past the end reads index 0, which here would turn into a bad one."""

    def shifted(table, ids):
        return ops.pad(ops.gather(table, [ids - 100]), [(3, 2)])

    model = build(shifted, table=(10,), ids=(int64, "n"))
    for n in EDGE_SIZES:
        assert_matches_interpreter(model, table=random(10), ids=random(n, dtype=int64) + 100)


@pytest.mark.parametrize(
    ("dtype", "bad"),
    [(int64, 10), (int64, -11), (int64, -(2**63)), (int64, 2**63 - 1), (uint64, 2**64 - 1)],
)
def test_a_bad_index_is_found_in_any_lane(dtype, bad):
    model = build(lambda table, ids: ops.gather(table, [ids]), table=(10,), ids=(dtype, 19))
    for lane in range(19):
        ids = np.zeros(19, dtype)
        ids[lane] = bad
        with pytest.raises(InputError, match="out of range"):
            model.run(table=random(10), ids=ids)


@pytest.mark.parametrize("schedule", ["sse", "avx512"])
@pytest.mark.parametrize(("dtype", "times"), [(float32, 2), (float32, 3), (bool_, 4)])
def test_each_element_may_be_repeated(schedule, dtype, times):
    def repeated(x):
        rows, n = x.shape
        stretched = ops.broadcast_to(ops.unsqueeze(x, [2]), (rows, n, times))
        return ops.reshape(stretched, (rows, n * times))

    model = build(repeated, SCHEDULES[schedule], x=(dtype, 3, "n"))
    assert_matches_at(model, n=[*EDGE_SIZES, 32, 64])


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("dtype", [float32, int64, uint8], ids=str)
def test_a_transpose_goes_by_squares(schedule, dtype):
    model = build(
        lambda x: ops.transpose(x + x, (2, 1, 0)), SCHEDULES[schedule], x=(dtype, "m", 3, "n")
    )
    assert "masked.gather" not in model.executable.llvm_ir()
    assert_matches_at(model, m=[0, 1, 16, 67], n=[1, 5, 32, 131])


@pytest.mark.parametrize("count", [2, 3, 4])
def test_a_short_axis_is_interleaved_and_taken_apart(count):
    def both(planes, pixels):
        merged = ops.reshape(ops.swap_last(planes), (planes.size,))
        return merged, ops.swap_last(pixels) + 1, ops.reduce(pixels, "add", [1])

    assert_matches_at(build(both, planes=(count, "n"), pixels=("n", count)), n=[1, 16, 32, 101])


def test_rows_are_swept_between_their_seams():
    def joined(x):
        pieces = [ops.narrow(x, 1, 5, 3), x, ops.flip(x, 1) * 2]
        return ops.pad(x, [(1, 0), (2, 19)], 7), ops.concat(pieces, 1)

    assert_matches_at(build(joined, x=("n", 45)), n=[0, 3])
