"""Layers with a state of fixed size, and their gates, against ONNX Runtime."""

import numpy as np
import pytest
from frontend.contrib import Fixed, assert_agrees, check, floats, one_node, session_of
from frontend.models import run

import tensorkiln as kiln

DEPTH, WIDTH = 8, 12
RULES = ["linear", "gated", "delta", "gated_delta"]


@pytest.mark.parametrize("has_past", [False, True])
@pytest.mark.parametrize(("taps", "dilation"), [(4, 1), (3, 2), (1, 1)])
@pytest.mark.parametrize("channels", [None, (6,), (2, 3)], ids=["first", "last", "two last"])
def test_causal_convolution(has_past, taps, dilation, channels):
    def operands(batch, length):
        def signal(count):
            return floats(batch, count, *channels) if channels else floats(batch, 6, count)

        extras = [Fixed(floats(6)), signal((taps - 1) * dilation)] if has_past else []
        return [signal(length), Fixed(floats(6, 1, taps)), *extras]

    options = {"dilation": dilation, "channels_last": int(bool(channels)), "outputs": 2}
    activation = "silu" if has_past else "none"
    check("CausalConvWithState", operands, activation=activation, native=taps == 4, **options)


def recurrence(batch, length, rule="gated_delta", heads=(4, 2, 2), decays=1, past=True, rates=0):
    queries, keys, values = heads
    return [
        floats(batch, length, queries * DEPTH),
        floats(batch, length, keys * DEPTH) / 4,
        floats(batch, length, values * WIDTH),
        floats(batch, values, DEPTH, WIDTH) if past else None,
        -np.abs(floats(batch, length, values * decays)) if "gated" in rule else None,
        1 / (1 + np.exp(floats(batch, length, rates or values))) if "delta" in rule else None,
    ]


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("heads", [(2, 2, 2), (4, 2, 2), (2, 2, 4), (8, 2, 4)], ids=str)
@pytest.mark.parametrize("form", [{}, {"decays": DEPTH, "past": False, "rates": 1}], ids=str)
def test_linear_attention(rule, heads, form):
    options = {"q_num_heads": heads[0], "kv_num_heads": heads[2], "scale": 0.3 * bool(form)}
    check(
        "LinearAttention",
        lambda *sizes: recurrence(*sizes, rule, heads, **form),
        update_rule=rule,
        outputs=2,
        native=heads == (4, 2, 2),
        **options,
    )


def test_a_prompt_gives_the_same_bits_as_its_tokens_one_at_a_time():
    cases = [recurrence(2, 5), recurrence(1, 1)]
    proto, [feeds, _] = one_node("LinearAttention", cases, 2, q_num_heads=4, kv_num_heads=2)
    executable, state = kiln.compile(proto), feeds["x3"]
    whole, last = executable.run(feeds)
    for n in range(5):
        y, state = executable.run({k: x[:, n : n + 1] for k, x in feeds.items()} | {"x3": state})
        np.testing.assert_array_equal(y, whole[:, n : n + 1])
    np.testing.assert_array_equal(state, last)


@pytest.mark.parametrize("state_dtype", [np.float16, np.float32])
def test_the_standard_operator_keeps_the_states_own_dtype(state_dtype):
    halves = [x.astype(np.float16) for x in recurrence(2, 5)]
    halves[3] = halves[3].astype(state_dtype)
    options = {"outputs": 2, "q_num_heads": 4, "kv_num_heads": 2}
    proto, [feeds] = one_node("LinearAttention", [halves], domain="", version=27, **options)
    wide, [given] = one_node("LinearAttention", [list(map(np.float32, halves))], **options)
    (y, state), expected = kiln.compile(proto).run(feeds), session_of(wide).run(None, given)
    assert_agrees(y, expected[0].astype(np.float16))
    assert_agrees(state, expected[1].astype(state_dtype))


def test_no_new_tokens_leave_the_states_as_they_are():
    cases = [[floats(2, 6, n), Fixed(floats(6, 1, 4)), None, floats(2, 6, 3)] for n in (0, 2)]
    proto, [feeds, _] = one_node("CausalConvWithState", cases, 2)
    y, state = kiln.compile(proto).run(feeds)
    assert y.shape == (2, 6, 0)
    np.testing.assert_array_equal(state, feeds["x3"])

    cases = [recurrence(2, n) for n in (0, 3)]
    proto, [feeds, _] = one_node("LinearAttention", cases, 2, q_num_heads=4, kv_num_heads=2)
    y, state = kiln.compile(proto).run(feeds)
    assert y.shape == (2, 0, 4 * WIDTH)
    np.testing.assert_array_equal(state, feeds["x3"])


@pytest.mark.parametrize(("rule", "missing"), [("gated", "decay"), ("delta", "beta")])
def test_a_rule_needs_its_gates(rule, missing):
    options = {"q_num_heads": 4, "kv_num_heads": 2, "update_rule": rule}
    proto, _ = one_node("LinearAttention", [recurrence(1, 2, "linear")], **options)
    with pytest.raises(kiln.ModelError, match=f"{rule} needs a {missing}"):
        kiln.parse_onnx(proto)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
class TestGates:
    @pytest.mark.parametrize("outputs", [1, 2])
    def test_decay_and_rate(self, dtype, outputs):
        def operands(batch, length):
            a, b = 30 * floats(2, batch, length, 4, dtype=dtype)
            return [a, Fixed(floats(4)), Fixed(floats(4)), b if outputs == 2 else None]

        check("LinearAttentionGate", operands, outputs=outputs, native=True)

    @pytest.mark.parametrize("activation", ["silu", "swish", "sigmoid"])
    def test_norm(self, dtype, activation):
        def operands(batch, length):
            x, gate = floats(2, batch, length, 24, dtype=dtype)
            return [x, Fixed(floats(8, dtype=dtype)), gate]

        check("GatedRMSNorm", operands, activation=activation, epsilon=0.1, native=True)

    def test_sum(self, dtype):
        check("GatedAdd", lambda *n: [*floats(2, *n, 8, dtype=dtype), floats(*n, 1, dtype=dtype)])


def test_a_sum_whose_gate_is_projected():
    """ONNX Runtime has this only on GPUs."""
    x, y, gate, weights = floats(3, 8), floats(3, 8), floats(3, 5), floats(5, 1)
    proto, [feeds] = one_node("GatedAdd", [[x, y, gate, weights]])
    assert_agrees(run(proto, **feeds)["y0"], x + y / (1 + np.exp(-gate @ weights)))
