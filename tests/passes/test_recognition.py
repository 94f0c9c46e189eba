import numpy as np
import pytest
from harness import assert_close, graph_of, random_inputs

from tensorkiln import ops, passes
from tensorkiln.dtypes import float32, float64
from tensorkiln.graph import verify

HEADS = {"q": (2, 5, 4), "k": (2, 4, 5), "v": (2, 5, 5)}


def operators_after(run_pass, function, **inputs):
    """What is left, apart from views and sources, once it is sure that the meaning is kept."""
    before = graph_of(function, **inputs)
    after = run_pass(passes.simplify(before))
    verify(after)
    given = random_inputs(before)
    for name, expected in ops.interpret(before, given).items():
        assert_close(ops.interpret(after, given)[name], expected)
    return [node.op.name for node in after.nodes if node.op.kind not in ("view", "source")]


def spelled_out(x, peak=("maximum", [1]), total=("add", [1]), power=ops.exp):
    powers = power(x - ops.reduce(x, *peak))
    return powers / ops.reduce(powers, *total)


def test_a_spelled_out_softmax_is_found():
    assert operators_after(passes.recognize_softmax, spelled_out, x=(4, 4)) == ["softmax"]


NOT_SOFTMAX = {
    "no maximum": lambda x: ops.exp(x) / ops.reduce(ops.exp(x), "add", [1]),
    "the minimum": lambda x: spelled_out(x, peak=("minimum", [1])),
    "the maximum of another axis": lambda x: spelled_out(x, peak=("maximum", [0])),
    "two axes": lambda x: spelled_out(x, ("maximum", [0, 1]), ("add", [0, 1])),
    "a product": lambda x: spelled_out(x, total=("mul", [1])),
    "another function": lambda x: spelled_out(x, power=ops.expm1),
}


@pytest.mark.parametrize("name", NOT_SOFTMAX)
def test_what_only_looks_like_softmax(name):
    assert "softmax" not in operators_after(passes.recognize_softmax, NOT_SOFTMAX[name], x=(4, 4))


def test_softmax_decomposes_into_primitives():
    operators = operators_after(passes.decompose, lambda x: ops.softmax(x, 0), x=(4, 4))
    assert operators == ["reduce", "sub", "exp", "reduce", "div", "mul"]


def attend(q, k, v, score=lambda s: s, weight=lambda w: w, axis=-1):
    return ops.matmul(weight(ops.softmax(score(ops.matmul(q, k)), axis)), v)


def in_double(scores):
    return ops.cast(ops.cast(scores, float64) / 3, float32)


ATTENTION = {
    "plain": attend,
    "scaled": lambda q, k, v: attend(q, k, v, lambda s: s / 3),
    "capped": lambda q, k, v: attend(q, k, v, lambda s: 2 * ops.tanh(s / 2)),
    "biased": lambda q, k, v: attend(q, k, v, lambda s: v + s),
    "masked": lambda q, k, v: attend(q, k, v, lambda s: ops.where(ops.less(s, -9), -np.inf, s)),
    "widened": lambda q, k, v: attend(q, k, v, in_double),
    "gated": lambda q, k, v: attend(q, k, v, weight=lambda w: w * v),
    "regrouped": lambda q, k, v: attend(
        q, k, ops.unsqueeze(v, [1]), lambda s: ops.unsqueeze(s, [1]) * 2
    ),
}


@pytest.mark.parametrize("name", ATTENTION)
def test_attention_is_found_however_the_scores_are_treated(name):
    assert operators_after(passes.recognize_attention, ATTENTION[name], **HEADS) == ["attention"]


def test_attention_is_found_around_a_softmax_of_flattened_rows():
    def function(q, k, v):
        scores = ops.matmul(q, k)
        rows = ops.reshape(scores, (scores.size // scores.shape[-1], scores.shape[-1]))
        return ops.matmul(ops.reshape(ops.softmax(rows, 1), scores.shape), v)

    def recognize(graph):
        return passes.recognize_attention(passes.recognize_softmax(graph))

    assert operators_after(recognize, function, **HEADS) == ["attention"]


def with_weights(q, k, v, use):
    scores = ops.matmul(q, k)
    weights = ops.softmax(scores, -1)
    return use(scores, weights, ops.matmul(weights, v))


def transposed(x):
    return ops.transpose(x, (0, 2, 1))


NOT_ATTENTION = {
    "a softmax of columns": lambda q, k, v: attend(q, k, v, axis=1),
    "transposed scores": lambda q, k, v: attend(q, k, v, transposed),
    "symmetrized scores": lambda q, k, v: attend(q, k, v, lambda s: s + transposed(s)),
    "centered scores": lambda q, k, v: attend(q, k, v, lambda s: s - ops.mean(s, [1])),
    "weights as an output": lambda q, k, v: with_weights(q, k, v, lambda s, w, y: (w, y)),
    "weights used again": lambda q, k, v: with_weights(q, k, v, lambda s, w, y: w + y),
    "scores used again": lambda q, k, v: with_weights(q, k, v, lambda s, w, y: s + y),
    "weights as values": lambda q, k, v: with_weights(q, k, v, lambda s, w, y: ops.matmul(w, w)),
    "scores as a gate": lambda q, k, v: with_weights(q, k, v, lambda s, w, y: ops.matmul(w * s, v)),
    "values for the whole batch": lambda q, k, v: attend(q, k, ops.narrow(v, 0, 0, 1)),
}


@pytest.mark.parametrize("name", NOT_ATTENTION)
def test_what_only_looks_like_attention(name):
    operators = operators_after(passes.recognize_attention, NOT_ATTENTION[name], **HEADS)
    assert "attention" not in operators


def test_one_attention_may_feed_or_mask_another():
    def stacked(q, k, v):
        first = attend(q, k, v)
        return attend(q, k, first, lambda scores: scores + first)

    def apart(q, k, v, other):
        first = attend(other, k, v)
        return attend(q, k, first, lambda scores: scores + first)

    operators_after(passes.recognize_attention, stacked, **HEADS)
    operators = operators_after(passes.recognize_attention, apart, **HEADS, other=HEADS["q"])
    assert operators == ["attention", "attention"]


def test_a_mask_may_itself_be_a_product():
    def relative(q, k, v, positions):
        return attend(q, k, v, lambda scores: scores + ops.matmul(q, positions))

    operators = operators_after(passes.recognize_attention, relative, **HEADS, positions=(4, 5))
    assert operators == ["matmul", "attention"]


def attention_in(function, length="n", past="past"):
    def model(q, cache):
        keys = ops.concat([cache, q], 1)
        return ops.matmul(function(ops.matmul(q, ops.swap_last(keys)), cache.shape[1]), keys)

    graph = graph_of(model, q=(2, length, 4), cache=(2, past, 4))
    found = passes.recognize_attention(passes.recognize_softmax(passes.simplify(graph)))
    inputs = random_inputs(graph, n=6, past=3)
    assert_close(ops.interpret(found, inputs)["y"], ops.interpret(graph, inputs)["y"])
    [node] = (x for x in found.nodes if x.op is ops.ATTENTION)
    return node


def shifted(scores):
    return scores - ops.reduce(scores, "maximum", [-1])


def total(powers):
    return ops.reduce(powers, "add", [-1])


@pytest.mark.parametrize(
    "softmax",
    [
        lambda x: (e := ops.exp(shifted(x))) * (1 / total(e)),
        lambda x: (1 / total(e := ops.exp(shifted(x)))) * e,
        lambda x: ops.exp((s := shifted(x)) - ops.log(total(ops.exp(s)))),
    ],
)
def test_a_softmax_is_known_by_its_meaning(softmax):
    assert attention_in(lambda scores, _: softmax(scores)).attrs["weight"].is_identity


def distance(scores, past):
    """How far each key lies behind each query."""
    return ops.positions(scores.shape, 1) + ops.dims(past) - ops.positions(scores.shape, 2)


def hidden_unless(is_seen):
    return ops.where(is_seen, ops.constant(np.float32(0)), -np.inf)


MASKS = {
    "select": (lambda x, d: ops.where(ops.less(d, 0), -np.inf, x), (-1, -1)),
    "additive": (lambda x, d: x * 0.5 + hidden_unless(ops.less_equal(0, d)), (-1, -1)),
    "window": (
        lambda x, d: ops.where(
            ops.bit_and(ops.less(d, 4), ops.bit_not(ops.less(d, 0))), x, -np.inf
        ),
        (3, -1),
    ),
    "finite": (lambda x, d: ops.where(ops.less(d, 0), -9.0, x), None),
    "blind at first": (lambda x, d: ops.where(ops.less(d, 5), -np.inf, x), None),
    "strided": (lambda x, d: ops.where(ops.less(d + d, 0), -np.inf, x), None),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_that_is_proved_causal_becomes_the_operators_own(name):
    mask, window = MASKS[name]
    node = attention_in(lambda x, past: ops.softmax(mask(x, distance(x, past)), -1))
    assert (node.attrs.get("causal", False), node.attrs.get("window")) == (bool(window), window)
    assert len(node.attrs["score"].parameters) == (1 if window else 2)


@pytest.mark.parametrize(
    ("after", "is_skipped"),
    [
        (lambda p, _: ops.where(ops.is_nan(p), 0, p) * 2, True),
        (lambda p, _: ops.clip(p, 0.05, 1), False),
        (lambda p, d: p + ops.cast(d, p.dtype), False),
    ],
)
def test_hidden_keys_are_skipped_only_if_their_weights_stay_zero(after, is_skipped):
    def weights(x, past):
        d = distance(x, past)
        return after(ops.softmax(MASKS["select"][0](x, d), -1), d)

    assert attention_in(weights).attrs.get("causal", False) == is_skipped


def test_a_folded_triangle_is_causal_too():
    triangle = ops.constant(np.where(np.tri(6, 9, 3), 0, -np.inf).astype(np.float32))
    assert attention_in(lambda x, _: ops.softmax(x + triangle, -1), 6, 3).attrs["causal"]


def test_one_head_of_one_sequence_is_attention_too():
    def model(x):
        return ops.matmul(ops.softmax(ops.matmul(x, ops.swap_last(x)), -1), x)

    found = passes.recognize_attention(passes.simplify(graph_of(model, x=(1, 1, "n", 4))))
    assert ops.ATTENTION in [node.op for node in found.nodes]
