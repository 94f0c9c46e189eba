"""The fused and the quantized operators of com.microsoft, against ONNX Runtime."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from frontend.contrib import (
    Fixed,
    assert_agrees,
    check,
    floats,
    integers,
    one_node,
    quantized,
    session_of,
)
from frontend.models import run

from tensorkiln import ModelError, UnsupportedError, ops
from tensorkiln.frontend.onnx import import_model

STORAGE = [np.uint8, np.int8]


@pytest.mark.parametrize(
    ("op_type", "biases"),
    [("Gelu", 0), ("BiasGelu", 1), ("FastGelu", 0), ("FastGelu", 1), ("QuickGelu", 0)],
)
def test_gelu_family(op_type, biases):
    check(op_type, lambda batch, length: [floats(batch, length, 8), *floats(biases, 8)])


def result_of(op_type, *operands, **attributes):
    proto, [feeds] = one_node(op_type, [operands], **attributes)
    return run(proto, **feeds)["y0"]


def onnxruntime_result_of(op_type, *operands, **attributes):
    proto, [feeds] = one_node(op_type, [operands], **attributes)
    return session_of(proto).run(None, feeds)[0]


def test_diffusion_operators_equal_their_parts():
    """ONNX Runtime has them only on GPUs."""
    x, bias, skip = floats(2, 3, 8), floats(8), floats(2, 3, 8)
    assert_agrees(result_of("BiasAdd", x, bias, skip), x + bias + skip)
    left, right = np.split(x + bias, 2, -1)
    assert_agrees(result_of("BiasSplitGelu", x, bias), left * onnxruntime_result_of("Gelu", right))

    x, scale = floats(2, 8, 3, 5), floats(8)
    y = onnxruntime_result_of("GroupNormalization", x, scale, bias, domain="", num_groups=2)
    assert_agrees(
        result_of("GroupNorm", x, scale, bias, groups=2, activation=0, channels_last=0), y
    )
    last = result_of("GroupNorm", np.moveaxis(x, 1, 3), scale, bias, groups=2, activation=1)
    assert_agrees(np.moveaxis(last, 3, 1), y / (1 + np.exp(-y)))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("skip_rank", [2, 3])
@pytest.mark.parametrize(
    ("op_type", "vectors"),
    [
        *(("SkipLayerNormalization", count) for count in (1, 2, 3)),
        *(("SkipSimplifiedLayerNormalization", count) for count in (1, 2)),
    ],
)
def test_skip_norms(op_type, vectors, skip_rank, dtype):
    def operands(batch, length):
        shapes = [(batch, length, 8), (batch, length, 8)[-skip_rank:], *[(8,)] * vectors]
        return [floats(*shape, dtype=dtype) for shape in shapes]

    check(op_type, operands, outputs=["y", "", "", "sum"], epsilon=0.01)


def test_simplified_layer_norm():
    def operands(batch, length):
        return [floats(batch, length, 8), floats(8)]

    check("SimplifiedLayerNormalization", operands, domain="", version=14, outputs=2)


@pytest.mark.parametrize("segments", [False, True])
@pytest.mark.parametrize("extras", [0, 1, 2])
def test_embed_layer_norm(segments, extras):
    def operands(batch, length):
        mask = (np.arange(length) < integers(0, length + 1, batch, 1)).astype(np.int32)
        return [
            integers(0, 30, batch, length),
            integers(0, 2, batch, length) if segments else None,
            Fixed(floats(30, 8)),
            Fixed(floats(12, 8)),
            Fixed(floats(2, 8)) if segments else None,
            Fixed(floats(8)),
            Fixed(floats(8)),
            *[mask, integers(0, 12, 1, length)][:extras],
        ]

    check("EmbedLayerNormalization", operands, outputs=3)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    {
        "Relu": [],
        "Tanh": [],
        "LeakyRelu": [0.2],
        "Clip": [-1.0, 2.0],
        "HardSigmoid": [0.3, 0.4],
    }.items(),
)
def test_fused_conv(activation, parameters):
    def operands(batch, size):
        weights = [Fixed(floats(6, 2, 3, 3)), Fixed(floats(6))]
        return [floats(batch, 4, size, size), *weights, floats(batch, 6, size, size)]

    options = {"activation_params": parameters} if parameters else {}
    check("FusedConv", operands, activation=activation, group=2, pads=[1] * 4, **options)


@pytest.mark.parametrize(
    ("activation", "options"),
    {
        "Sigmoid": {},
        "Softplus": {},
        "LeakyRelu": {"activation_alpha": 0.2},
        "Selu": {"activation_alpha": 1.2, "activation_gamma": 0.7},
        "HardSigmoid": {"activation_alpha": 0.3, "activation_beta": 0.4},
    }.items(),
)
def test_fused_gemm(activation, options):
    def operands(rows, depth):
        return [floats(rows, depth), floats(6, depth), floats(6)]

    check("FusedGemm", operands, activation=activation, transB=1, alpha=0.5, beta=2.0, **options)


@pytest.mark.parametrize("flags", list(np.ndindex(2, 2, 2, 2)), ids=str)
def test_fused_matmul(flags):
    def arranged(x, transposed, rows_first):
        x = x.swapaxes(2, 3) if transposed else x
        return np.moveaxis(x, 2, 0) if rows_first else x

    def operands(batch, depth):
        a, b = floats(batch, 2, 3, depth), floats(batch, 2, depth, 4)
        return [arranged(a, *flags[:2]), arranged(b, *flags[2:])]

    names = ("transA", "transBatchA", "transB", "transBatchB")
    check("FusedMatMul", operands, alpha=0.5, **dict(zip(names, flags, strict=True)))


def test_fused_activations_are_checked():
    operands = floats(1, 1, 3), floats(1, 1, 1)
    with pytest.raises(UnsupportedError, match="the fused activation Wobble"):
        result_of("FusedConv", *operands, activation="Wobble")
    with pytest.raises(ModelError, match="Clip needs 2 parameters"):
        result_of("FusedConv", *operands, activation="Clip")


def grid(scale, dtype):
    """A scale and a zero point."""
    return [Fixed(np.float32(scale)), Fixed(dtype(np.iinfo(dtype).min + 120))]


def tensor(*shape, dtype, scale=0.031):
    return [quantized(*shape, dtype=dtype), *grid(scale, dtype)]


# A value that lies within a rounding error of a tie may land on either side, hence `steps=1`.


@pytest.mark.parametrize("dtype", STORAGE)
@pytest.mark.parametrize("op_type", ["QLinearAdd", "QLinearMul"])
def test_quantized_arithmetic(op_type, dtype):
    def operands(batch, length):
        b = tensor(length, 1, dtype=dtype, scale=0.017)
        return [*tensor(batch, length, 8, dtype=dtype), *b, *grid(0.043, dtype)]

    check(op_type, operands, steps=1)


@pytest.mark.parametrize("dtype", STORAGE)
@pytest.mark.parametrize(
    ("op_type", "options"),
    [
        ("QLinearSigmoid", {}),
        ("QLinearLeakyRelu", {"alpha": 0.3}),
        ("QLinearGlobalAveragePool", {"channels_last": 0}),
        ("QLinearGlobalAveragePool", {"channels_last": 1}),
        ("QLinearAveragePool", {"kernel_shape": [2, 3], "pads": [1] * 4, "strides": [2, 1]}),
        ("QLinearAveragePool", {"kernel_shape": [3, 3], "pads": [1] * 4, "count_include_pad": 1}),
        (
            "QLinearAveragePool",
            {"kernel_shape": [2, 2], "auto_pad": "SAME_UPPER", "channels_last": 1},
        ),
    ],
    ids=str,
)
def test_quantized_functions_and_pools(op_type, options, dtype):
    def operands(batch, size):
        return [*tensor(batch, 4, size, 6, dtype=dtype), *grid(0.013, dtype)]

    check(op_type, operands, steps=1, **options)


@pytest.mark.parametrize("dtype", STORAGE)
@pytest.mark.parametrize("version", [11, 13])
def test_quantized_softmax(dtype, version):
    def operands(batch, _):
        zero = Fixed(dtype(np.iinfo(dtype).min))
        return [*tensor(batch, 4, 3, dtype=dtype), Fixed(np.float32(1 / 256)), zero]

    check("QLinearSoftmax", operands, steps=1, axis=1, opset=version)


@pytest.mark.parametrize("dtype", STORAGE)
def test_quantized_concat_and_where(dtype):
    def pair(batch, length):
        return [
            *tensor(batch, length, dtype=dtype),
            *tensor(batch, length, dtype=dtype, scale=0.05),
        ]

    check("QLinearConcat", lambda *sizes: [*grid(0.05, dtype), *pair(*sizes)], axis=1)
    check("QLinearWhere", lambda *sizes: [floats(*sizes) > 0, *pair(*sizes), *grid(0.05, dtype)])


def weights(rows, columns, per_column):
    """Of 7 bits, so that ONNX Runtime's own sums don't saturate on AVX2."""
    shape = (columns,) * per_column
    scales = 0.002 + np.abs(floats(*shape)) / 1000
    return integers(-64, 64, rows, columns, dtype=np.int8), scales, np.zeros(shape, np.int8)


@pytest.mark.parametrize("per_column", [False, True])
@pytest.mark.parametrize("is_float", [False, True])
def test_quantized_gemm(per_column, is_float):
    def operands(rows, _):
        b, *parameters = weights(24, 6, per_column)
        constants = map(Fixed, (b.T, *parameters, integers(-999, 999, 6)))
        return [
            *tensor(24, rows, dtype=np.uint8),
            *constants,
            *([] if is_float else grid(0.02, np.uint8)),
        ]

    check("QGemm", operands, transA=1, transB=1, alpha=0.7, steps=1)


@pytest.mark.parametrize("per_column", [False, True])
def test_quantized_products_that_give_floats(per_column):
    def dynamic(batch, length):
        return [floats(batch, length, 24), *map(Fixed, (*weights(24, 6, per_column), floats(6)))]

    def given(batch, length):
        b, b_scale, b_zero = map(Fixed, weights(24, 6, per_column))
        return [
            quantized(batch, length, 24),
            b,
            np.float32(0.1),
            b_scale,
            np.uint8(9),
            b_zero,
            floats(6),
        ]

    check("DynamicQuantizeMatMul", dynamic, native=True)
    check("MatMulIntegerToFloat", given)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint16])
def test_quantize_and_dequantize(dtype):
    parameters = [np.float32([0.01, 0.02, 0.3]), dtype([0, 5, 9])]
    check("QuantizeLinear", lambda n, m: [floats(n, 3, m), *parameters], axis=1)
    check("DequantizeLinear", lambda n, m: [quantized(n, 3, m, dtype=dtype), *parameters], axis=1)


@pytest.mark.parametrize("depth", [96, 70])
@pytest.mark.parametrize(
    ("bits", "zero_points"),
    [*itertools.product([2, 4, 8], ["none", "packed"]), (2, "float"), (4, "float")],
)
def test_matmul_n_bits(bits, depth, zero_points):
    def operands(batch, length):
        zeros = {"packed": quantized(6, -(-3 * bits // 8)), "float": floats(6, 3) + 2}.get(
            zero_points
        )
        constants = [quantized(6, 3, 4 * bits), floats(6, 3), zeros, None, floats(6)]
        return [floats(batch, length, depth), *(x if x is None else Fixed(x) for x in constants)]

    graph = check("MatMulNBits", operands, K=depth, N=6, bits=bits, block_size=32)
    [product] = (node for node in graph.nodes if node.op is ops.MATMUL)
    assert product.inputs[1].op is ops.DECODE


@pytest.mark.parametrize("bits", [4, 8])
def test_matmul_n_bits_rounds_its_input_at_accuracy_level_4(bits):
    def operands(batch, length):
        # Each block's peak is 127, so ONNX Runtime's kernels all round as we do.
        a = floats(batch, length, 96).clip(-3, 3) * 40
        a[..., ::32] = 127
        return [a, Fixed(quantized(6, 3, 4 * bits)), Fixed(floats(6, 3) / 64)]

    graph = check("MatMulNBits", operands, K=96, N=6, bits=bits, block_size=32, accuracy_level=4)
    assert ops.ROUND_BLOCKS in {node.op for node in graph.nodes}


def test_matmul_n_bits_with_reordered_rows():
    """It has no zero points, since ONNX Runtime ignores packed ones when rows are reordered."""

    def operands(batch, length):
        constants = [quantized(6, 3, 16), floats(18), None, integers(0, 3, 96)]
        return [floats(batch, length, 96), *(x if x is None else Fixed(x) for x in constants)]

    check("MatMulNBits", operands, K=96, N=6, bits=4, block_size=32)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("has_zero_points", [False, True])
def test_gather_packed_blocks(bits, has_zero_points):
    def operands(batch, length):
        zeros = [Fixed(quantized(10, -(-3 * bits // 8)))] * has_zero_points
        table, indices = Fixed(quantized(10, 6 * bits)), integers(-10, 10, batch, length)
        return [table, indices, Fixed(floats(10, 3)), *zeros]

    check("GatherBlockQuantized", operands, bits=bits, block_size=16, native=bits == 4)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize("axes", list(np.ndindex(2, 2)), ids=str)
def test_gather_blocks_of_nibbles(dtype, axes):
    def operands(batch, length):
        blocks = (20, 3) if axes[1] else (2, 40)
        table, zeros = (Fixed(integers(0, 16, *shape, dtype=dtype)) for shape in ((20, 40), blocks))
        return [table, integers(-45, 45, batch, length), Fixed(floats(*blocks)), zeros]

    check(
        "GatherBlockQuantized", operands, block_size=16, gather_axis=axes[0], quantize_axis=axes[1]
    )


@pytest.mark.parametrize("quant_type", [0, 1], ids=["FP4", "NF4"])
@pytest.mark.parametrize(("depth", "width", "block"), [(64, 6, 32), (37, 5, 16), (520, 260, 64)])
def test_bitsandbytes_weights(quant_type, depth, width, block):
    size = depth * width
    weights = [Fixed(quantized(-(-size // 2))), Fixed(np.abs(floats(-(-size // block))))]
    options = {"K": depth, "N": width, "block_size": block, "quant_type": quant_type}
    graph = check("MatMulBnb4", lambda *n: [floats(*n, depth), *weights], native=True, **options)
    assert ops.GATHER not in [node.op for node in graph.nodes]


def test_bitsandbytes_weights_untransposed_and_in_half_precision():
    """ONNX Runtime's CPU provider has no float16, and ignores transB=0."""
    codes, scales, x = quantized(96), floats(6, dtype=np.float16), floats(3, 6, dtype=np.float16)
    options = {"K": 32, "N": 6, "block_size": 32, "quant_type": 1}
    identity = np.eye(32, dtype=np.float32)
    matrix = onnxruntime_result_of("MatMulBnb4", identity, codes, np.float32(scales), **options)
    y = result_of("MatMulBnb4", x, Fixed(codes), Fixed(scales), transB=0, **options)
    assert_agrees(y, np.float16(x @ matrix.T))


def test_weights_of_the_wrong_length_are_refused():
    operands = [floats(1, 64), Fixed(quantized(6, 1, 16)), Fixed(floats(6, 2))]
    proto, _ = one_node("MatMulNBits", [operands], K=64, N=6, block_size=32)
    with pytest.raises(ModelError, match="MatMulNBits"):
        import_model(proto)


@pytest.mark.parametrize("columns", [(), (16,)], ids=["whole", "per column"])
def test_quantized_lstm_is_the_lstm_of_its_weights(columns):
    x, bias = floats(5, 2, 3), floats(2, 32)
    w, r = (integers(-64, 64, 2, rows, 16, dtype=np.int8) for rows in (3, 4))
    scale, zero = 0.01 + np.abs(floats(2, *columns)) / 500, np.zeros((2, *columns), np.int8)
    operands = [x, Fixed(w), Fixed(r), bias, *[None] * 4, *map(Fixed, (scale, zero, scale, zero))]
    options = {"hidden_size": 4, "direction": "bidirectional"}
    y = result_of("DynamicQuantizeLSTM", *operands, **options)

    real = [(each * scale.reshape(2, 1, -1)).swapaxes(1, 2) for each in (w, r)]
    assert_agrees(y, onnxruntime_result_of("LSTM", x, *real, bias, domain="", **options))
    # This differs by what rounding the activations to 8 bits loses.
    rounded = onnxruntime_result_of("DynamicQuantizeLSTM", *operands, **options)
    np.testing.assert_allclose(y, rounded, atol=0.02)
