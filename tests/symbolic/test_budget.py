"""Sizes stay small, however a model makes them, and a compile's work grows linearly."""

import sys

import numpy as np
import onnx.parser
import pytest
from frontend.models import assert_same, random, session_of
from harness import assert_matches_interpreter, compiled
from onnx import numpy_helper
from random_graphs import random_graph, random_runs

import tensorkiln as kiln
from tensorkiln import InputError, ops
from tensorkiln.symbolic import Derived, Symbol, budget, derived, evaluate, hint, substitute


def parse(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> g {text}')
    tensors = (numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    model.graph.initializer.extend(tensors)
    return model


def chain(step, count, shape, **weights):
    """`step` makes v{j} from v{i}. Its other values must end in {i}."""
    nodes = " ".join(step.format(i=i, j=i + 1) for i in range(count))
    return parse(f"(float[{shape}] v0) => (float[] v{count}) {{ {nodes} }}", **weights)


def assert_runs_like_onnxruntime(model, *feeds, executable=None):
    session, executable = session_of(model), executable or kiln.compile(model)
    for each in feeds:
        assert_same(list(executable.run(each)), session.run(None, each))


# Pad to whole windows of 7, cut them out, merge them again with -1, and crop.
SWIN_BLOCK = """
    hw{i} = Shape<start=1, end=3>(v{i})  r{i} = Mod(hw{i}, w)  d{i} = Sub(w, r{i})
    m{i} = Mod(d{i}, w)  pads{i} = Concat<axis=0>(zeros, m{i}, zero)  p{i} = Pad(v{i}, pads{i})
    hp{i} = Shape<start=1, end=2>(p{i})  wp{i} = Shape<start=2, end=3>(p{i})
    h{i} = Div(hp{i}, w)  x{i} = Div(wp{i}, w)
    s{i} = Concat<axis=0>(any, h{i}, w, x{i}, w, c)  a{i} = Reshape(p{i}, s{i})
    b{i} = Transpose<perm=[0, 1, 3, 2, 4, 5]>(a{i})  e{i} = Reshape(b{i}, windows)
    f{i} = Softmax<axis=1>(e{i})  t{i} = Concat<axis=0>(any, h{i}, x{i}, w, w, c)
    g{i} = Reshape(f{i}, t{i})  k{i} = Transpose<perm=[0, 1, 3, 2, 4, 5]>(g{i})
    u{i} = Concat<axis=0>(any, hp{i}, wp{i}, c)  l{i} = Reshape(k{i}, u{i})
    n{i} = Slice(l{i}, starts, hw{i}, axes)  v{j} = Add(n{i}, v{i})
"""


def test_windows_that_are_padded_merged_and_cropped_leave_the_sizes_as_they_were():
    lists = {"zeros": [0] * 5, "windows": [-1, 49, 3], "starts": [0, 0], "axes": [1, 2]}
    model = chain(SWIN_BLOCK, 12, "b, h, w, 3", w=[7], zero=[0], any=[-1], c=[3], **lists)
    assert kiln.parse_onnx(model).outputs[0].shape == ("b", "h", "w", 3)
    shapes = [(1, 7, 14, 3), (2, 9, 1, 3), (3, 20, 15, 3)]
    assert_runs_like_onnxruntime(model, *({"v0": random(*shape)} for shape in shapes))


THINNING = """
    a{i} = Slice(v{i}, one, far, zero, two)  b{i} = Slice(v{i}, zero, last, zero, three)
    v{j} = Concat<axis=0>(a{i}, b{i}, k)
"""
BOUNDS = {"zero": [0], "one": [1], "two": [2], "three": [3], "last": [-1], "far": [1000]}


def thinning(count):
    return chain(THINNING, count, "n", k=np.float32([1, 2]), **BOUNDS)


def test_sizes_that_never_simplify_are_computed_as_the_model_runs():
    model = thinning(30)
    feeds = [{"v0": random(n)} for n in (0, 1, 13, 2500)]
    executable = kiln.compile(model)
    assert_runs_like_onnxruntime(model, *feeds, executable=executable)
    for recompile in (False, True):
        loaded = kiln.load_buffer(kiln.save_buffer(executable), recompile=recompile)
        assert_runs_like_onnxruntime(model, *feeds, executable=loaded)


def test_a_size_that_is_squared_again_and_again():
    step = 's{i} = Einsum<equation="i,j->ij">(v{i}, v{i})  v{j} = Reshape(s{i}, flat)'
    executable = kiln.compile(chain(step, 40, "n", flat=[-1]))
    assert executable.run({"v0": np.float32([-1])})[0].tolist() == [1]
    with pytest.raises(MemoryError, match="would have"):
        executable.run({"v0": random(2)})


def test_pads_that_come_from_data_on_many_axes():
    nodes = "p = Pad(x, pads)  i = ArgMax<axis=1>(p)  y = GatherElements<axis=1>(p, i)"
    model = parse(f"(float[a,b,c,d,e] x, int64[10] pads) => (float[] y) {{ {nodes} }}")
    pads = ([0] * 10, [1, 0, -1, 2, 0, 0, 3, 1, -1, 2])
    feeds = ({"x": random(2, 3, 4, 2, 3), "pads": np.array(each)} for each in pads)
    assert_runs_like_onnxruntime(model, *feeds)


def test_a_chain_of_derived_sizes_may_be_deeper_than_the_stack():
    n, m = Symbol("n"), Symbol("m")
    size = n
    for _ in range(2 * sys.getrecursionlimit()):
        size = derived(size + 1)
    assert isinstance(size, Derived)
    expected = 2 * sys.getrecursionlimit()
    assert evaluate(size, {n: 5}) == substitute(size, {n: 5}) == expected + 5
    assert evaluate(substitute(size, {n: 2 * m}), {m: 4}) == expected + 8
    assert hint(size) == expected + hint(n)


def accepts(graph, inputs):
    try:
        ops.interpret(graph, inputs)
    except InputError:
        return False
    return True


@pytest.mark.parametrize("seed", range(12))
def test_a_random_graph_is_right_when_every_formula_is_over_budget(seed, monkeypatch):
    graph = random_graph(seed, intricate=seed % 4 == 0)
    runs = [inputs for inputs in random_runs(graph, seed) if accepts(graph, inputs)]
    monkeypatch.setattr(budget, "MAX_PRODUCT_TERMS", 1)
    monkeypatch.setattr(budget, "MAX_WEIGHT", 1)
    model = compiled(kiln.load_buffer(kiln.save_buffer(kiln.Program(graph)))._graph)
    for inputs in runs:
        assert_matches_interpreter(model, **inputs)


def joining(count, operator="Concat<axis=0>"):
    inputs = ", ".join(f"float[n{i}, m{i}] x{i}" for i in range(count))
    names = ", ".join(f"x{i}" for i in range(count))
    return parse(f"({inputs}) => (float[] y) {{ y = {operator}({names}) }}")


def test_a_concat_of_two_thousand_inputs():
    feeds = {f"x{i}": random(i % 3, 5, seed=i) for i in range(2000)}
    joined = kiln.compile(joining(2000)).run(feeds)[0]
    np.testing.assert_array_equal(joined, np.concatenate(list(feeds.values())))


def filtering(count):
    return chain("a{i} = Less(v{i}, z)  v{j} = Compress(v{i}, a{i})", count, "n", z=np.float32(1))


def calls_to_compile(model):
    calls = 0

    def count(*_):
        nonlocal calls
        calls += 1

    sys.setprofile(count)
    try:
        kiln.compile(model)
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.parametrize(("family", "size"), [(joining, 128), (thinning, 20), (filtering, 16)])
def test_the_work_of_a_compile_grows_linearly(family, size):
    kiln.compile(family(2))
    assert calls_to_compile(family(4 * size)) < 4.4 * calls_to_compile(family(size))
