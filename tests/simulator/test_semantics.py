"""A correct kernel gives what a GPU would, and raises no alarm."""

import ctypes

import numpy as np
import pytest
from simulated import at, build, new_kernel, thread_of, wave_of

from tensorkiln import dtypes
from tensorkiln.errors import UnsupportedError
from tensorkiln.loops import ValueType

pytestmark = pytest.mark.parametrize("target", ["sim:32", "sim:64", "cpu:32", "cpu:4"])


def test_every_thread_of_a_3d_grid_knows_its_place(target):
    group, grid = (5, 3, 2), (7, 5, 3)
    y = np.zeros((*grid[::-1], *group[::-1], 6), np.int64)
    b, out = new_kernel(group, y=y)
    number = b.group_id(0) + b.group_count(0) * (b.group_id(1) + b.group_count(1) * b.group_id(2))
    start = (at(number) * 30 + thread_of(b)) * 6
    for axis in range(3):
        b.store(out, start + 2 - axis, b.group_id(axis))
        b.store(out, start + 5 - axis, b.local_id(axis))
    build(b.function, target)(grid, y)
    np.testing.assert_array_equal(y, np.moveaxis(np.indices(y.shape[:-1]), 0, -1))


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "bool"])
def test_exchanges_stay_within_a_wave_even_a_partial_one(target, dtype):
    x = (np.arange(72) % 5).astype(dtype)
    y = np.zeros((2, 72), dtype)
    b, source, out = new_kernel((8, 9), x=x, y=y)
    t = thread_of(b)
    value = b.load(source, t)
    b.store(out, t, b.exchange(value, b.index(t) ^ 1))
    b.store(out, 72 + t, b.exchange(value, b.index(2 - 128)))
    build(b.function, target)(1, x, y)
    threads = np.arange(72)
    np.testing.assert_array_equal(y, [x[threads ^ 1], x[threads & -wave_of(target) | 2]])


def test_one_wave_may_exchange_while_the_others_have_returned(target):
    x, y, wave = np.arange(256), np.zeros(1, np.int64), wave_of(target)
    b, source, out = new_kernel(256, x=x, y=y)
    t, partials = thread_of(b), b.shared(dtypes.int64, 256 // wave)

    def wave_sum(value):
        for step in range(wave.bit_length() - 1):
            value += b.exchange(value, b.index(t) ^ 1 << step)
        return value

    total = wave_sum(b.load(source, t))
    with b.when(b.index(t % wave).equals(0)):
        b.store(partials, t // wave, total)
    b.barrier()
    with b.when(b.index(t) >= wave):
        b.return_()
    total = wave_sum(b.select(b.index(t) < 256 // wave, b.load(partials, t % (256 // wave)), 0))
    b.store(out, 0, total)
    build(b.function, target)(1, x, y)
    assert y == x.sum()


def test_many_vector_variables_last_across_barriers(target):
    x, y = np.arange(3 * 32, dtype=np.float32), np.zeros((8, 70, 4), np.float32)
    b, source, out = new_kernel(8, x=x, y=y)
    t, tile = thread_of(b), b.shared(dtypes.float32, 32)
    sums = [b.variable(b.constant(0, dtypes.float32, 4)) for _ in range(70)]
    with b.range(3) as step:
        b.store(tile, b.lanes(4 * t, 4), b.load(source, b.lanes(32 * step + 4 * t, 4)))
        b.barrier()
        mirrored = b.load(tile, b.lanes(28 - 4 * t, 4))
        for factor, total in enumerate(sums):
            total.set(b.fma(mirrored, factor, total.get()))
        b.barrier()
    for number, total in enumerate(sums):
        b.store(out, b.lanes((t * 70 + number) * 4, 4), total.get())
    build(b.function, target)(1, x, y)
    expected = x.reshape(3, 8, 1, 4).sum(0)[::-1] * np.arange(70)[:, None]
    np.testing.assert_array_equal(y, expected)


def test_pointers_may_be_chosen_swapped_and_cast(target):
    y = np.zeros(16, np.int32)
    b, out = new_kernel(16, y=y)
    t, arrays = thread_of(b), [b.shared(dtypes.int32, 16) for _ in range(2)]
    b.store(arrays[0], t, b.convert(b.index(t), dtypes.int32))
    old, new = map(b.variable, arrays)
    with b.range(3):
        b.barrier()
        source, destination = old.get(), new.get()
        b.store(destination, t, b.load(source, (t + 1) % 16))
        old.set(destination)
        new.set(source)
    low_byte = b.load(b.pointer(b.select(b.index(t) < 99, *arrays[::-1]), dtypes.uint8), 4 * t)
    b.store(out, t, b.convert(low_byte, dtypes.int32))
    build(b.function, target)(1, y)
    np.testing.assert_array_equal(y, (np.arange(16) + 3) % 16)


@pytest.mark.parametrize("dtype", ["int32", "uint64", "float32"])
def test_atomics_lose_no_update_and_race_with_none(target, dtype):
    x = np.random.default_rng(0).integers(1, 100, 40 * 50).astype(dtype)
    updates = {"add": np.sum, "min": np.min, "max": np.max}
    if dtype != "float32":
        updates |= {"xor": np.bitwise_xor.reduce, "or": np.bitwise_or.reduce}
    y = np.array([1000 * (update == "min") for update in updates], dtype)
    b, source, out = new_kernel(50, x=x, y=y)
    t, partial = thread_of(b), b.shared(x.dtype, 1)
    value = b.load(source, at(b.group_id()) * 50 + t)
    with b.when(b.index(t).equals(0)):
        b.store(partial, 0, 0)
    b.barrier()
    b.atomic_update("add", partial, 0, value)
    b.barrier()
    with b.when(b.index(t).equals(7)):
        b.atomic_update("add", out, 0, b.load(partial))
    for number, update in list(enumerate(updates))[1:]:
        b.atomic_update(update, out, number, value)
    build(b.function, target)(40, x, y)
    assert y.tolist() == [reduce(x) for reduce in updates.values()]


def test_an_atomic_gives_each_thread_a_ticket_of_its_own(target):
    counter, y = np.zeros(1, np.int32), np.zeros(20 * 35, np.int64)
    b, tickets, out = new_kernel(35, counter=counter, y=y)
    b.store(out, at(b.atomic_update("add", tickets, 0, 1)), b.group_id() * 35 + b.local_id())
    build(b.function, target)(20, counter, y)
    assert sorted(y) == list(range(20 * 35))


def test_threads_may_take_turns_with_a_lock(target):
    y = np.zeros(2, np.int32)
    b, out = new_kernel(48, y=y)
    with b.repeat():
        b.break_if(b.atomic_replace(out, 0, 0, 1).equals(0))
    b.atomic_update("add", out, 1, 1)
    b.atomic_update("swap", out, 0, 0)
    build(b.function, target)(1, y)
    assert y.tolist() == [0, 48]


def test_scalars_are_passed_by_value(target):
    y = np.zeros(3)
    b, out = new_kernel(1, y=y)
    for number, dtype in enumerate([dtypes.float32, dtypes.int8, dtypes.bool_]):
        b.store(out, number, b.convert(b.parameter(f"p{number}", ValueType(dtype)), y.dtype))
    build(b.function, target)(1, y, ctypes.c_float(1.5), ctypes.c_int8(-3), ctypes.c_bool(True))
    assert y.tolist() == [1.5, -3, 1]


def test_a_loop_that_every_thread_has_left_ends(target):
    y = np.zeros(8, np.int64)
    b, out = new_kernel(8, y=y)
    with b.range(2**60) as i:
        b.barrier()
        b.store(out, thread_of(b), i)
        with b.when(b.index(i).equals(3)):
            b.return_()
    build(b.function, target)(1, y)
    assert y.tolist() == [3] * 8


def test_idle_threads_neither_divide_nor_stray(target):
    x = np.array([1, 2, 3, 4, 6])
    b, array = new_kernel(32, x=x)
    t = thread_of(b)
    with b.when(b.index(t) < 5):
        b.store(array, t, 12 / b.load(array, t))
    build(b.function, target)(1, x)
    assert x.tolist() == [12, 6, 4, 3, 2]


def test_a_vector_access_must_be_whole(target):
    b, array = new_kernel(1, x=np.zeros(8))
    b.store(array, 2 * b.lanes(0, 4), 1)
    with pytest.raises(UnsupportedError, match="neither masked nor strided"):
        build(b.function, target)


def test_a_value_from_before_a_barrier_meets_a_counter_from_after_it(target):
    x = np.arange(8)
    b, array = new_kernel(8, x=x)
    t, counter = thread_of(b), b.variable(b.index(0))
    value = b.load(array, t)
    b.barrier()
    counter.set(5)
    b.store(array, t, value + 2 * counter.get())
    build(b.function, target)(1, x)
    np.testing.assert_array_equal(x, np.arange(8) + 10)
