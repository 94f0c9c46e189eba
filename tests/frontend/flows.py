"""Models with control flow, written as text, and their comparison with ONNX Runtime."""

import numpy as np
import onnx.parser
from frontend.models import assert_same, session_of
from onnx import numpy_helper

import tensorkiln as kiln
from tensorkiln import ops
from tensorkiln.graph import verify
from tensorkiln.runtime.arguments import input_arrays
from tensorkiln.runtime.interface import decode_outputs, encode_inputs


def parse(text, *, opset=21, ir_version=10, **weights):
    header = f'<ir_version: {ir_version}, opset_import: ["" : {opset}, "ai.onnx.ml" : 3]>'
    proto = onnx.parser.parse_model(f"{header} test {text}")
    for name, value in weights.items():
        proto.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return proto


def interpret(program, feeds):
    graph = program._graph
    verify(graph)
    arrays = input_arrays(graph.inputs, encode_inputs(graph.interface, graph.inputs, feeds))
    results = ops.interpret(graph, {p.name: x for p, x in zip(graph.inputs, arrays, strict=True)})
    return list(decode_outputs(graph.interface, results) if graph.interface else results.values())


def assert_agrees(proto, *feeds):
    """One import and one compile must serve all the feeds. Gives the executable."""
    session = session_of(proto)
    program = kiln.parse_onnx(proto)
    executable = kiln.compile(program, threads=1)
    for feed in feeds:
        expected = session.run(None, feed)
        assert_same(interpret(program, feed), expected)
        assert_same(list(executable.run(feed)), expected)
    return executable
