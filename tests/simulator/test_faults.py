"""Planted faults are caught, with the kernel, the line, the threads and the index."""

import numpy as np
import pytest
from simulated import at, build, new_kernel, thread_of

from tensorkiln import dtypes, simulator
from tensorkiln.errors import DeviceError
from tensorkiln.targets import AVX2

everywhere = pytest.mark.parametrize("target", ["sim:32", "cpu:32", "cpu:4"])


def numbered(group, **arrays):
    """Lines are 'k.py:1' until `line` is called."""
    b, *pointers = new_kernel(group, **arrays)
    line(b, 1)
    return b, thread_of(b), *pointers


def line(b, number):
    b.locate = lambda: f"k.py:{number}"


def fault(b, *arrays, target="sim:32", grid=1):
    with pytest.raises(DeviceError) as raised:
        build(b.function, target)(grid, *arrays)
    return str(raised.value)


@everywhere
@pytest.mark.parametrize("step", [1, 3])
@pytest.mark.parametrize("index", [100, -1, 2**40])
def test_a_stray_store_is_reported_and_never_happens(target, index, step):
    padded = np.zeros(300, np.float32)
    b, t, y = numbered(16, y=padded[100:200])
    line(b, 7)
    with b.when(b.group_id().equals(2) & (b.index(t) >= 5)):
        b.store(y, index + step * (t - 5), 1)
    assert fault(b, padded[100:200], target=target, grid=4) == (
        "Kernel 'kernel' has an access out of bounds at k.py:7.\n"
        f"  Thread 5 of group 2 writes index {index} of 'y', whose size is 100."
    )
    assert not padded[:100].any()
    assert not padded[200:].any()


@everywhere
@pytest.mark.parametrize("space", ["shared", "local"])
def test_an_array_of_the_kernels_own_has_bounds(target, space):
    b, t = numbered((4, 3))
    array = getattr(b, space)(dtypes.float32, 11)
    b.atomic_update("add", array, t, 1) if space == "shared" else b.load(array, t)
    action = "updates" if space == "shared" else "reads"
    expected = f"Thread (3, 2) of group 0 {action} index 11 of the {space} array from k.py:1, whose"
    assert expected in fault(b, target=target)


@everywhere
def test_an_empty_array_has_no_index(target):
    x = np.zeros(0)
    b, _, source = numbered(8, x=x)
    b.load(source)
    assert "reads index 0 of 'x', whose size is 0" in fault(b, x, target=target)


@everywhere
def test_bounds_follow_a_pointer_through_casts(target):
    x = np.zeros(10, np.uint8)
    b, t, source = numbered(2, x=x)
    b.load(b.pointer(b.address(b.offset(source, 2)) + 2, dtypes.int32), t)
    assert "Thread 1 of group 0 reads index 2 of 'x'" in fault(b, x, target=target)


@everywhere
def test_a_search_that_runs_off_its_array_ends(target):
    x = np.zeros(9, np.int64)
    b, _, source = numbered(8, x=x)
    place = b.variable(b.index(0))
    with b.repeat():
        b.break_if(b.load(source, at(place.get())).equals(1))
        place.set(place.get() + 1)
    assert "reads index 9 of 'x'" in fault(b, x, target=target)


@pytest.mark.parametrize(("start", "kind"), [(8, "out of bounds"), (2, "misaligned")])
def test_a_vector_must_be_aligned_and_inside(start, kind):
    b, _ = numbered(1)
    b.load(b.shared(dtypes.float32, 10), b.lanes(start, 4))
    message = fault(b)
    assert kind in message
    assert f"reads indices {start} to {start + 3} of the shared array" in message


def use(b, how, array, index=0):
    match how:
        case "reads":
            b.load(array, index)
        case "writes":
            b.store(array, index, 1)
        case "updates":
            b.atomic_update("max", array, index, 1)


@pytest.mark.parametrize("first", ["reads", "writes", "updates"])
@pytest.mark.parametrize("second", ["reads", "writes", "updates"])
def test_only_like_reads_or_atomics_may_meet_between_barriers(first, second):
    b, t = numbered(64)
    array = b.shared(dtypes.int32, 8)
    for number, (thread, how) in enumerate([(3, first), (40, second)], 2):
        line(b, number)
        with b.when(b.index(t).equals(thread) & b.group_id().equals(1)):
            use(b, how, array, 6)
    if first == second != "writes":
        build(b.function, "sim:32")(2)
        return
    assert fault(b, grid=2) == (
        "Kernel 'kernel' has a race in shared memory at k.py:3.\n"
        f"  Thread 40 of group 1 {second} index 6 of the shared array from k.py:1,\n"
        f"  and thread 3 {first} it at k.py:2 with no barrier between."
    )


@pytest.mark.parametrize("writer", [0, 1, 31])
def test_a_write_races_with_any_of_many_readers_even_past_an_exchange(writer):
    b, t = numbered(32)
    array = b.shared(dtypes.int32, 1)
    b.exchange(b.load(array), b.index(0))
    with b.when(b.index(t).equals(writer)):
        b.store(array, 0, 1)
    message = fault(b)
    assert f"Thread {writer} of group 0 writes" in message
    assert f"and thread {writer} " not in message


def test_a_loop_needs_a_barrier_after_its_reads_too():
    b, t = numbered(8)
    array = b.shared(dtypes.int32, 8)
    with b.range(2):
        b.store(array, t, 1)
        b.barrier()
        b.load(array, 7 - t)
    assert "Thread 0 of group 0 writes index 0" in fault(b)


def test_a_barrier_that_nobody_reaches_orders_nothing():
    b, t = numbered(8)
    array = b.shared(dtypes.int32, 8)
    b.store(array, t, 1)
    with b.repeat():
        b.break_if(b.index(t) < 8)
        b.barrier()
    b.load(array, 7 - t)
    assert "a race" in fault(b)


@pytest.mark.parametrize("overlaps", [False, True])
def test_races_are_told_byte_by_byte(overlaps):
    b, t = numbered(8)
    words = b.shared(dtypes.int32, 8)
    b.store(b.pointer(words, dtypes.uint8), 16 - overlaps + t, 1)
    b.load(words, b.lanes(0, 4))
    if overlaps:
        assert "Thread 1 of group 0 reads indices 0 to 3" in fault(b)
    else:
        build(b.function, "sim:32")(1)


@everywhere
@pytest.mark.parametrize("way", ["if", "else", "for", "break"])
def test_a_barrier_needs_the_whole_group(target, way):
    b, t = numbered(70)
    stays = b.index(t) < 65
    line(b, 4)
    if way in ("if", "else"):
        with b.when(stays):
            b.barrier()
        with b.otherwise():
            b.barrier() if way == "else" else None
    elif way == "for":
        with b.range(at(b.select(stays, 3, 2))):
            b.barrier()
    else:
        with b.repeat():
            b.break_if(~stays)
            b.barrier()
    assert fault(b, target=target) == (
        "Kernel 'kernel' has a divergent barrier at k.py:4.\n"
        "  Thread 0 of group 0 reaches it, but thread 65 doesn't. The whole group must."
    )


def test_an_exchange_needs_the_whole_wave_however_wide():
    b, t = numbered(128)
    with b.when(b.index(t) >= 96):
        b.exchange(b.index(t), b.index(0))
    build(b.function, "sim:32")(1)
    assert fault(b, target="sim:64") == (
        "Kernel 'kernel' has a divergent exchange at k.py:1.\n"
        "  Thread 96 of group 0 reaches it, but thread 64 doesn't. The whole wave must."
    )


@pytest.mark.parametrize("space", ["shared", "local"])
def test_every_group_finds_poison_in_what_it_has_not_written(space):
    y = np.zeros(200, np.float32)
    b, _, out = numbered(1, y=y)
    array = getattr(b, space)(dtypes.float32, 3)
    b.store(out, at(b.group_id()), b.load(array, 2))
    b.store(array, 2, 1)
    build(b.function, "sim:32")(200, y)
    assert np.isnan(y).all()


@pytest.mark.parametrize(
    ("formula", "largest"),
    [
        (lambda t, i: t + i, 13),
        (lambda t, i: 2 * t - i + 2, 24),
        (lambda t, i: (t - 11) * (i - 2), 22),
        (lambda t, i: (t * 5 + i) & 24, 24),
        (lambda t, i: (t + 1) / 4, 3),
        (lambda t, i: t >> 1, 5),
        (lambda t, i: t.builder.apply("rem", t, 7), 6),
    ],
)
def test_a_check_is_left_out_only_where_it_cannot_fail(formula, largest):
    def kernel(size):
        b, _ = numbered(12)
        array = b.shared(dtypes.int32, size)
        with b.range(3) as i:
            b.store(array, at(formula(b.local_id(), b.index(i))), 1)
        return b

    assert not simulator.native(kernel(largest + 1).function, AVX2).info.sites
    assert f"writes index {largest} of" in fault(kernel(largest), target="cpu:32")
