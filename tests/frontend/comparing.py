"""Makes models of one operator from example inputs, and compares models with ONNX Runtime."""

from functools import cached_property

import numpy as np
from frontend.models import assert_same, graph, model, node, run, session_of, typed
from onnx import helper

import tensorkiln as kiln

DOMAINS = {"": 21, "ai.onnx.ml": 3, "com.microsoft": 1}


def as_arrays(feeds):
    arrays = {name: np.asarray(value) for name, value in feeds.items()}
    return {name: x.astype(object) if x.dtype.kind == "U" else x for name, x in arrays.items()}


def _input_for(name, x, shape):
    return typed(name, shape, helper.np_dtype_to_tensor_dtype(x.dtype))


def declared(feeds):
    """An input for each array, of its dtype and shape."""
    return [_input_for(name, x, x.shape) for name, x in as_arrays(feeds).items()]


def fed(op_type, names, feeds, *, outputs=("y",), opset=21, **attributes):
    """One operator whose operands are all inputs."""
    call = node(op_type, names, outputs, **attributes)
    return model([call], declared(feeds), outputs, opset=opset)


def call(name, *inputs, outputs=1, version=None, **attributes):
    """A model of one node of any domain, whose sizes are all symbolic, and its inputs."""
    domain, _, op_type = name.rpartition(".")
    feeds = as_arrays({f"x{n}": x for n, x in enumerate(inputs)})
    results = [f"y{n}" for n in range(outputs)]
    ports = [_input_for(name, x, [None] * x.ndim) for name, x in feeds.items()]
    body = graph([node(op_type, feeds, results, domain=domain, **attributes)], ports, results)
    versions = DOMAINS | {domain: version or DOMAINS[domain]}
    opsets = [helper.make_opsetid(*pair) for pair in versions.items()]
    return helper.make_model(body, opset_imports=opsets, ir_version=10), feeds


def run_code(proto, **feeds):
    return kiln.compile(proto, threads=1).run(as_arrays(feeds))


def results_of(proto, feeds, native=False):
    return list(kiln.compile(proto).run(feeds) if native else run(proto, **feeds).values())


def assert_agrees(proto, feeds, native=False):
    assert_same(results_of(proto, feeds, native), session_of(proto).run(None, feeds))


def assert_code_matches_onnxruntime(proto, *runs):
    """One executable must serve each of the runs."""
    executable, session = kiln.compile(proto, threads=1), session_of(proto)
    for feeds in map(as_arrays, runs):
        assert_same(list(executable.run(feeds)), session.run(None, feeds))


class Call:
    """`examples` give each operand's dtype and rank, or are None for one that is left out.

    Every size is a symbol of its own, except in the operands whose positions are `fixed`. Those
    that are `constant` become weights.
    """

    def __init__(
        self, op_type, *examples, outputs=1, opset=21, fixed=(), constant=(), **attributes
    ):
        self.examples, self.constant = examples, constant
        self.names = ["" if x is None else f"x{k}" for k, x in enumerate(examples)]
        inputs = []
        for name, x in self._feeds(examples).items():
            is_fixed = self.names.index(name) in fixed
            shape = x.shape if is_fixed else [f"{name}_{axis}" for axis in range(x.ndim)]
            inputs.append(_input_for(name, x, shape))
        weights = {self.names[k]: examples[k] for k in constant}
        results = [f"y{k}" for k in range(outputs)]
        call = node(op_type, self.names, results, **attributes)
        self.proto = model([call], inputs, results, opset=opset, **weights)

    def _feeds(self, operands):
        pairs = enumerate(zip(self.names, operands or self.examples, strict=True))
        return {name: np.asarray(x) for k, (name, x) in pairs if name and k not in self.constant}

    @cached_property
    def executable(self):
        return kiln.compile(self.proto, threads=2)

    def interpreted(self, *operands):
        return list(run(self.proto, **self._feeds(operands)).values())

    def native(self, *operands):
        return list(self.executable.run(self._feeds(operands)))

    def expected(self, *operands):
        return session_of(self.proto).run(None, self._feeds(operands))

    def assert_matches(self, *operands, native=False):
        results = (self.native if native else self.interpreted)(*operands)
        assert_same(results, self.expected(*operands))
