"""A model of one operator whose operands are all given at run time, compared with ONNX Runtime."""

from functools import cached_property

import numpy as np
from frontend.models import model, node, run, typed
from onnx import helper

import tensorkiln as kiln


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, dtype=np.float32)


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
            inputs.append(typed(name, shape, helper.np_dtype_to_tensor_dtype(x.dtype)))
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
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        session = onnxruntime.InferenceSession(self.proto.SerializeToString(), options)
        return session.run(None, self._feeds(operands))

    def assert_matches(self, *operands, native=False):
        results = (self.native if native else self.interpreted)(*operands)
        assert_all_close(results, self.expected(*operands))


def assert_all_close(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        if result.dtype.kind == "f":
            np.testing.assert_allclose(result, wanted, rtol=1e-4, atol=1e-5, strict=True)
        else:
            np.testing.assert_array_equal(result, wanted, strict=True)
