"""If, Loop and Scan."""

import re
import warnings

import numpy as np
import pytest
from frontend.flows import assert_agrees, parse
from frontend.models import assert_same, random
from onnx import TensorProto, numpy_helper
from onnx.backend.test.loader import load_model_tests

import tensorkiln as kiln
from tensorkiln import ops

YES, NO = np.array(True), np.array(False)


def test_the_standards_own_cases_pass_natively():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = load_model_tests(kind="node")
    wanted = "test_(if|loop|scan|sequence|optional|identity|split_to_sequence)"
    cases = [case for case in cases if re.match(wanted, case.name)]
    assert len(cases) >= 40
    for case in cases:
        executable = kiln.compile(case.model, threads=1)
        for given, expected in case.data_sets:
            feeds = {spec.name: x for spec, x in zip(executable.inputs, given, strict=True)}
            assert_same(list(executable.run(feeds)), list(expected))


def test_a_branchs_requirements_only_bind_the_runs_that_take_it():
    proto = parse("""(bool c, float[n] x) => (float[?, ?] y) <int64[2] s = {2, 3}, int64 a = {0}> {
        y = If(c) <then_branch = t () => (float[?, ?] u) { u = Reshape(x, s) },
                   else_branch = e () => (float[?, ?] v) { v = Unsqueeze(x, a) }>
    }""")
    executable = assert_agrees(proto, {"c": YES, "x": random(6)}, {"c": NO, "x": random(5)})
    assert kiln.parse_onnx(proto)._graph.input_requirements == ()
    with pytest.raises(kiln.InputError, match=r"node 'u' \(Reshape\)"):
        executable.run({"c": YES, "x": random(5)})


GROWING = """(int64 n, bool c, float[k] x) => (float[?] y, float[?] sums, float[?] same)
    <float most = {20}> {
    y, same, sums = Loop(n, c, x, x) <body = b (int64 i, bool go, float[?] s, float[?] t)
            => (bool on, float[?] longer, float[?] kept, float total) {
        more = Abs(x)
        longer = Concat<axis = 0>(s, more)
        total = ReduceSum<keepdims = 0>(longer)
        on = Less(total, most)
        kept = Identity(t)
    }>
}"""


def test_a_loops_state_may_grow_until_its_condition_fails():
    trips = [(0, YES), (3, YES), (2**63 - 1, YES), (3, NO), (-1, YES)]
    assert_agrees(parse(GROWING), *({"n": np.array(n), "c": c, "x": random(3)} for n, c in trips))


def test_carried_values_may_swap_and_be_stacked_as_they_are():
    proto = parse("""(int64 n, float[2] a, float[2] b)
            => (float[2] p, float[2] q, float[?, 2] olds, float[?, 2] outers, int64[?] trips) {
        p, q, olds, outers, trips = Loop(n, "", a, b)
            <body = body (int64 i, bool go, float[2] s, float[2] t)
                => (bool on, float[2] s2, float[2] t2, float[2] old, float[2] outer, int64 trip) {
            on = Identity(go)
            s2 = Identity(t)
            t2 = Identity(s)
            old = Identity(s)
            outer = Identity(a)
            trip = Identity(i)
        }>
    }""")
    assert_agrees(proto, *({"n": np.array(n), "a": random(2), "b": -random(2)} for n in (1, 2, 5)))
    [loop] = (node for node in kiln.parse_onnx(proto)._graph.nodes if node.op is ops.LOOP)
    assert not loop.attrs["conditional"]


def test_a_loop_that_makes_no_trip_may_have_an_invalid_body():
    proto = parse("""(float[0, 3] x, float[3] a) => (float[3] y, float[?, 3] rows) {
        n = Shape<end = 1>(x)
        y, rows = Loop(n, "", a) <body = b (int64 i, bool go, float[3] s)
                => (bool on, float[3] t, float[3] row) {
            on = Identity(go)
            row = Gather(x, i)
            t = Add(s, row)
        }>
    }""")
    assert_agrees(proto, {"x": random(0, 3), "a": random(3)})


def test_a_loop_may_change_the_rank_of_its_state():
    proto = parse("""(int64 n, float[k] x) => (float[] y) <int64[1] front = {0}> {
        y = Loop(n, "", x) <body = b (int64 i, bool go, float[] s) => (bool on, float[] t) {
            on = Identity(go)
            flat = Flatten<axis = 0>(s)
            t = Add(flat, flat)
        }>
    }""")
    executable = kiln.compile(proto, threads=1)
    assert_same(executable.run({"n": 0, "x": random(3)})[0], random(3))
    assert_same(executable.run({"n": 2, "x": random(3)})[0], 4 * random(1, 3))


@pytest.mark.parametrize(("axes", "directions"), [((0, 0), (0, 0)), ((1, -1), (1, 0))])
def test_scan_follows_its_axes_and_directions(axes, directions):
    proto = parse(f"""(float[?] start, float[?, ?] a, float[?, ?] b) => (float[?] y, float[?, ?] z,
            float[?, ?] w) {{
        y, z, w = Scan(start, a, b) <num_scan_inputs = 2,
            scan_input_axes = {list(axes)}, scan_input_directions = {list(directions)},
            scan_output_axes = [0, {axes[0]}], scan_output_directions = {list(directions[::-1])},
            body = body (float[?] s, float[?] u, float[?] v)
                    => (float[?] t, float[?] p, float[?] q) {{
                p = Mul(s, u)
                t = Add(p, v)
                q = Identity(t)
            }}>
    }}""")
    shape = (3, 5) if axes[0] else (5, 3)
    assert_agrees(proto, {"start": random(3), "a": random(*shape), "b": random(*shape, seed=1)})


def test_the_first_scan_has_batches_and_lengths():
    text = """(int64[b] lengths, float[b, 2] start, float[b, t, 2] x)
            => (float[b, 2] y, float[b, t, 2] z) {
        y, z = Scan(lengths, start, x) <num_scan_inputs = 1, directions = [1],
            body = body (float[2] s, float[2] u) => (float[2] t, float[2] q) {
                t = Add(s, u)
                q = Identity(t)
            }>
    }"""
    feeds = {"lengths": np.array([4, 1, 3]), "start": random(3, 2), "x": random(3, 4, 2)}
    assert_agrees(parse(text, opset=8), feeds)


def squeezing(source, result):
    """How PyTorch exports `squeeze(1)` when that size may vary."""
    return f"""
        {result}_size = Shape<start = 1, end = 2>({source})
        {result}_unit = Equal({result}_size, one)
        {result} = If({result}_unit) <
            then_branch = t () => (float[] {result}_a) {{ {result}_a = Squeeze({source}, one) }},
            else_branch = e () => (float[] {result}_b) {{ {result}_b = Identity({source}) }}>
    """


def test_an_output_may_have_either_rank():
    text = f"(float[n, m] x) => (float[] y, float[n, m] z) {{ {squeezing('x', 's')}"
    proto = parse(text + "y = Relu(s) z = Neg(x) }", one=[1])
    executable = assert_agrees(proto, {"x": random(3, 1)}, {"x": random(3, 2)})
    assert [spec.shape for spec in executable.outputs] == [("...",), ("n", "m")]


def test_a_rank_that_the_rest_cannot_take_fails_only_its_own_runs():
    text = f"(float[n, m, 4] x) => (float[] y) {{ {squeezing('x', 's')}"
    proto = parse(text + "y = Transpose<perm = [1, 0]>(s) }", one=[1])
    executable = assert_agrees(proto, {"x": random(3, 1, 4)})
    assert executable.outputs[0].shape == (4, "n")
    with pytest.raises(kiln.InputError, match=r"node 'y' \(Transpose\)"):
        executable.run({"x": random(3, 2, 4)})


def test_a_varying_rank_leaves_a_branch_within_a_branch():
    text = f"""(bool c, float[n, m] x) => (int64[?] y) {{
        inner = If(c) <then_branch = t () => (float[] r) {{ {squeezing("x", "s")} r = Exp(s) }},
                       else_branch = e () => (float[] q) {{ q = ReduceSum<keepdims = 0>(x) }}>
        y = Shape(inner)
    }}"""
    cases = [(YES, 1), (YES, 2), (NO, 1)]
    assert_agrees(parse(text, one=[1]), *({"c": c, "x": random(3, m)} for c, m in cases))


def test_copies_for_ranks_have_a_limit(monkeypatch):
    monkeypatch.setattr("tensorkiln.frontend.onnx.importer.MAX_COPIES_FOR_RANKS", 32)
    independent = [squeezing("x", f"s{k}") + f"f{k} = Neg(s{k})" for k in range(12)]
    outputs = ", ".join(f"f{k}" for k in range(12))
    wide = f"(float[n, m] x) => (float[] y) {{ {' '.join(independent)} y = Sum({outputs}) }}"
    with pytest.raises(kiln.UnsupportedError, match="more than 32 cases of ranks"):
        kiln.parse_onnx(parse(wide, one=[1]))


def test_loops_within_loops_cannot_multiply_without_limit(monkeypatch):
    monkeypatch.setattr("tensorkiln.frontend.onnx.importer.MAX_INLINED_NODES", 1000)
    inner = "r20 = Identity(x)"
    for k in reversed(range(20)):
        inner = f"""r{k} = Loop(n, "", x) <body = b (int64 i, bool go, float[?] s{k})
            => (bool go, float[?] t{k}) {{ {inner} t{k} = Concat<axis = 0>(s{k}, r{k + 1}) }}>"""
    with pytest.raises(kiln.ModelError, match="expand to more than 1000"):
        kiln.parse_onnx(parse(f"(int64 n, float[1] x) => (float[?] r0) {{ {inner} }}"))


def branching(then, otherwise):
    return f"""(bool c, float[n, 64] x) => (float[n, ?] y) {{
        y = If(c) <then_branch = t () => (float[n, ?] a) {{ {then} }},
                   else_branch = e () => (float[n, ?] b) {{ {otherwise} }}>
    }}"""


def test_what_both_branches_lack_is_in_one_report():
    proto = parse(branching("a = Mystery(x)", 'b = Gelu<approximate = "guess">(x)'))
    with pytest.raises(kiln.UnsupportedError, match=r"Mystery: once.*\n.*'guess': once"):
        kiln.parse_onnx(proto)


def test_a_damaged_weight_in_a_branch_is_refused_at_once():
    proto = parse(branching("a = Add(x, w)", "b = Neg(x)"))
    weights = proto.graph.node[0].attribute[0].g.initializer
    weights.add(name="w", data_type=TensorProto.FLOAT, dims=[64], raw_data=b"1234")
    with pytest.raises(kiln.ModelError, match=r"initializer 'w'.*needs 256 bytes"):
        kiln.parse_onnx(proto)


@pytest.mark.parametrize("inside", [False, True], ids=["outside", "inside"])
def test_a_merged_decoder_packs_each_weight_once(inside):
    def side(name, past):
        return f"""k_{name} = MatMul(x, w)
            {name}_keys = Concat<axis = 0>({past} k_{name})
            tied_{name} = Transpose(table)
            mean_{name} = ReduceMean({name}_keys, zero)
            mixed_{name} = Add(k_{name}, mean_{name})
            {name} = MatMul(mixed_{name}, tied_{name})"""

    weights = {"w": random(128, 128) / 16, "table": random(256, 128) / 16}
    text = f"""(bool[1] use_cache_branch, float[n, 128] x, float[p, 128] past)
            => (float[n, 256] logits, float[?, 128] present) {{
        logits, present = If(use_cache_branch) <
            then_branch = t () => (float[] a, float[] a_keys) {{ {side("a", "past,")} }},
            else_branch = e () => (float[] b, float[] b_keys) {{ {side("b", "")} }}>
    }}"""
    proto = parse(text, zero=[0], **({} if inside else weights))
    for attribute in proto.graph.node[0].attribute if inside else ():
        attribute.g.initializer.extend(numpy_helper.from_array(x, n) for n, x in weights.items())
    executable = assert_agrees(
        proto,
        {"use_cache_branch": np.array([False]), "x": random(5, 128), "past": random(0, 128)},
        {"use_cache_branch": np.array([True]), "x": random(1, 128), "past": random(5, 128)},
    )
    assert len(executable._image.weights) < 1.2 * sum(x.nbytes for x in weights.values())


def test_what_a_size_is_measured_from_has_an_origin():
    proto = parse("(float[n] x) => (int64[1, ?] y) { y = NonZero(x) }")
    assert {node.origin for node in kiln.parse_onnx(proto)._graph.nodes} == {
        "input 'x'",
        "node 'y' (NonZero)",
    }


def test_branches_and_loops_nest_and_see_every_level_around_them():
    proto = parse(
        """(int64 n, float[k, 4] x) => (float[?, 4] y) <int64 two = {2}> {
        y = Loop(n, "", x) <body = b (int64 i, bool go, float[?, 4] s) => (bool on, float[?, 4] t) {
            on = Identity(go)
            rest = Mod(i, two)
            odd = Cast<to = 9>(rest)
            t = If(odd) <
                then_branch = p () => (float[?, 4] u) { u = Concat<axis = 0>(s, x) },
                else_branch = q () => (float[?, 4] v) {
                    v = Loop(i, "", s) <body = c (int64 j, bool go2, float[?, 4] h)
                            => (bool on2, float[?, 4] g) {
                        on2 = Identity(go2)
                        product = MatMul(h, w)
                        g = Tanh(product)
                    }>
                }>
        }>
    }""",
        w=random(4, 4) / 2,
    )
    assert_agrees(proto, *({"n": np.array(n), "x": random(2, 4)} for n in (0, 1, 5)))
