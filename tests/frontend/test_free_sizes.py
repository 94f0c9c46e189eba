"""Sizes that turn out to be 0 or huge, and those that are usually fixed but need not be."""

import numpy as np
import pytest
from frontend.comparing import Call
from frontend.flows import assert_agrees, parse
from frontend.models import normal, single

import tensorkiln as kiln
from tensorkiln.compat.onnxruntime import InferenceSession
from tensorkiln.frontend.onnx import import_model

INT32_MAX, INT64_MAX = 2**31 - 1, 2**63 - 1


def output_shape(proto):
    [output] = import_model(proto).outputs.values()
    return tuple(map(str, output.shape))


@pytest.mark.parametrize("name", ["None", "none", "?", "unk", "*"])
def test_a_placeholder_name_ties_no_sizes(name):
    executable = kiln.compile(single("Relu", [name, name]))
    assert executable.run({"x": normal(2, 3)})[0].shape == (2, 3)


def test_a_placeholder_name_can_still_be_pinned():
    assert import_model(single("Relu", ["None", 3]), dims={"None": 2}).inputs[0].shape == (2, 3)


@pytest.mark.parametrize(
    ("start", "end", "step"),
    [
        (2**31 + 4, 2**31 + 7, 1),
        (2**31 - 4, 2**31 - 2, 1),
        (2**31 + 6, 2**31 + 3, -1),
        (-(2**31) - 96, -(2**31) - 93, 1),
        (6, -(2**31) - 97, -1),
        (4, INT64_MAX, 2**31 + 1),
        (-95, -INT64_MAX, -(2**31)),
        (5, INT64_MAX, INT64_MAX),
    ],
)
@pytest.mark.parametrize("size", ["n", 2**31 + 100])
def test_a_slice_reaches_past_32_bits(start, end, step, size):
    x = np.zeros(2**31 + 100, np.uint8)  # pages that are never touched take no memory
    x[4:7], x[2**31 - 4 : 2**31 + 7] = range(1, 4), range(4, 15)
    text = f"(uint8[{size}] x) => (uint8[] y) {{ y = Slice(x, start, end, axis, step) }}"
    proto = parse(text, start=[start], end=[end], axis=[0], step=[step])
    assert kiln.compile(proto).run({"x": x})[0].tolist() == x[start:end:step].tolist()


@pytest.mark.parametrize(
    ("dtype", "bounds"),
    [
        (np.int64, (0, INT64_MAX, 1)),
        (np.int64, (0, INT32_MAX, 1)),
        (np.int32, (0, INT32_MAX, 1)),
        (np.int64, (-1, -INT64_MAX, -1)),
        (np.int32, (INT32_MAX, -INT32_MAX - 1, -1)),
    ],
)
def test_an_extreme_bound_keeps_the_size_simple(dtype, bounds):
    start, end, step = (dtype([n]) for n in bounds)
    assert output_shape(single("Slice", ["n"], start, end, dtype([0]), step)) == ("n",)


def test_a_computed_zero_copies_the_size():
    text = """(float[a, b] x, float[c] z) => (float[] y) {
        n = Shape(z)  s = Concat<axis = 0>(n, rest)  y = Reshape(x, s) }"""
    feeds = [{"x": normal(2, 3), "z": normal(n)} for n in (3, 0)]
    assert_agrees(parse(text, rest=[-1]), *feeds)


def test_an_own_size_of_zero_beside_an_open_one_never_gives_another_shape():
    text = """(float[a, b, c] x) => (float[] y) {
        n = Shape<start = 2>(x)  s = Concat<axis = 0>(open, n)  y = Reshape(x, s) }"""
    model, empty = parse(text, open=[-1]), {"x": normal(2, 3, 0)}
    assert_agrees(model, {"x": normal(2, 3, 4)})
    with pytest.raises(kiln.InputError, match="computed 0 beside a -1"):
        kiln.compile(model).run(empty)
    assert InferenceSession(model.SerializeToString()).run(None, empty)[0].shape == (0, 3)


def test_an_empty_axis_can_be_indexed_if_nothing_is_taken():
    text = "(float[a, b] x) => (float[] y) { y = GatherND(x, at) }"
    assert_agrees(parse(text, at=[[0]]), {"x": normal(2, 3)}, {"x": normal(0, 0)})


def test_a_count_of_zero_copies_the_size():
    text = """(float[a, 3] x, float[c] z) => (float[] y) {
        found = NonZero(z)  n = Shape<start = 1>(found)
        s = Concat<axis = 0>(n, rest)  y = Reshape(x, s) }"""
    feeds = [{"x": normal(2, 3), "z": np.float32(z)} for z in ([1, 0, 1], [0, 0])]
    assert_agrees(parse(text, rest=[3]), *feeds)


@pytest.mark.parametrize(
    ("shape", "rest", "expected"),
    [
        ("b, s, 8", [2, -1], ("b", "s", "2", "4")),
        ("s, b, 8", [-1], ("b", "s", "8")),
        ("rows, 8", [8], ("b", "s", "8")),
    ],
)
def test_an_exporters_reshape_keeps_its_sizes_simple(shape, rest, expected):
    text = f"""(float[{shape}] x, float[b, s] ids) => (float[] y) {{
        n = Shape(ids)  to = Concat<axis = 0>(n, rest)  y = Reshape(x, to) }}"""
    assert output_shape(parse(text, rest=rest)) == expected


ROWS = """{name} = Loop({name}_trips, go) <body = b (int64 i, bool c) => (bool more, float[] row) {{
    more = Identity(c)  r = Gather({x}, i)  keep = Greater(r, zero)  row = Compress(r, keep) }}>"""


def test_a_loop_of_no_trips_joins_anything():
    text = f"""(float[n, w] x, int64 s_trips) => (float[] y) {{
        {ROWS.format(name="s", x="x")}  y = Concat<axis = 0>(s, x) }}"""
    x = np.float32([[1, 2, 3], [4, -5, 6]])
    feeds = [{"x": x, "s_trips": np.array(n)} for n in (1, 0)]
    assert_agrees(parse(text, go=True, zero=np.float32(0)), *feeds)


def test_the_first_piece_that_is_filled_sets_the_sizes():
    text = f"""(float[n, w] x, float[m, v] z, int64 s_trips, int64 t_trips) => (float[] y) {{
        {ROWS.format(name="s", x="x")}  {ROWS.format(name="t", x="z")}
        y = Concat<axis = 0>(s, t) }}"""
    given = {"x": np.ones((2, 3), np.float32), "z": np.ones((2, 4), np.float32)}
    *feeds, clashing = (
        given | {"s_trips": np.array(s), "t_trips": np.array(t)}
        for s, t in [(2, 0), (0, 2), (1, 1)]
    )
    executable = assert_agrees(parse(text, go=True, zero=np.float32(0)), *feeds)
    with pytest.raises(kiln.InputError, match="same sizes off axis 0"):
        executable.run(clashing)


def test_a_loop_grows_a_tensor_from_one_of_no_width():
    text = """(float[n, w] x, int64 trips) => (float[] y) {
        y = Loop(trips, go, nothing) <body = b (int64 i, bool c, float[] a) => (bool d, float[] z) {
            d = Identity(c)  z = Concat<axis = 0>(a, x) }> }"""
    proto = parse(text, go=True, nothing=np.zeros((0, 0), np.float32))
    x = normal(2, 3)
    y = kiln.compile(proto).run({"x": x, "trips": np.array(3)})[0]
    np.testing.assert_array_equal(y, np.tile(x, (3, 1)))


@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"strides": [2, 3], "pads": [1, 0, 2, 1]},
        {"dilations": [2, 1], "group": 2},
        {"strides": [1, 2], "auto_pad": "SAME_LOWER"},
        {"group": 4},
    ],
)
@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
def test_a_kernel_may_have_any_size(op_type, attributes):
    x, shared = normal(2, 4, 7, 8), 4 // attributes.get("group", 1)
    call = Call(op_type, x, normal(4, shared, 1, 1), normal(4), **attributes)
    for kernel in [(3, 2), (1, 4)]:
        call.assert_matches(x, normal(4, shared, *kernel), normal(4), native=True)


def test_an_integer_kernel_may_have_any_size():
    x, w = np.arange(30, dtype=np.uint8).reshape(1, 3, 10), np.full((2, 3, 4), 9, np.uint8)
    Call("ConvInteger", x, w, np.uint8(3), np.uint8(1), pads=[1, 2]).assert_matches(native=True)


def test_a_free_kernel_must_fit():
    with pytest.raises(kiln.InputError, match="must fit"):
        Call("Conv", normal(1, 1, 3), normal(1, 1, 4)).native()


@pytest.mark.parametrize("call", ["Reshape(x, s)", "Expand(x, s)", "ConstantOfShape(s)"])
def test_the_length_of_a_shape_may_come_from_data(call):
    text = f"""(float[n] x, int64[k] sizes) => (float[] y) {{
        keep = Greater(sizes, zero)  s = Compress(sizes, keep)  r = {call}  y = Neg(r) }}"""
    feeds = [{"x": normal(6), "sizes": np.array(s)} for s in ([0, 6], [1, 0, 1, 6])]
    assert_agrees(parse(text, zero=0), *feeds)
