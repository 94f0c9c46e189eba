"""Quantized operators of the default domain."""

import tracemalloc

import numpy as np
import pytest
from frontend.contrib import Fixed, check, floats, integers, one_node, quantized
from frontend.models import model, node, run, typed
from onnx.reference import ReferenceEvaluator

import tensorkiln as kiln
from tensorkiln import dtypes, ops
from tensorkiln.frontend.onnx import import_model
from tensorkiln.frontend.onnx.operators.gguf import _FORMATS

STORAGE = [
    *(dtypes.uint8, dtypes.int8, dtypes.uint16, dtypes.int16, dtypes.named("float4_e2m1fn")),
    *sorted(dtypes.NARROW_INTEGERS | dtypes.FLOAT8S, key=str),
]


def assert_matches_reference(op_type, cases, **attributes):
    proto, feeds = one_node(op_type, cases, domain="", version=25, **attributes)
    for given in feeds:
        [expected] = ReferenceEvaluator(proto).run(None, given)
        np.testing.assert_array_equal(run(proto, **given)["y0"], expected, strict=True)


@pytest.mark.parametrize("dtype", STORAGE, ids=str)
@pytest.mark.parametrize("real", [np.float32, np.float16])
@pytest.mark.parametrize("block_size", [0, 4])
@pytest.mark.parametrize("lengths", [[8], [10], [5, 8, 11]], ids=["whole", "ragged", "symbolic"])
def test_each_storage_type_by_axis_and_by_block(dtype, real, block_size, lengths):
    def parameters(length):
        shape = (2, -(-length // block_size), 3) if block_size else (length,)
        zero = integers(0, 1 if dtypes.is_float(dtype) else 2, *shape, dtype=dtype)
        return [(0.01 + np.abs(floats(*shape)) / 9).astype(real), zero]

    options = {"axis": 1, "block_size": block_size}
    cases = [[floats(2, n, 3, dtype=real), *parameters(n)] for n in lengths]
    assert_matches_reference("QuantizeLinear", cases, **options)
    cases = [
        [integers(-8 * (dtypes.lowest(dtype) < 0), 8, 2, n, 3, dtype=dtype), *parameters(n)]
        for n in lengths
    ]
    assert_matches_reference("DequantizeLinear", cases, **options)


@pytest.mark.parametrize("block_size", [0, 32, 48])
def test_large_weights_stay_narrow_or_are_folded_with_their_steps_let_go(block_size):
    layers, size = 6, 512
    shape = (-(-size // block_size), size) if block_size else (size,)
    nodes, weights = [], {}
    for n in range(layers):
        weights[f"w{n}"], weights[f"s{n}"] = quantized(size, size), floats(*shape)
        weights[f"z{n}"] = quantized(*shape)
        operands = [f"w{n}", f"s{n}", f"z{n}"]
        nodes.append(node("DequantizeLinear", operands, [f"d{n}"], axis=0, block_size=block_size))
        nodes.append(node("MatMul", [f"x{n}", f"d{n}"], [f"x{n + 1}"]))
    source = model(nodes, [typed("x0", ["n", size])], [f"x{layers}"], **weights).SerializeToString()

    tracemalloc.start()
    graph = import_model(source)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    kept = ops.CONSTANT if block_size and size % block_size else ops.DECODE  # ragged blocks fold
    assert [x.inputs[1].op for x in graph.nodes if x.op is ops.MATMUL] == [kept] * layers
    assert peak < 2 * layers * size * size * 4


def test_integer_products_do_not_saturate():
    a, b = np.full((3, 512), 255, np.uint8), np.full((512, 17), -128, np.int8)
    proto, [feeds] = one_node("MatMulInteger", [[a, Fixed(b)]], domain="")
    [y] = kiln.compile(proto).run(feeds)
    np.testing.assert_array_equal(y, np.full((3, 17), -128 * 255 * 512, np.int32), strict=True)


def test_quantized_convolutions_pad_with_the_zero_point():
    def integer(batch, size):
        return [
            quantized(batch, 4, size, 6),
            Fixed(quantized(6, 2, 3, 3)),
            np.uint8(7),
            np.uint8(99),
        ]

    def linear(batch, size):
        x, w, x_zero, w_zero = integer(batch, size)
        scales = Fixed(0.001 + np.abs(floats(6)) / 999)
        y = [np.float32(0.1), np.uint8(100), Fixed(integers(-999, 999, 6))]
        return [x, np.float32(0.02), x_zero, w, scales, w_zero, *y]

    options = {"domain": "", "group": 2, "pads": [1] * 4, "native": True}
    check("ConvInteger", integer, **options)
    check("QLinearConv", linear, steps=1, **options)


@pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered")
@pytest.mark.parametrize("name", _FORMATS)
def test_gguf_blocks(name):
    _, elements, size = _FORMATS[name]
    options = {"domain": "", "version": 29, "format": name, "shape": [8, 2 * elements]}
    proto, [feeds] = one_node("DequantizePacked", [[quantized(16 * size)]], **options)
    [expected] = ReferenceEvaluator(proto).run(None, feeds)
    np.testing.assert_array_equal(run(proto, **feeds)["y0"], expected, strict=True)


def test_a_short_gguf_payload_is_refused():
    options = {"domain": "", "version": 29, "format": "gguf:q4_0", "shape": [2, 32]}
    proto, _ = one_node("DequantizePacked", [[quantized(35)]], **options)
    with pytest.raises(kiln.ModelError, match="must keep the size"):
        import_model(proto)


def test_a_weight_that_is_dequantized_twice_is_stored_once():
    nodes = [node("DequantizeLinear", ["w", "s"], [name], axis=0) for name in "yz"]
    proto = model(nodes, outputs=("y", "z"), w=quantized(64, 64), s=floats(64))
    y, z = import_model(proto).outputs.values()
    for mine, theirs in zip(y.inputs, z.inputs, strict=True):
        assert np.shares_memory(mine.attrs["value"], theirs.attrs["value"])
    assert y.op is ops.DECODE and y.inputs[0].dtype == np.uint8


def test_a_scale_and_zero_point_of_varying_length_may_have_one_element():
    def operands(length):
        scale = np.arange(1, length + 1, dtype=np.float32)
        return [np.arange(6, dtype=np.uint8).reshape(2, 3), scale, scale.astype(np.uint8)]

    check("DequantizeLinear", operands, sizes=[(3,), (1,)], domain="", version=21, native=True)
