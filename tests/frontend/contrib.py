"""Compares one operator, usually of com.microsoft, with ONNX Runtime.

    check("Gelu", lambda batch, length: [floats(batch, length, 8)])

The function gives the operands for some sizes. It is called for several, and whichever axes differ
between the calls are symbolic in the one model that must serve them all.
"""

from dataclasses import dataclass

import numpy as np
from frontend.models import session_of
from onnx import helper, numpy_helper

import tensorkiln as kiln
from tensorkiln import ops, passes
from tensorkiln.frontend.onnx import import_model
from tensorkiln.graph import verify

SIZES = ((2, 5), (1, 1), (3, 9))

_generator = np.random.default_rng(0)


@dataclass
class Fixed:
    """An operand that is an initializer. The one from the first call is used."""

    array: np.ndarray


def reseed():
    _generator.bit_generator.state = np.random.default_rng(0).bit_generator.state


def floats(*shape, dtype=np.float32):
    return np.asarray(_generator.standard_normal(shape), dtype)


def integers(low, high, *shape, dtype=np.int32):
    return np.asarray(_generator.integers(low, high, shape)).astype(dtype)


def quantized(*shape, dtype=np.uint8):
    return integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, *shape, dtype=dtype)


def one_node(op_type, cases, outputs=1, domain="com.microsoft", version=21, **attributes):
    """The model, and its inputs for each case."""
    names = ["" if x is None else f"x{n}" for n, x in enumerate(cases[0])]
    inputs, weights = [], []
    for name, versions in zip(names, zip(*cases, strict=True), strict=True):
        if isinstance(versions[0], Fixed):
            weights.append(numpy_helper.from_array(np.asarray(versions[0].array), name))
        elif name:
            axes = zip(*(x.shape for x in versions), strict=True)
            shape = [ns[0] if len(set(ns)) == 1 else "n" + "_".join(map(str, ns)) for ns in axes]
            element = helper.np_dtype_to_tensor_dtype(versions[0].dtype)
            inputs.append(helper.make_tensor_value_info(name, element, shape))
    results = [f"y{n}" for n in range(outputs)] if isinstance(outputs, int) else outputs
    call = helper.make_node(op_type, names, results, domain=domain, **attributes)
    ports = [helper.make_empty_tensor_value_info(name) for name in results if name]
    opsets = [helper.make_opsetid("", version), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([call], "test", inputs, ports, weights)
    given = {port.name for port in inputs}
    feeds = [
        {name: np.asarray(x) for name, x in zip(names, case, strict=True) if name in given}
        for case in cases
    ]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def check(op_type, operands, *, sizes=SIZES, native=False, steps=0, **options):
    """Integers may be `steps` apart. The result is the imported graph."""
    reseed()
    proto, feeds = one_node(op_type, [operands(*each) for each in sizes], **options)
    session, graph = session_of(proto), import_model(proto)
    verify(graph)
    executable = kiln.compile(proto) if native else None
    for given in feeds:
        results = executable.run(given) if native else ops.interpret(graph, given).values()
        for result, expected in zip(results, session.run(None, given), strict=True):
            assert_agrees(result, expected, steps)
    return graph


def assert_agrees(result, expected, steps=0):
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    precision = {"float32": 1e-5, "float16": 2e-3}.get(expected.dtype.name)
    result, expected = result.astype(np.float64), expected.astype(np.float64)
    tolerance = precision * np.abs(expected).max(initial=1) if precision else steps
    np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance)


def assert_is_one_attention(graph):
    found = [node.op for node in passes.recognize_attention(passes.simplify(graph)).nodes]
    assert found.count(ops.ATTENTION) == 1
    assert ops.SOFTMAX not in found
