"""Mixtures of experts, against ONNX Runtime."""

import itertools

import numpy as np
import pytest
from frontend.contrib import Fixed, assert_agrees, check, floats, one_node, quantized, session_of

import tensorkiln as kiln
from tensorkiln import ops, passes
from tensorkiln.backends.cpu.operators import GEMV
from tensorkiln.compiler.pipeline import fused_graph
from tensorkiln.compiler.target_lookup import find_target
from tensorkiln.frontend.onnx import import_model

EXPERTS, HIDDEN, INNER = 6, 64, 96
SWIGLU = {
    "activation_type": "swiglu",
    "swiglu_fusion": 1,
    "activation_alpha": 1.702,
    "activation_beta": 1.0,
    "swiglu_limit": 1.5,
}
ACTIVATIONS = [*({"activation_type": n} for n in ("relu", "gelu", "silu", "identity")), SWIGLU]


def layer_sizes(options):
    return [(INNER * (1 + ("swiglu_fusion" in options)), HIDDEN), (HIDDEN, INNER)]


def tokens(batch, length, dtype=np.float32):
    return [
        floats(batch, length, HIDDEN, dtype=dtype),
        floats(batch * length, EXPERTS, dtype=dtype),
    ]


def plain(options, dtype=np.float32):
    """The weights and the bias of each layer."""
    pairs = ((floats(EXPERTS, n, k) / 8, floats(EXPERTS, n)) for n, k in layer_sizes(options))
    return [x.astype(dtype) for pair in pairs for x in pair]


def packed(options, has_zeros=False, dtype=np.float32):
    layers, zeros = [], []
    for number, (n, k) in enumerate(layer_sizes(options), 1):
        bits = options.get(f"fc{number}_expert_weight_bits", options.get("expert_weight_bits", 4))
        shape = (n, k // options["block_size"]) if "block_size" in options else (n,)
        scales = (1 + np.abs(floats(EXPERTS, *shape))) / (4 << bits)
        layers += [quantized(EXPERTS, n, k * bits // 8), scales.astype(dtype)]
        layers.append(floats(EXPERTS, n, dtype=dtype))
        zeros.append(quantized(EXPERTS, *shape[:-1], -(-shape[-1] * bits // 8)))
    return [*map(Fixed, layers), *[None] * 3, *(Fixed(x) if has_zeros else None for x in zeros)]


def ours(op_type, operands, **options):
    proto, [feeds] = one_node(op_type, [operands], **options)
    return kiln.compile(proto).run(feeds)[0]


def theirs(op_type, operands, **options):
    proto, [feeds] = one_node(op_type, [operands], **options)
    return session_of(proto).run(None, feeds)[0]


@pytest.mark.parametrize("options", ACTIVATIONS, ids=lambda x: x["activation_type"])
@pytest.mark.parametrize(("k", "normalize"), [(1, 0), (3, 0), (3, 1), (EXPERTS, 1)])
def test_mixture(options, k, normalize):
    def operands(*sizes):
        return [*tokens(*sizes), *map(Fixed, plain(options))]

    native = options is SWIGLU and k == 3
    check("MoE", operands, k=k, normalize_routing_weights=normalize, native=native, **options)


@pytest.mark.parametrize("sizes", [[(7,)], [(1,)], [(7,), (1,), (40,)]], ids=str)
def test_packed_tokens_with_ties_and_weights_that_are_inputs(sizes):
    def operands(count):
        first, _, second, _ = plain({})
        return [floats(count, HIDDEN), np.rint(floats(count, EXPERTS)), first, None, second]

    check("MoE", operands, sizes=sizes, k=2, native=True)


def test_early_files_swap_the_weights_sizes_but_not_their_bytes():
    def operands(*sizes):
        arrays = [x.reshape(x.swapaxes(1, 2).shape) if x.ndim == 3 else x for x in plain(SWIGLU)]
        return [*tokens(*sizes), *map(Fixed, arrays)]

    check("MoE", operands, k=2, **SWIGLU)


def test_half_precision():
    operands = [*tokens(2, 5, np.float16), *plain(SWIGLU, np.float16)]
    expected = theirs("MoE", list(map(np.float32, operands)), k=2, **SWIGLU)
    actual = ours("MoE", [*operands[:2], *map(Fixed, operands[2:])], k=2, **SWIGLU)
    assert_agrees(actual, expected.astype(np.float16))


@pytest.mark.parametrize("fusion", [0, 2])
def test_every_arrangement_of_swiglu_gives_the_same(fusion):
    """ONNX Runtime's CPU provider has only the interleaved one."""
    given, (weights, bias, *second) = tokens(2, 5), plain(SWIGLU)
    expected = theirs("MoE", [*given, weights, bias, *second], k=2, **SWIGLU)
    gate, linear = ([weights[:, n::2], bias[:, n::2]] for n in (0, 1))
    joined = [np.concatenate(pair, 1) for pair in zip(gate, linear, strict=True)]
    layers = [*joined, *second] if fusion else [*gate, *second, *linear]
    actual = ours("MoE", [*given, *map(Fixed, layers)], k=2, **SWIGLU | {"swiglu_fusion": fusion})
    assert_agrees(actual, expected)


def silu(x):
    return x / (1 + np.exp(-x))


@pytest.mark.parametrize(
    ("options", "formula"),
    [
        ({"activation_type": "relu2"}, lambda g, up: np.maximum(g, 0) ** 2 * up),
        ({"activation_type": "silu"}, lambda g, up: silu(g) * up),
        (
            {"activation_type": "geglu"},
            lambda g, up: g / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (g + 0.044715 * g**3))) * up,
        ),
        (
            {"activation_type": "swiglu", "swiglu_limit": 0.5, "swiglu_limit_after_activation": 1},
            lambda g, up: np.minimum(silu(g), 0.5) * np.clip(up, -0.5, 0.5),
        ),
    ],
)
def test_activations_that_onnxruntime_has_only_on_gpus(options, formula):
    x, (first, second, third) = floats(3, 8), floats(3, 1, 8, 8)
    operands = [x, floats(3, 1), first, None, second, None, third]
    expected = formula(x @ first[0].T, x @ third[0].T) @ second[0].T
    assert_agrees(ours("MoE", operands, **options), expected)


@pytest.mark.parametrize(
    ("bits", "block"), [*itertools.product([2, 4], [None, 16, 32]), (8, None)], ids=str
)
@pytest.mark.parametrize("has_zeros", [False, True])
def test_quantized_mixture(bits, block, has_zeros):
    options = {**SWIGLU, "expert_weight_bits": bits, "k": 2} | (
        {"block_size": block} if block else {}
    )
    check(
        "QMoE", lambda *n: [*tokens(*n), *packed(options, has_zeros)], native=block != 16, **options
    )


@pytest.mark.parametrize("options", ACTIVATIONS[:-1], ids=lambda x: x["activation_type"])
def test_quantized_activations(options):
    check("QMoE", lambda *n: [*tokens(*n), *packed(options)], k=2, **options)


@pytest.mark.parametrize("bits", [3, 4])
def test_quantized_mixture_in_half_precision(bits):
    options = {**SWIGLU, "expert_weight_bits": bits, "block_size": 32, "weights_prepacked": 0}

    def operands(*sizes):
        return [*tokens(*sizes, np.float16), *packed(options, dtype=np.float16)]

    check("QMoE", operands, k=2, native=True, **options)


@pytest.mark.parametrize("widths", [(8, 8), (3, 3), (4, 2)], ids=str)
def test_a_quantized_mixture_is_the_mixture_of_its_weights(widths):
    """With these, ONNX Runtime's QMoE rounds the tokens to 8 bits, or doesn't run."""

    def fields(x, bits, count):
        stream = np.unpackbits(x.array, -1, count * bits, "little")
        return stream.reshape(*stream.shape[:2], count, bits) @ (1 << np.arange(bits))

    options = {f"fc{n}_expert_weight_bits": bits for n, bits in enumerate(widths, 1)}
    options |= {**SWIGLU, "block_size": 32}
    given, layers, real = tokens(2, 5), packed(options, has_zeros=True), []
    for n, (bits, depth) in enumerate(zip(widths, (HIDDEN, INNER), strict=True)):
        codes, scales, bias = layers[3 * n : 3 * n + 3]
        steps = fields(codes, bits, depth) - fields(layers[9 + n], bits, depth // 32).repeat(32, 2)
        real += [np.float32(steps * scales.array.repeat(32, 2)), bias]
    routing = {"k": 2, "normalize_routing_weights": 1}
    expected = theirs("MoE", [*given, *real], **routing, **SWIGLU)
    assert_agrees(ours("QMoE", [*given, *layers], **routing, **options), expected)


@pytest.mark.parametrize("normalize", [0, 1])
def test_shares_that_are_given_apart_from_the_router(normalize):
    def operands(batch, length):
        return [*tokens(batch, length), *packed(SWIGLU), None, 1 + floats(batch * length, EXPERTS)]

    check("QMoE", operands, k=2, normalize_routing_weights=normalize, **SWIGLU)


def symbolic_mixture(layers, op_type="MoE", **options):
    return one_node(op_type, [[*tokens(*n), *layers] for n in [(3, 7), (1, 1)]], k=2, **options)


def test_experts_that_nobody_picks_are_never_multiplied(monkeypatch):
    proto, [feeds, _] = symbolic_mixture(list(map(Fixed, plain({}))))
    feeds["x1"][:, :3] = -50
    rows, multiply = [], ops.MATMUL.evaluate
    monkeypatch.setitem(
        vars(ops.MATMUL), "evaluate", lambda a, b: rows.append(len(a)) or multiply(a, b)
    )
    ops.interpret(import_model(proto), feeds)
    assert (len(rows), sum(rows)) == (2 * 3, 2 * 2 * 21)  # of both layers


@pytest.mark.parametrize("op_type", ["MoE", "QMoE"])
def test_compiling_keeps_the_weights_as_small_as_they_came(op_type):
    layers = packed({}) if op_type == "QMoE" else list(map(Fixed, plain({}, np.float16)))
    if op_type == "QMoE":
        proto, _ = symbolic_mixture(layers, op_type)
    else:
        proto, _ = one_node(op_type, [[*tokens(*n, np.float16), *layers] for n in [(3, 7), (1, 1)]])
    stored = sum(x.array.nbytes for x in layers if x)
    assert len(kiln.compile(proto)._image.weights) < 1.1 * stored


def test_a_lone_token_reads_its_experts_weights_in_place():
    options = {**SWIGLU, "block_size": 32}
    proto, _ = symbolic_mixture(packed(options, True), "QMoE", **options)
    parts = fused_graph(import_model(proto), find_target("cpu"), verify=True).walk()
    [lone] = [part for part in parts if GEMV in [node.op for node in part.graph.nodes]]
    sizes = [group.root.size for group in lone.groups if isinstance(group.root.size, int)]
    assert max(sizes) < HIDDEN * INNER / 4


def test_a_token_gets_the_same_bits_in_any_batch():
    options = {**SWIGLU, "block_size": 32}
    proto, [feeds, _] = symbolic_mixture(packed(options, True), "QMoE", **options)
    executable = kiln.compile(proto)
    [whole] = executable.run(feeds)
    [alone] = executable.run({"x0": feeds["x0"][:1, :1], "x1": feeds["x1"][:1]})
    np.testing.assert_array_equal(alone, whole[:1, :1])
    [nothing] = executable.run({"x0": feeds["x0"][:, :0], "x1": feeds["x1"][:0]})
    assert nothing.shape == (3, 0, HIDDEN)


def test_requests_to_a_mixture_can_be_batched():
    cases = [[floats(n, HIDDEN), floats(n, EXPERTS), *map(Fixed, plain({}))] for n in (2, 3)]
    assert passes.find_row_mixing(import_model(one_node("MoE", cases, k=2)[0])) is None


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"use_sparse_mixer": 1}, kiln.UnsupportedError, "use_sparse_mixer=1"),
        ({"activation_type": "swiglu"}, kiln.ModelError, "needs swiglu_fusion or fc3"),
        (SWIGLU, kiln.ModelError, "MoE"),
        ({"k": EXPERTS + 1}, kiln.ModelError, "MoE"),
    ],
)
def test_what_doesnt_fit_is_refused(options, error, words):
    proto, _ = one_node("MoE", [[*tokens(1, 2), *map(Fixed, plain({}))]], **options)
    with pytest.raises(error, match=words):
        kiln.parse_onnx(proto)
