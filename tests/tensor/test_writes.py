import gc
import operator

import numpy as np
import pytest

import tensorkiln as kiln
from tensorkiln import Tensor, dtypes

OPERATORS = "add sub mul floordiv mod pow and or xor lshift rshift truediv matmul"


def address(tensor):
    return tensor.realize()._place.array().ctypes.data


def test_a_sum_taken_before_a_write_sees_the_old_values():
    t = Tensor([1, 2, 3]).realize()
    before = t.sum()
    t[0] = 10
    assert (t.tolist(), before.item()) == ([10, 2, 3], 6)


def test_two_assignments_from_each_others_targets_see_the_old_values():
    a, b = Tensor([1, 2]), Tensor([10, 20])
    new_a, new_b = a + b, a * b
    a.assign(new_a)
    b.assign(new_b).realize(a)
    assert (a.tolist(), b.tolist()) == ([11, 22], [10, 40])


def test_an_element_is_a_copy_that_can_still_be_assigned_through():
    t = Tensor([1, 2, 3])
    t[0], t[1] = t[1], t[0]
    t[2].assign(7)
    assert t.tolist() == [2, 1, 7]


def test_an_overlapping_source_is_read_first():
    t = Tensor.arange(100).realize()
    t[1:] = t[:-1]
    t.assign(t.flip(0))
    assert t.tolist() == [*range(98, -1, -1), 0]


def test_the_last_write_wins_among_many():
    indices = np.random.default_rng(0).integers(0, 50, 200_000)
    t, expected = Tensor.zeros(50, dtype="int"), np.zeros(50, np.int32)
    t[Tensor(indices)], expected[indices] = Tensor.arange(len(indices)), np.arange(len(indices))
    np.testing.assert_array_equal(t.numpy(), expected)


@pytest.mark.parametrize("name", OPERATORS.split())
@pytest.mark.parametrize("key", [np.s_[1:], [2, 0]])
def test_every_in_place_operator_works_on_an_indexed_target(name, key, interpreted):
    dtype = np.float32 if name == "truediv" else np.int32
    array, other = np.arange(-2, 4, dtype=dtype).reshape(3, 2), np.array([[2, 3], [1, 2]], dtype)
    t, function = Tensor(array), getattr(operator, f"i{name}")
    t[key], array[key] = function(t[key], Tensor(other)), function(array[key], other)
    np.testing.assert_array_equal(t.numpy(), array, strict=True)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint32", "int64"])
def test_a_bitcast_writes_through(dtype):
    array = np.arange(8, dtype=np.float32).reshape(2, 4)
    t = Tensor(array)
    t[1].bitcast(dtype)[::-2] += 5
    array[1].view(dtype)[::-2] += 5
    np.testing.assert_array_equal(t.numpy(), array)


@pytest.mark.parametrize("make", ["zeros", "ones", "empty", "invalids", "rand", "randn", "arange"])
def test_every_constructor_gives_a_writable_tensor(make, interpreted):
    t = getattr(Tensor, make)(70_000)
    t[1:] = 3
    assert t[1:3].tolist() == [3, 3]


def test_a_scalar_takes_the_targets_dtype_and_a_tensor_must_have_it():
    t = Tensor([0, 0])
    t[0] = 2.7
    for write in (t.assign, lambda x: t.__setitem__(1, x), t.__iadd__):
        with pytest.raises(RuntimeError, match="float32") as caught:
            write(Tensor(1.0))
        assert isinstance(caught.value, kiln.KilnError)
    assert (t.dtype, t.tolist()) == (dtypes.int, [2, 0])


@pytest.mark.parametrize(
    ("key", "value"),
    [
        (2, 0),
        ((0, -4), 0),
        ((0, 0, 0), 0),
        ((..., ...), 0),
        (1.0, 0),
        ("a", 0),
        ([0, 2], 0),
        (([0, 1], [0, 1, 2]), 0),
        (np.array([True, False, True]), 0),
        (np.array([0.0]), 0),
        (np.s_[::0], 0),
        (np.s_[1.5:], 0),
        (0, np.ones(2, np.int32)),
        ([0, 1], np.ones((3, 3), np.int32)),
        (np.eye(2, 3, dtype=bool), np.ones(3, np.int32)),
        (0, 1 << 40),
    ],
)
def test_bad_input_raises_what_numpy_raises_and_changes_nothing(key, value, interpreted):
    array = np.arange(6, dtype=np.int32).reshape(2, 3)
    t = Tensor(array)
    with pytest.raises(Exception) as theirs:
        array[key] = value
    with pytest.raises(theirs.type):
        t[Tensor(key) if isinstance(key, np.ndarray) else key] = value
    np.testing.assert_array_equal(t.numpy(), array)


def test_a_broadcast_view_is_read_only():
    view = Tensor([1, 2]).expand(3, 2)
    for write in (view.assign, view[0].assign, view.__iadd__, lambda x: view.__setitem__(0, x)):
        with pytest.raises(ValueError, match="read-only"):
            write(1)


@pytest.mark.parametrize("columns", [(), (slice(1, 3),)])
def test_a_bad_lazy_index_fails_when_it_is_realized_and_only_that_write_is_lost(columns):
    t = Tensor.zeros(3, 4, dtype="int")
    t[0] = 1
    t[(Tensor([0, 2]) + 1, *columns)] = 5
    t[2] = 2
    with pytest.raises(IndexError, match="3"):
        t.realize()
    assert t.tolist() == [[1] * 4, [0] * 4, [2] * 4]


def test_assigning_what_a_bad_index_read_leaves_the_target_unchanged():
    t = Tensor([1, 2])
    bad = Tensor([3, 4])[Tensor([0, 1]) + 1]
    t[0] = 5
    t[1] = 6
    t.assign(bad)
    with pytest.raises(IndexError):
        t.realize()
    assert t.tolist() == [5, 6]


def test_writes_are_in_place_unless_the_old_values_are_needed():
    t = Tensor.zeros(300, 300)
    start = address(t)
    element = t[0, 0]
    t[3] = 1
    t[4] += t[3]
    t[[1, 2], [5, 6]] = 2
    t *= 2
    assert (t.sum().item(), address(t), element.item()) == (1208, start, 0)
    reader = t + 1
    t[0] = 1
    assert address(t) != start
    assert reader[0, 0].item() == 1


@pytest.mark.parametrize("reads", [False, True])
def test_a_loop_of_writes_compiles_a_few_graphs(reads, interpreted, compiles):
    t, array = Tensor.zeros(200, 2), np.zeros((200, 2), np.float32)
    for i, kind in enumerate(np.random.default_rng(0).integers(0, 4, 200)):
        for x in (t, array):
            if kind == 0:
                x[i] = i
            elif kind == 1:
                x[i, 0] += x[i - 1, 1]
            elif kind == 2:
                x[:i] += 1
            else:
                x[list(range(0, i, 3)), 1] = i
        assert not reads or t.sum().item() == array.sum()
    np.testing.assert_array_equal(t.numpy(), array)
    assert len(compiles) < 25


def test_masks_of_any_count_compile_a_few_graphs(interpreted, compiles):
    t = Tensor.arange(40).realize()
    for n in range(40):
        assert t[t < n].tolist() == list(range(n))
    assert len(compiles) < 12


def test_a_long_chain_compiles_a_few_graphs(interpreted, compiles):
    t = Tensor([0])
    for i in range(2000):
        t = t + i
    assert (t.item(), len(compiles)) == (1999000, 2)


def test_nothing_piles_up_while_results_are_read(interpreted):
    def count_after(steps):
        nonlocal x
        for _ in range(steps):
            x = x * 1.5 - 1
            x.sum().item()
        return sum(type(thing) is type(x._read()) for thing in gc.get_objects())

    x = Tensor([2.0])
    gc.collect()
    assert count_after(5) == count_after(30)


def test_strict_writes_names_a_tensor_that_needs_the_old_values(interpreted):
    t = Tensor([1, 2, 3])
    doubled = t[1:] * 2
    with kiln.strict_writes():
        with pytest.raises(RuntimeError, match="'doubled'"):
            t[0] = 5
        with pytest.raises(RuntimeError, match="'doubled'"):
            t[:2] += 1
        assert doubled.tolist() == [4, 6]
        view = t[:2]
        t[0] += 1
        t[1:] += 1
        t[[0, 2]] *= 2
        t[1:] = t[:2] + 1
    assert (t.tolist(), view.tolist()) == ([4, 5, 4], [4, 5])


def test_strict_writes_counts_an_index_only_if_it_has_a_name(interpreted):
    t = Tensor([1, 2, 3])
    with kiln.strict_writes():
        t[t > 2] = 4
        small = t < 2
        with pytest.raises(RuntimeError, match="'small'"):
            t[small] = 5
        t[small.realize()] = 5
    assert t.tolist() == [5, 2, 4]


def test_a_live_value_from_its_own_target_keeps_its_history_and_needs_no_copy():
    t = Tensor(np.arange(8, dtype=np.float32).reshape(4, 2))
    memory = t._place.array()
    row = t[1] * t[2]
    t[1] = row
    assert t.tolist() == memory.tolist() == [[0, 1], [8, 15], [4, 5], [6, 7]]
    row.sum().backward()
    assert t.grad.tolist() == [[0, 0], [4, 5], [2, 3], [0, 0]]


def test_an_element_of_integers_takes_fractions_as_in_numpy(interpreted):
    t, array = Tensor([7, -7, 3]), np.array([7, -7, 3])
    for x in (t, array):
        x[0] /= 2
        x[1] += 1.5
        element = x[2]
        element /= 2
        assert element.item() == 1.5
    assert t.tolist() == array.tolist() == [3, -5, 3]
    with pytest.raises(TypeError):
        t[0].div_(2)


def test_in_place_methods_of_an_element_reach_its_tensor(interpreted):
    t = Tensor([1, 2, 3])
    t[0].add_(4).mul_(2)
    element = t[1]
    element += 1
    assert (t.tolist(), f"{element:02d}") == ([10, 2, 3], "03")


def test_strict_writes_refuses_an_unrealized_result_with_a_live_view(interpreted):
    result = Tensor([1, 2, 3]) + 1
    with kiln.strict_writes():
        result[1:] += 1
        alias = result.detach()
        with pytest.raises(RuntimeError, match="'alias'"):
            result[0] = 0
        result.realize()[0] = 0
    assert alias.tolist() == [0, 4, 5]


def test_arrays_are_copied_in_and_out():
    array = np.zeros(2)
    t = Tensor(array)
    array[0] = t.numpy()[1] = 1
    assert t.tolist() == [0, 0]


@pytest.mark.parametrize("step", [1, -2])
def test_dlpack_shares_memory_both_ways_at_once(step):
    array = np.zeros(6, np.float32)[::step]
    t = Tensor.from_dlpack(array)
    before = t.sum()
    array[0] = 1
    t[1] += 2
    t += 1
    kiln.jit(lambda x: x.__setitem__(2, 9))(t)
    assert array[:3].tolist() == t[:3].tolist() == [2, 3, 9]
    assert before.item() == 0


def test_exported_memory_is_shared_from_then_on():
    t = Tensor([1.0, 2.0, 3.0])
    before = t * 2
    array = np.from_dlpack(t[1:])
    t[2] = 7
    assert array.tolist() == [2, 7]
    assert before.tolist() == [2, 4, 6]
