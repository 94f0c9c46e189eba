"""Sequences, optionals and maps inside a model."""

import numpy as np
import pytest
from frontend.flows import assert_agrees, interpret, parse
from frontend.models import assert_same, random
from harness import TARGET
from onnx import TensorProto, helper, numpy_helper

import tensorkiln as kiln
from tensorkiln import ops
from tensorkiln.compiler.pipeline import fused_graph
from tensorkiln.symbolic import evaluate, symbols_of

RAGGED = [random(2, 3), random(0, 3), random(4, 3, seed=1)]


def test_a_sequence_of_known_length_leaves_no_trace():
    proto = parse("""(float[n, 3] x) => (float[?, ?] y) <int64 first = {0}, int64 back = {-2}> {
        columns = SplitToSequence<axis = 1>(x)
        picked = SequenceAt(columns, back)
        fewer = SequenceErase(columns, first)
        more = SequenceInsert(fewer, picked, back)
        y = ConcatFromSequence<axis = 1>(more)
    }""")
    assert_agrees(proto, {"x": random(4, 3)})
    graph = kiln.parse_onnx(proto)._graph
    assert not graph.definitions
    assert graph.interface is None


def test_positions_may_be_given_at_run_time():
    proto = parse("""(seq(float[?, 3]) s, int64 p, float[k] x)
            => (float[?, 3] item, seq(float[]) fewer, seq(float[]) more, int64 count) {
        item = SequenceAt(s, p)
        fewer = SequenceErase(s, p)
        more = SequenceInsert(s, x, p)
        count = SequenceLength(more)
    }""")
    feeds = [{"s": RAGGED, "p": np.array(p), "x": random(5)} for p in range(-3, 3)]
    executable = assert_agrees(proto, *feeds)
    for position in (3, -4):
        with pytest.raises(kiln.InputError, match="Sequence"):
            executable.run({"s": RAGGED, "p": position, "x": random(5)})


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_ragged_pieces_can_be_cut_and_joined(axis):
    proto = parse(f"""(float[a, b, c] x, int64[n] lengths) => (seq(float[]) s, float[a, b, c] y) {{
        s = SplitToSequence<axis = {axis}>(x, lengths)
        y = ConcatFromSequence<axis = {axis}>(s)
    }}""")
    feeds = [{"x": random(5, 5, 5), "lengths": np.array(n)} for n in ([5], [2, 0, 3], [0, 4, 1, 0])]
    executable = assert_agrees(proto, *feeds)
    for lengths in ([2, 2], [6, -1]):
        with pytest.raises(kiln.InputError, match="SplitToSequence"):
            executable.run({"x": random(5, 5, 5), "lengths": lengths})


def test_the_last_piece_may_be_shorter():
    proto = parse("""(float[a, b] x, int64 each) => (seq(float[]) s) {
        s = SplitToSequence<axis = 1>(x, each)
    }""")
    assert_agrees(proto, *({"x": random(2, 7), "each": np.array(n)} for n in (1, 3, 7, 9)))


def test_pytorchs_unbind_drops_the_axis():
    text = "(float[a, 2] x) => (seq(float[]) s) { s = SplitToSequence<keepdims = 0>(x, one) }"
    assert_agrees(parse(text, one=1), {"x": random(3, 2)})


@pytest.mark.parametrize(("keepdims", "new_axis"), [(0, 1), (1, 0)])
def test_slices_along_an_axis_that_varies(keepdims, new_axis):
    proto = parse(f"""(float[a, b, 2] x) => (seq(float[]) s, float[] y) {{
        s = SplitToSequence<axis = 1, keepdims = {keepdims}>(x)
        y = ConcatFromSequence<axis = -1, new_axis = {new_axis}>(s)
    }}""")
    assert_agrees(proto, {"x": random(3, 4, 2)}, {"x": random(1, 1, 2)})


@pytest.mark.parametrize("new_axis", [0, 1])
def test_tensors_that_do_not_fit_together_are_refused(new_axis):
    proto = parse(f"""(seq(float[?, ?]) s) => (float[] y) {{
        y = ConcatFromSequence<axis = 0, new_axis = {new_axis}>(s)
    }}""")
    executable = assert_agrees(proto, {"s": [random(2, 3), random(2, 3, seed=1)]})
    for items in ([random(2, 3), random(3, 2)], []):
        with pytest.raises(kiln.InputError, match="ConcatFromSequence"):
            executable.run({"s": items})


APPENDING = """(int64 n, float[k] x) => (float[?, k] y) {{
    nothing = SequenceEmpty()
    start = SequenceInsert(nothing, x)
    last, all = Loop(n, "", x, {}) <body = b (int64 i, bool go, float[k] h, seq(float[k]) s)
            => (bool on, float[k] next, seq(float[k]) longer) {{
        on = Identity(go)
        next = Tanh(h)
        longer = SequenceInsert(s, next)
    }}>
    y = ConcatFromSequence<axis = 0, new_axis = 1>(all)
}}"""


@pytest.mark.parametrize("initial", ["nothing", "start"])
def test_a_loop_that_only_appends_stacks_instead_of_copying(initial):
    proto = parse(APPENDING.format(initial))
    assert_agrees(proto, *({"n": np.array(n), "x": random(3)} for n in (1, 2, 70)))
    [loop] = (node for node in kiln.parse_onnx(proto)._graph.nodes if node.op is ops.LOOP)
    assert loop.attrs["carried"] == 1


def test_a_loop_may_read_the_sequence_that_it_builds():
    proto = parse("""(int64 n, float[k] x) => (seq(float[]) y) <int64 last = {-1}> {
        start = SequenceConstruct(x)
        y = Loop(n, "", start) <body = b (int64 i, bool go, seq(float[]) s)
                => (bool on, seq(float[]) longer) {
            on = Identity(go)
            top = SequenceAt(s, last)
            next = Concat<axis = 0>(top, x)
            longer = SequenceInsert(s, next)
        }>
    }""")
    assert_agrees(proto, *({"n": np.array(n), "x": random(3)} for n in (0, 1, 4)))


def test_branches_may_give_sequences_of_different_lengths():
    proto = parse("""(bool c, float[k] x, float z) => (seq(float[]) y) {
        y = If(c) <then_branch = t () => (seq(float[]) a) { a = SequenceConstruct(x, z) },
                   else_branch = e () => (seq(float[]) b) { b = SequenceEmpty() }>
    }""")
    assert_agrees(
        proto, *({"c": np.array(c), "x": random(2), "z": random()} for c in (True, False))
    )


def test_a_map_over_tensors_of_undeclared_rank():
    proto = parse("""(seq(float[]) s) => (seq(float[]) y) {
        y = SequenceMap(s) <body = b (float[] x) => (float[] r) { r = Relu(x) }>
    }""")
    items = [random(), random(2, 3), random(4)]
    expected = [np.asarray(np.maximum(x, 0)) for x in items]
    assert_same(interpret(kiln.parse_onnx(proto), {"s": items}), [expected])


def test_a_map_needs_sequences_of_one_length():
    proto = parse("""(seq(float[?, 3]) s, seq(float[?, 3]) t) => (seq(float[?, 3]) y) {
        y = SequenceMap(s, t) <body = b (float[?, 3] u, float[?, 3] v) => (float[?, 3] r) {
            r = Add(u, v)
        }>
    }""")
    executable = assert_agrees(proto, {"s": RAGGED, "t": RAGGED})
    assert executable.run({"s": [], "t": []})[0] == []
    with pytest.raises(kiln.InputError, match="SequenceMap"):
        executable.run({"s": RAGGED, "t": RAGGED[:2]})


def test_an_optional_input_has_a_fallback():
    proto = parse("""(float[n] x, optional(float[n]) bias) => (float[n] y) {
        has = OptionalHasElement(bias)
        y = If(has) <then_branch = t () => (float[n] a) {
                         b = OptionalGetElement(bias)
                         a = Add(x, b)
                     },
                     else_branch = e () => (float[n] c) { c = Identity(x) }>
    }""")
    x = random(3)
    assert_agrees(proto, {"x": x, "bias": x}, {"x": x, "bias": None}, {"x": x})


def test_an_optional_output_may_be_empty_but_cannot_then_be_read():
    text = """(bool c, float[n] x) => ({} y) {{
        maybe = If(c) <then_branch = t () => (optional(float[n]) a) {{ a = Optional(x) }},
                       else_branch = e () => (optional(float[n]) b) {{
                           b = Optional<type = float[n]>()
                       }}>
        y = {}(maybe)
    }}"""
    full, empty = ({"c": np.array(c), "x": random(3)} for c in (True, False))
    assert_agrees(parse(text.format("optional(float[n])", "Identity")), full, empty)
    reader = assert_agrees(parse(text.format("float[n]", "OptionalGetElement")), full)
    with pytest.raises(kiln.InputError, match="must not be empty"):
        reader.run(empty)


def test_a_tensor_operator_refuses_a_sequence():
    with pytest.raises(kiln.ModelError, match=r"\(Relu\).*can't be a sequence of float32"):
        kiln.parse_onnx(parse("(seq(float[2]) s) => (float[2] y) { y = Relu(s) }"))


@pytest.mark.parametrize(
    ("key", "labels"), [("int64", "int64s = [7, 2]"), ("string", 'strings = ["cat", "dog"]')]
)
def test_zip_map_gives_a_dict_for_each_row(key, labels):
    proto = parse(f"""(float[n, 2] x) => (seq(map({key}, float)) y) {{
        y = ai.onnx.ml.ZipMap<classlabels_{labels}>(x)
    }}""")
    executable = assert_agrees(proto, {"x": random(3, 2)})
    assert executable.outputs[0].kind == "sequence of maps"
    assert executable.run({"x": random(0, 2)})[0] == []


def test_a_dict_is_vectorized():
    proto = parse("""(map(string, float) x) => (float[1, 3] y) {
        y = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b", "c"]>(x)
    }""")
    executable = assert_agrees(proto, {"x": {"c": 2.0, "unknown": 5.0, "a": -1.5}})
    assert executable.run({"x": {}})[0].tolist() == [[0, 0, 0]]


@pytest.mark.parametrize("form", ["DENSE", "SPARSE"])
@pytest.mark.parametrize("to", ["float", "int64"])
def test_a_dict_is_cast_in_the_order_of_its_keys(form, to):
    proto = parse(f"""(map(int64, float) x) => ({to}[1, ?] y) {{
        y = ai.onnx.ml.CastMap<cast_to = "TO_{to.upper()}", map_form = "{form}", max_map = 5>(x)
    }}""")
    assert_agrees(proto, {"x": {3: 2.5, 0: -1.0, 1: 4.0}})


def with_sparse_weights(indices, shape):
    proto = parse("(float[2, 3] x) => (float[2, 3] y) { y = Add(x, w) }")
    values = helper.make_tensor("w", TensorProto.FLOAT, [2], [5, 7])
    places = helper.make_tensor("", TensorProto.INT64, np.shape(indices), np.ravel(indices))
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, shape))
    return proto


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_weights_are_made_dense(indices):
    assert_agrees(with_sparse_weights(indices, [2, 3]), {"x": random(2, 3)})


def test_sparse_weights_cannot_stray_or_exhaust_memory():
    with pytest.raises(kiln.ModelError, match=r"initializer 'w'.*lies outside"):
        kiln.parse_onnx(with_sparse_weights([1, 6], [2, 3]))
    with pytest.raises(kiln.UnsupportedError, match="too large to make dense"):
        kiln.parse_onnx(with_sparse_weights([1, 5], [2**20, 2**20]))


def test_pieces_whose_lengths_are_all_one_can_be_sizes():
    """This is how PyTorch writes repeat_interleave."""
    proto = parse("""(float[n, 2] x, int64[n] repeats) => (float[?, 2] y) {
        count = Shape(repeats)
        ones = ConstantOfShape<value = int64[1] {1}>(count)
        rows = SplitToSequence(x, ones)
        counts = SplitToSequence(repeats, ones)
        nothing = SequenceEmpty()
        runs = Loop(count, "", nothing) <body = trip (int64 i, bool go, seq(float[?, 2]) before)
                => (bool more, seq(float[?, 2]) after) {
            row = SequenceAt(rows, i)
            times = SequenceAt(counts, i)
            width = Constant<value_ints = [2]>()
            shape = Concat<axis = 0>(times, width)
            copies = Expand(row, shape)
            after = SequenceInsert(before, copies)
            more = Identity(go)
        }>
        y = ConcatFromSequence<axis = 0>(runs)
    }""")
    x = np.arange(6, dtype=np.float32).reshape(3, 2)
    assert_agrees(
        proto, {"x": x, "repeats": np.array([2, 0, 3])}, {"x": x[:1], "repeats": np.array([1])}
    )


def test_a_sparse_table_may_be_far_larger_than_its_file():
    table = numpy_helper.from_array(np.float32([5, 7])), numpy_helper.from_array(np.array([3, 9]))
    proto = parse("(int64[n] i) => (float[] y) { y = Gather(t, i) }")
    sparse = helper.make_sparse_tensor(*table, [40_000_000])
    proto.graph.node.insert(0, helper.make_node("Constant", [], ["t"], sparse_value=sparse))
    assert interpret(kiln.parse_onnx(proto), {"i": np.array([3, 4, 9])})[0].tolist() == [5, 0, 7]


@pytest.mark.parametrize(
    "appending",
    [
        "t = SequenceInsert(s, p)",
        "u = SequenceInsert(s, p)  v = SequenceInsert(u, x)  t = Identity(v)",
        """odd = Mod(i, two)  b = Cast<to = 9>(odd)  t = If(b) <
            then_branch = g () => (seq(float[]) u) { u = SequenceInsert(s, p) },
            else_branch = h () => (seq(float[]) v) { v = Identity(s) }>""",
        """t = Loop(i, go, s) <body = g (int64 j, bool d, seq(float[]) u)
            => (bool e, seq(float[]) v) { e = Identity(d)  v = SequenceInsert(u, p) }>""",
    ],
)
def test_a_loop_that_appends_unequal_tensors_does_not_carry_them(appending):
    """What a loop carries is copied in each trip, which would make the time quadratic."""
    text = f"""(float[n, 2] x, int64 trips) => (seq(float[]) all, float[] y) {{
        first = SequenceConstruct(x)
        all = Loop(trips, go, first) <body = f (int64 i, bool c, seq(float[]) s)
            => (bool more, seq(float[]) t) {{
            more = Identity(c)  end = Unsqueeze(i, zero)  p = Slice(x, zero, end)  {appending} }}>
        y = ConcatFromSequence<axis = 0>(all) }}"""
    proto = parse(text, go=True, zero=[0], two=2)
    feeds = [{"x": random(30, 2), "trips": np.array(trips)} for trips in (0, 1, 40)]
    assert_agrees(proto, *feeds)
    loops = [x for x in kiln.parse_onnx(proto)._graph.all_nodes() if x.op is ops.LOOP]
    assert {loop.attrs["carried"] for loop in loops} == {0}


def test_tensors_of_length_zero_need_not_fit_those_that_they_are_joined_to():
    proto = parse("(seq(float[?, ?]) s) => (float[] y) { y = ConcatFromSequence<axis = 1>(s) }")
    executable = assert_agrees(
        proto, {"s": [random(5, 0), random(2, 3), random(1, 0), random(2, 1)]}
    )
    with pytest.raises(kiln.InputError, match="must fit"):
        executable.run({"s": [random(5, 1), random(2, 3)]})


def test_a_trip_over_unequal_pieces_does_no_work_that_grows_with_their_number():
    text = """(float[n, 16] x) => (float[] y) {
        parts = SplitToSequence(x, ten)  count = SequenceLength(parts)  none = SequenceEmpty()
        all = Loop(count, go, none) <body = b (int64 i, bool c, seq(float[]) s)
            => (bool more, seq(float[]) t) {
            more = Identity(c)  p = SequenceAt(parts, i)  t = SequenceInsert(s, p) }>
        y = ConcatFromSequence<axis = 0>(all) }"""
    proto = parse(text, ten=10, go=True)
    assert_agrees(proto, {"x": random(35, 16)})
    graph = kiln.parse_onnx(proto)._graph
    [body], [n] = fused_graph(graph, TARGET).bodies.values(), graph.input_symbols

    def stored_by_a_trip(rows):
        sizes = [group.root.size for group in body.groups]
        return sum(evaluate(x, dict.fromkeys(symbols_of(x), 2) | {n: rows}) for x in sizes)

    assert stored_by_a_trip(100) == stored_by_a_trip(1_000_000)
