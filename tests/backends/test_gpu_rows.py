"""Reductions, scans and sorts on a GPU, whose long rows are spread over many groups."""

import math

import numpy as np
import pytest
from gpu_tools import GFX942, SM_90, each, need, need_compiler
from harness import assert_close, assert_matches_at, build, random

from tensorkiln import InputError, ops
from tensorkiln.codegen.gpu import kernel_resources
from tensorkiln.compiler import find_target
from tensorkiln.dtypes import NATIVE, bool_, float32, float64, int8, int64
from tensorkiln.runtime.gpu.simulated import SimulatedDevice

SIM, SIM_64 = find_target("sim"), find_target("sim:64")
each_wave = pytest.mark.parametrize("target", [SIM, SIM_64], ids=["32", "64"])
MILLION = 1_000_003
MANY_GROUPS = 200  # more than a large GPU has cores


@pytest.fixture
def launches(monkeypatch):
    """The number of groups in each launch so far."""
    groups, launch = [], SimulatedDevice._launch

    def counted(self, kernel, *words):
        groups.append(math.prod(words[:3]))
        launch(self, kernel, *words)

    monkeypatch.setattr(SimulatedDevice, "_launch", counted)
    return groups


def check(model, **inputs):
    """In one run, where the harness makes two."""
    actual = model.run(**inputs)
    for name, expected in ops.interpret(model.graph, inputs).items():
        assert_close(actual[name], expected, name)


def whole_numbers(*shape):
    """Their sums are exact in any order, and many are equal."""
    return np.rint(3 * random(*shape))


def row_operations(x, axis):
    return (
        ops.softmax(x, axis),
        ops.standardize(x, [axis], 0.1)[0],
        ops.arg_extreme(x, "maximum", axis),
        ops.scan(x * 2, "add", axis) + x,
    )


@each_wave
def test_rows_on_both_sides_of_being_cut(target):
    model = build(lambda x: row_operations(x, 1), target, x=("m", "n"))
    for shape in [(0, 9000), (3, 0), (9, 1), (9, 67), (1, 8192), (3, 8193), (2, 8704)]:
        check(model, x=whole_numbers(*shape))


@each_wave
def test_strided_rows_on_both_sides_of_being_cut(target):
    model = build(lambda x: row_operations(x, 1), target, x=("a", "n", "c"))
    for shape in [(2, 3000, 0), (2, 9, 35), (1, 2048, 3), (2, 2049, 17), (1, 40_001, 1)]:
        check(model, x=whole_numbers(*shape))


@each_wave
@pytest.mark.parametrize("shape", [("m", 5), ("m", 700), ("m", 16_385), (2100, "m")], ids=str)
def test_rows_of_a_fixed_length(target, shape):
    axis = 1 - shape.index("m")
    model = build(lambda x: row_operations(x, axis), target, x=shape)
    check(model, x=whole_numbers(*(3 if size == "m" else size for size in shape)))


@pytest.mark.parametrize("dtype", [float64, int64, int8, bool_], ids=str)
def test_each_combiner_on_long_rows(dtype):
    combiners = ["maximum", "minimum"] + ["add", "mul"] * (dtype != bool_)

    def every(x):
        return [y for c in combiners for y in (ops.reduce(x, c, [1]), ops.scan(x, c, 1))]

    x = np.ones((3, 9001), dtype)
    x[0, [700, 8999]], x[1, 9000], x[2, 5000] = 3, 0, np.nan if dtype == float64 else 2
    check(build(every, SIM, x=(dtype, 3, "n")), x=x)


def test_a_long_row_may_span_several_axes():
    model = build(lambda x: ops.standardize(x, [0, 2], 0.1)[0], SIM, x=("a", 2, "c"))
    assert_matches_at(model, a=[91], c=[101])


@pytest.mark.parametrize(
    ("function", "stages"),
    [
        (lambda x: ops.reduce(x, "add", [1]), 2),
        (lambda x: ops.softmax(x, 1), 5),
        (lambda x: ops.arg_extreme(x, "minimum", 1, last=True), 4),
        (lambda x: ops.scan(x, "add", 1), 3),
    ],
    ids=["sum", "softmax", "argmin", "scan"],
)
@pytest.mark.parametrize(("target", "length"), [(SIM, "n"), (SIM_64, MILLION)], ids=["n", "fixed"])
def test_a_long_row_fills_the_device(launches, function, stages, target, length):
    model = build(function, target, x=("m", length))
    check(model, x=whole_numbers(1, MILLION))
    assert len(launches) == stages
    assert min(launches[::2]) >= MANY_GROUPS and set(launches[1::2]) == {1}
    if length == "n":
        launches.clear()
        check(model, x=whole_numbers(80, 100))
        assert launches == [10]


def test_a_long_row_has_the_same_bits_in_any_batch():
    model = build(lambda x: row_operations(x, 1), SIM, x=("m", "n"))
    x = random(5, 9001)
    alone, together = model.run(x=x[3:4]), model.run(x=x)
    assert all(np.array_equal(a[0], b[3]) for a, b in zip(alone, together, strict=True))


def sorts(x, axis):
    return ops.argsort(x, axis), ops.argsort(x, axis, descending=True) + 1


@each_wave
@pytest.mark.parametrize("axis", [0, 1])
def test_sorts_of_many_short_rows_and_of_several_tiles(target, axis):
    model = build(lambda x: sorts(x, axis), target, x=("m", "n"))
    for shape in [
        (0, 2000),
        (2, 0),
        (1500, 1),
        (300, 7),
        (3, 513),
        (2, 1024),
        (3, 1025),
        (2, 5000),
    ]:
        check(model, x=whole_numbers(*(shape if axis else shape[::-1])))


@pytest.mark.parametrize("dtype", sorted(NATIVE, key=str), ids=str)
def test_each_dtype_sorts_with_its_extremes(dtype):
    x = random(2100, dtype=dtype)
    if dtype.kind == "f":
        x[::7] = np.resize([np.nan, -0.0, np.inf, 0.0, -np.inf, -np.nan], 300)
    elif dtype != bool_:
        x[::7] = np.resize(np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype), 300)
    check(build(lambda x: sorts(x, 0), SIM, x=(dtype, 2100)), x=x)


def test_top_k_of_any_count():
    def top(x, k):
        return ops.argsort(x, 1, count=ops.measure(k)[0], descending=True)

    model = build(top, SIM, x=(2, "n"), k=(int64,))
    for n, counts in {9: [0, 1, 3, 9], 4099: [0, 1, 3, 100, 1024, 1025, 3000, 4099]}.items():
        for k in counts:
            check(model, x=whole_numbers(2, n), k=np.array(k))


def test_a_sort_takes_n_log_n_threads(launches):
    model = build(lambda x: ops.argsort(x, 0), SIM, x=("n",))
    for merges in (4, 10):
        launches.clear()
        check(model, x=np.rint(1000 * random(1024 << merges)))
        assert launches == [1 << merges] + [4 << merges] * merges


def test_top_k_merges_only_what_it_keeps(launches):
    model = build(lambda x: ops.argsort(x, 0, count=5, descending=True), SIM_64, x=("n",))
    check(model, x=random(MILLION))
    assert launches[0] >= MANY_GROUPS and sum(launches[1:]) < launches[0] / 10


def test_short_rows_share_the_groups_that_sort_them(launches):
    check(build(lambda x: ops.argsort(x, 1, count=2), SIM, x=("m", "n")), x=random(1280, 8))
    assert launches == [10]


def test_stages_in_a_loop_whose_rows_grow():
    def body(_, state):
        x = ops.concat([state[0], state[0]], 0)
        return [ops.scan(ops.argsort(x, 0), "add", 0) - ops.reduce(x, "maximum", [0])]

    model = build(lambda x: ops.loop(body, [x], limit=4), SIM, x=(int64, "n"))
    check(model, x=random(600, dtype=int64))


def test_a_bad_index_in_a_long_row_is_reported():
    model = build(lambda x, i: ops.scan(ops.gather(x, [i]), "add", 0), SIM, x=(4,), i=(int64, "n"))
    with pytest.raises(InputError, match="Index 4 is out of range"):
        model.run(x=random(4), i=np.arange(9000) // 2249)


@each(GFX942, SM_90)
@pytest.mark.parametrize("dtype", [float32, float64], ids=str)
def test_the_kernels_assemble_without_spills(target, dtype):
    need_compiler(target)
    if target.kind == "cuda":
        need("ptxas")

    def function(x):
        top = ops.argsort(x, 1, count=5)
        return top, *(
            y for axis in (0, 1) for y in (*row_operations(x, axis), ops.argsort(x, axis))
        )

    binary = build(function, target, x=(dtype, "m", "n")).executable._image.device_code.binary
    kernels = kernel_resources(binary, target)
    assert {kernel.kernel.split("_")[0] for kernel in kernels} >= {"reduce", "scan", "argsort"}
    assert [x.kernel for x in kernels if x.spills or x.scalar_spills or x.stack_bytes] == []
