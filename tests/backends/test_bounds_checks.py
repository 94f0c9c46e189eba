"""`KILN_CHECKED=1` catches faults that are planted in templates."""

import numpy as np
import pytest
from frontend.models import model, node, typed
from harness import HOST, assert_matches_at, build, random, weight

import tensorkiln as kiln
from tensorkiln import dtypes, ops
from tensorkiln.backends.cpu import block_multiply, blocking
from tensorkiln.backends.cpu.backend import TEMPLATES
from tensorkiln.backends.kernels.context import Schedule


@pytest.fixture(autouse=True)
def checked(monkeypatch):
    monkeypatch.setenv("KILN_CHECKED", "1")


@pytest.fixture
def planted(monkeypatch):
    """Runs a kernel that a function writes, given the context, its input and their length."""

    def run(write, length=10):
        def faulty(k):
            write(k, k.locate(k.group.inputs[0], (0,)), k.group.root.shape[0])
            return Schedule(tasks=1)

        monkeypatch.setitem(TEMPLATES, "elementwise", faulty)
        return build(lambda x: -x, HOST, x=("n",)).run(x=random(length))

    return run


def out(k):
    return k.output.pointer


def through_a_table(k, x, n):
    table = k.scratch(dtypes.int64, 2)
    k.b.store(table, 1, k.b.address(k.b.offset(x, n - 1)))
    k.b.load(k.b.pointer(k.b.load(table, 1), x.dtype), 1)


def into_the_next_scratch(k, x, n):
    first, _ = k.scratch(x.dtype, 16), k.scratch(x.dtype, 16)
    k.b.store(first, 16, 0)


def masked(k, x, n):
    with k.b.masked(k.b.lanes_below(8, 8, n + 1)):
        k.b.load(x, k.b.lanes(8, 8))


FAULTS = {
    "a load past the end": (lambda k, x, n: k.b.load(x, n), "byte 40 of a buffer of 40"),
    "a load before the start": (lambda k, x, n: k.b.load(x, -1), "byte -4 of a buffer of 40"),
    "a store": (lambda k, x, n: k.b.store(out(k), n + 2, 0), "byte 48 of a buffer of 40"),
    "a vector": (lambda k, x, n: k.b.store(out(k), k.b.lanes(3, 8), 0), "byte 40 of"),
    "a gather": (lambda k, x, n: k.b.load(x, 2 * k.b.lanes(0, 8)), "byte 40 of"),
    "a scatter": (lambda k, x, n: k.b.store(out(k), 5 - k.b.lanes(0, 8), 0), "byte -1 of"),
    "an active lane": (masked, "byte 40 of"),
    "an address table": (through_a_table, "byte 40 of a buffer of 40"),
    "scratch": (into_the_next_scratch, "byte 64 of a buffer of 64"),
    "the stack": (lambda k, x, n: k.b.store(k.b.local(x.dtype, 3), n, 0), "a buffer of 12"),
    "a made-up address": (lambda k, x, n: k.b.load(k.b.pointer(k.b.index(8), x.dtype)), "of 0"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_an_overrun_is_an_error_that_names_the_kernel(planted, name):
    write, details = FAULTS[name]
    with pytest.raises(kiln.KilnError, match=f"'faulty_0', for neg, goes out of bounds.*{details}"):
        planted(write)


def test_lanes_that_are_masked_off_may_lie_outside(planted):
    def copy(k, x, n):
        with k.b.masked(k.b.lanes_below(0, 16, n)):
            k.b.store(out(k), k.b.lanes(0, 16), k.b.load(x, k.b.lanes(0, 16)))

    np.testing.assert_array_equal(planted(copy)["y"], random(10))


def test_a_negative_trip_count_is_an_error(planted):
    def loop(k, x, n):
        with k.b.range(n, start=12):
            pass

    with pytest.raises(kiln.KilnError, match="'faulty_0', for neg, has a loop of -2 trips"):
        planted(loop)


def test_an_overrun_in_the_shared_multiplication_is_caught(monkeypatch):
    def overshooting(let, taps, depth, longest):
        return blocking.sum_passes(let, taps, depth + 1, longest)

    monkeypatch.setattr(block_multiply, "sum_passes", overshooting)
    monkeypatch.setattr(
        block_multiply, "_block_function", block_multiply._block_function.__wrapped__
    )
    faulty = build(lambda x: ops.matmul(x, weight(40, 8)), HOST, x=("rows", 40))
    with pytest.raises(kiln.KilnError, match=r"'matmul_0'.* out of bounds"):
        faulty.run(x=random(13, 40))
    monkeypatch.undo()
    assert_matches_at(build(lambda x: x * 1e-40, HOST, x=("n",)), n=[100_000])


def test_checked_code_has_its_own_cache_entries(monkeypatch):
    data = model([node("Neg", ["x"], ["y"])], [typed("x", [4])], ["y"]).SerializeToString()
    assert "_checked" in kiln.compile(data).llvm_ir()
    monkeypatch.delenv("KILN_CHECKED")
    plain = kiln.compile(data)
    assert "_checked" not in plain.llvm_ir()
    monkeypatch.setenv("KILN_CHECKED", "1")
    with pytest.warns(UserWarning, match="without KILN_CHECKED"):
        assert "_checked" in kiln.load_buffer(kiln.save_buffer(plain)).llvm_ir()
