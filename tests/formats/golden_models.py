"""The models whose golden files are stored with the answers of the release that wrote them.

Each has a weight large enough to be packed in its narrow dtype, where it has weights at all. No
activation that is rounded to an integer or a half comes from a sum, whose order may change.
"""

import numpy as np
from formats.samples import program_of
from harness import random, weight
from onnx import helper, numpy_helper

import tensorkiln as kiln
from tensorkiln import dtypes, ops, symbolic
from tensorkiln.graph import Region

MODES = ("float16", "bfloat16", "int8-weights", "int4-weights", "int8")
WIDE = 256  # The compiler keeps weights narrow from WIDE * WIDE elements up.
FLOAT_FUNCTIONS = "neg absolute floor ceil rint sqrt exp expm1 log log1p sin cos atan tanh erf"
FLOAT_OPERATORS = "add sub mul div power maximum minimum equal less less_equal"
INTEGER_OPERATORS = "mod rem bit_and bit_or bit_xor shift_left shift_right"


def repeating(*shape, dtype=np.float32, seed=0):
    """It compresses well, yet its period is a prime, so a misplaced tile still shows."""
    return np.resize(random(61, dtype=dtype, seed=seed), shape)


def scalars():
    def outputs(x, y, i, j):
        results = {name: ops.SCALAR_OPS[name](x) for name in FLOAT_FUNCTIONS.split()}
        results |= {name: ops.SCALAR_OPS[name](x, y) for name in FLOAT_OPERATORS.split()}
        results |= {name: ops.SCALAR_OPS[name](i, j) for name in INTEGER_OPERATORS.split()}
        return results | {
            "bit_not": ops.bit_not(i),
            "where": ops.where(results["less"], x, y),
            "cast": ops.cast(x, dtypes.int8),
            "bitcast": ops.bitcast(x, dtypes.int32),
        }

    inputs = {
        "x": np.float32([-2.5, -0.3, 0, 0.5, 1.5, 3.25, np.nan]),
        "y": np.float32([2, -0.3, 1, -4, 0.5, 1.75, 1]),
        "i": np.int32([-9, -4, 0, 1, 7, 100, -1]),
        "j": np.int32([2, 3, 1, 5, 4, 7, 6]),
    }
    return _program_for(outputs, inputs), inputs


def tensors():
    def outputs(x, image, indices, words):
        n = x.shape[0]
        window = {"strides": (2, 1), "dilations": (1, 2), "pads": ((1, 0), (2, 1))}
        limit = symbolic.require_at_most(n, 9, "there are at most 9 rows")
        return {
            "dims": ops.dims([n, 2 * n + 1]),
            "iota": ops.iota(n),
            "moved": ops.reshape(ops.transpose(x, (1, 0)), (2, 3 * n)),
            "slice": ops.flip(ops.narrow(x, 1, 1, 4), 0),
            "pad": ops.pad(x, ((1, 0), (2, 3)), -1.5),
            "gather": ops.gather(x, [indices], 1),
            "scatter": ops.scatter(x, [indices], ops.narrow(x, 1, 0, 3), 1),
            "scatter_add": ops.scatter(x, [indices], ops.narrow(x, 1, 0, 3), 1, "add"),
            "reduce": ops.reduce(x, "maximum", [0]),
            "scan": ops.scan(x, "add", 1),
            "argsort": ops.argsort(x, 1, count=4, descending=True),
            "softmax": ops.softmax(x, 0),
            "conv": ops.conv(image, weight(6, 2, 3, 2), groups=2, **window),
            "pool": ops.pool(image, "maximum", sizes=(2, 3), **window),
            "host_call": ops.host_call("parse_floats", words, dtype=dtypes.float64, shape=(2,)),
            "require": ops.requiring(x + 1, limit),
            "rowwise": ops.rowwise(x * 2, x),
            "detach": ops.detach(x * 3, x),
        }

    inputs = {
        "x": random(5, 6),
        "image": random(5, 4, 6, 7),
        "indices": np.array([4, -1, 4]),
        "words": np.array(["1.5", "-2e3"], object),
    }
    shapes = {"indices": (dtypes.int64, 3), "words": (dtypes.string, 2)}
    return program_of(outputs, x=("n", 6), image=("n", 4, 6, 7), **shapes), inputs


def attention():
    """With a boolean mask, a bias, a cap on the scores and a factor after the softmax."""

    def region(function, *kinds):
        parameters = tuple(map(ops.parameter, kinds))
        return Region(parameters, function(*parameters))

    def score(s, mask, bias, keep):
        return ops.where(mask, ops.tanh(s * 0.125) * 4 + bias, -np.inf)

    def outputs(q, k, v, mask, bias, keep):
        shape = (*q.shape[:3], k.shape[3])
        extras = [ops.broadcast_to(x, shape) for x in (mask, bias, keep)]
        kinds = [x.dtype for x in (q, *extras)]
        same = region(lambda s: s, q.dtype)
        weigh = region(lambda p, mask, bias, keep: p * keep, *kinds)
        return {
            "plain": ops.ATTENTION(q, k, v, score=same, weight=same),
            "masked": ops.ATTENTION(q, k, v, *extras, score=region(score, *kinds), weight=weigh),
        }

    program = program_of(
        outputs,
        q=("n", 3, "queries", 8),
        k=("n", 3, 8, "keys"),
        v=("n", 3, "keys", 4),
        mask=(dtypes.bool_, "queries", "keys"),
        bias=("n", 1, 1, "keys"),
        keep=(3, 1, 1),
    )
    inputs = {"q": random(2, 3, 5, 8), "k": random(2, 3, 8, 19), "v": random(2, 3, 19, 4)}
    inputs |= {"mask": np.tri(5, 19, 14, bool), "bias": random(2, 1, 1, 19)}
    return program, inputs | {"keep": random(3, 1, 1)}


def causal_attention():
    """With a window, and a start, a length and a sink for each head."""

    def outputs(q, k, v, starts, lengths, sinks):
        same = Region((score := ops.parameter(q.dtype),), score)
        attrs = {"score": same, "weight": same, "causal": True, "window": (6, -1)}
        return ops.ATTENTION(q, k, v, starts, lengths, sinks, **attrs)

    inputs = {"q": random(2, 5, 8), "k": random(2, 8, 19), "v": random(2, 19, 4)}
    inputs |= {"starts": np.array([14, 3]), "lengths": np.array([19, 8]), "sinks": random(2)}
    return _program_for(outputs, inputs), inputs


def paged_attention():
    def outputs(q, keys, values, table, sequences, stops):
        spans = sequences, stops - 20, stops
        return ops.paged_attention(q, keys, values, table, *spans, scale=0.5, softcap=3)

    inputs = {"q": random(3, 4, 8), "table": np.int32([[2, 0], [1, 1], [0, 0]])}
    inputs |= {"keys": random(3, 2, 8, 16, dtype="f2"), "values": random(3, 2, 16, 8, dtype="f2")}
    inputs |= {"sequences": np.int32([0, 0, 1]), "stops": np.int32([29, 30, 5])}
    return _program_for(outputs, inputs), inputs


def forest():
    def outputs(x):
        links, nan = ops.constant(np.uint32([4, 2, 4, 9, 8, 10])), np.nan
        thresholds = ops.constant(np.float32([0.1, nan, nan, -0.2, nan, nan]))
        return ops.FIND_LEAVES(x, links, thresholds, trees=2, column_bits=1)

    inputs = {"x": random(9, 2)}
    return _program_for(outputs, inputs), inputs


def intricate_sizes():
    def outputs(x):
        for stride in range(2, 9):
            longer = ops.pad(x, ((0, symbolic.minimum(x.shape[0] // stride, 40)),), 1)
            x = ops.narrow(longer, 0, 1, symbolic.maximum(longer.shape[0] - stride, 0))
        return x

    inputs = {"x": random(30)}
    return _program_for(outputs, inputs), inputs


def quantized(mode):
    def outputs(x, image, ids):
        table = repeating(WIDE, WIDE, seed=1)
        kernels = ops.constant(repeating(32, WIDE, 3, 3, seed=2))
        window = {"strides": (1, 1), "dilations": (1, 1), "pads": ((1, 1), (1, 1))}
        return {
            "matmul": ops.matmul(x, ops.constant(repeating(WIDE, WIDE + 3, seed=3))),
            "small": ops.matmul(x, ops.constant(repeating(WIDE, 5, seed=4))),
            "conv": ops.conv(image, kernels, **window),
            "embedded": ops.gather(ops.constant(table), [ids]),
            "logits": ops.matmul(x, ops.constant(table.T)),
        }

    inputs = {"x": random(2, WIDE), "image": repeating(2, WIDE, 2, 3), "ids": np.array([200, 3])}
    return kiln.quantize(_program_for(outputs, inputs), mode, calibration=[inputs]), inputs


def matmul_n_bits():
    def product(bits, output, *zero_points):
        operands = ["x", f"codes{bits}", "scales", *zero_points]
        sizes = {"K": WIDE, "N": WIDE, "bits": bits, "block_size": 32}
        return helper.make_node("MatMulNBits", operands, [output], domain="com.microsoft", **sizes)

    def codes(*shape):
        return np.resize(np.random.default_rng(0).integers(0, 256, 61, np.uint8), shape)

    nodes = [product(4, "symmetric"), product(4, "shifted", "zeros"), product(8, "bytes")]
    constants = {"codes4": codes(WIDE, 8, 16), "codes8": codes(WIDE, 8, 32)}
    constants |= {"scales": repeating(WIDE, 8) / 16, "zeros": codes(WIDE, 4)}
    return _parsed(nodes, {"x": random(3, WIDE)}, constants, ["symmetric", "shifted", "bytes"])


def half_model():
    """The operands are small integers, so every sum is exact in float16."""

    def halves(*shape, seed):
        return (repeating(*shape, dtype=np.int8, seed=seed) // 4).astype(np.float16)

    nodes = [
        helper.make_node("MatMul", ["x", "matrix"], ["product"]),
        helper.make_node("Add", ["product", "bias"], ["y"]),
        helper.make_node("Conv", ["image", "kernels"], ["conv"]),
    ]
    constants = {"matrix": halves(WIDE, WIDE, seed=1), "bias": halves(WIDE, seed=2)}
    constants["kernels"] = halves(8, 4, 3, 3, seed=3)
    inputs = {"x": halves(3, WIDE, seed=4), "image": halves(3, 4, 5, 5, seed=5)}
    return _parsed(nodes, inputs, constants, ["y", "conv"])


def qdq():
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "step", "zero"], ["counts"]),
        helper.make_node("DequantizeLinear", ["counts", "step", "zero"], ["rounded"]),
        helper.make_node("DequantizeLinear", ["codes", "scales"], ["matrix"], axis=1),
        helper.make_node("MatMul", ["rounded", "matrix"], ["y"]),
        helper.make_node("MatMulInteger", ["counts", "codes", "zero", "shift"], ["sums"]),
    ]
    constants = {"step": np.float32(1 / 32), "zero": np.uint8(120), "shift": np.int8(-3)}
    constants["codes"] = repeating(WIDE, WIDE, dtype=np.int8) * 14
    constants["scales"] = np.abs(repeating(WIDE)) / 100
    return _parsed(nodes, {"x": random(3, WIDE)}, constants, ["y", "sums"])


def group_query_attention():
    inputs = {"q": random(2, 1, 64), "k": random(2, 1, 32), "v": random(2, 1, 32, seed=1)}
    inputs |= {"past_k": random(2, 2, 6, 16), "past_v": random(2, 2, 6, 16, seed=1)}
    inputs |= {"last": np.int32([6, 6]), "total": np.array(7, np.int32)}
    angles = np.arange(12)[:, None] / 3 ** np.arange(8)
    constants = {"cos": np.float32(np.cos(angles)), "sin": np.float32(np.sin(angles))}
    outputs = ["y", "present_k", "present_v"]
    options = {"domain": "com.microsoft", "num_heads": 4, "kv_num_heads": 2, "do_rotary": 1}
    node = helper.make_node("GroupQueryAttention", [*inputs, *constants], outputs, **options)
    cache = ("n", 2, "past", 16)
    return _parsed([node], inputs, constants, outputs, past_k=cache, past_v=cache)


def concat_cache():
    nodes = [
        helper.make_node("Concat", ["past_k", "k"], ["present_k"], axis=2),
        helper.make_node("Concat", ["past_v", "v"], ["present_v"], axis=2),
        helper.make_node("Transpose", ["present_k"], ["keys"], perm=[0, 1, 3, 2]),
        helper.make_node("MatMul", ["q", "keys"], ["products"]),
        helper.make_node("Add", ["products", "mask"], ["scores"]),
        helper.make_node("Softmax", ["scores"], ["weights"]),
        helper.make_node("MatMul", ["weights", "present_v"], ["y"]),
    ]
    inputs = {name: random(2, 2, 3, 8, seed=seed) for seed, name in enumerate("qkv")}
    inputs |= {"past_k": random(2, 2, 6, 8), "past_v": random(2, 2, 6, 8, seed=1)}
    inputs["mask"] = np.float32(np.where(np.tri(3, 9, 6), 0, -np.inf))
    shapes = dict.fromkeys("qkv", ("n", 2, "new", 8)) | {"mask": ("new", "total")}
    shapes |= dict.fromkeys(("past_k", "past_v"), ("n", 2, "past", 8))
    return _parsed(nodes, inputs, {}, ["y", "present_k", "present_v"], **shapes)


def _program_for(function, inputs):
    shapes = {name: (x.dtype, "n", *x.shape[1:]) for name, x in inputs.items()}
    return program_of(function, **shapes)


def _parsed(nodes, inputs, constants, outputs, **shapes):
    """An input's first size is symbolic, unless `shapes` describes it."""

    def port(name, x):
        shape = shapes.get(name, ("n", *x.shape[1:]) if x.ndim else ())
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), shape)

    graph = helper.make_graph(
        nodes,
        "golden",
        [port(name, x) for name, x in inputs.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return kiln.parse_onnx(helper.make_model(graph, opset_imports=opsets)), inputs


BOTH, COMPILED = ("program", "executable"), ("executable",)
# For each model, a function that gives the program and its inputs, and the kinds that are stored.
MODELS = {
    "scalars": (scalars, ("program",)),
    "tensors": (tensors, ("program",)),
    "attention": (attention, BOTH),
    **{mode: (lambda mode=mode: quantized(mode), BOTH) for mode in MODES},
    "matmul-n-bits": (matmul_n_bits, COMPILED),
    "half-model": (half_model, COMPILED),
    "qdq": (qdq, COMPILED),
    "group-query-attention": (group_query_attention, COMPILED),
    "concat-cache": (concat_cache, COMPILED),
    "causal-attention": (causal_attention, ("program",)),
    "intricate-sizes": (intricate_sizes, ("program",)),
    "paged-attention": (paged_attention, ("program",)),
    "forest": (forest, ("program",)),
    "w4a8": (lambda: quantized("w4a8"), BOTH),
}
SINCE_2 = ("causal-attention", "forest", "intricate-sizes", "paged-attention", "w4a8")
# For each version of the format, the models that are stored in it: those that use what it added.
STORED = {
    1: [name for name in MODELS if name not in SINCE_2],
    2: [*SINCE_2, "group-query-attention", "int4-weights", "matmul-n-bits", "qdq"],
}
