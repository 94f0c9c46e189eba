"""The node tests that ship with the onnx package, with fixed sizes and with symbolic ones."""

import re
import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

from tensorkiln import ops
from tensorkiln.errors import UnsupportedError
from tensorkiln.frontend.onnx import import_model
from tensorkiln.frontend.onnx.operators.registry import CONVERTERS
from tensorkiln.graph import verify

DISAGREEMENTS = re.compile(
    # It counts the padding that ceil_mode adds. ONNX Runtime and PyTorch don't.
    r"averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
    # These spell out log(sum(exp(x))), which can't give the expected digits.
    r"|logsoftmax_small_log_probability.*expanded"
    # These expect the very numbers that NumPy's generator drew.
    r"|bernoulli"
    # These expect NumPy's rounding error, 1.9e-7, where the answer is exactly 0.
    r"|dft_inverse"
)

# Why a case may be refused although every operator in it has a converter.
ACCEPTED_LACKS = re.compile(
    r"tensors of|(sequence|optional) values|Sequence|Dropout in training mode"
)
STATIC_OPERAND = "not being known until the model runs"


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [
            case for case in load_model_tests(kind="node") if not DISAGREEMENTS.search(case.name)
        ]


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def feeds_of(case):
    values = zip(case.model.graph.input, case.data_sets[0][0], strict=True)
    return {port.name: as_array(value) for port, value in values}


def import_with_static_operands(case, *, symbolic):
    """While the model needs an operand at compile time, make more of its inputs constants."""
    proto = onnx.ModelProto()
    proto.CopyFrom(case.model)
    for port in proto.graph.input if symbolic else ():
        for axis, dim in enumerate(port.type.tensor_type.shape.dim):
            dim.dim_param = f"{port.name}{axis}"
    remaining = feeds_of(case)
    while True:
        try:
            return import_model(proto)
        except UnsupportedError as error:
            if ACCEPTED_LACKS.search(str(error)) or not remaining:
                raise
            if STATIC_OPERAND not in str(error) and "must be fixed" not in str(error):
                raise
            name, value = remaining.popitem()
            proto.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))


def check(case, graph):
    verify(graph)
    feeds = {name: np.asarray(value) for name, value in feeds_of(case).items()}
    results = ops.interpret(graph, feeds).values()
    for result, expected in zip(results, case.data_sets[0][1], strict=True):
        np.testing.assert_allclose(
            result, as_array(expected), case.rtol, case.atol, err_msg=case.name, strict=True
        )


@pytest.mark.parametrize("symbolic", [False, True], ids=["fixed", "symbolic"])
@pytest.mark.parametrize("op_type", sorted(CONVERTERS))
def test_converter_gives_the_expected_values(cases, op_type, symbolic):
    for case in cases:
        if [node.op_type for node in case.model.graph.node] == [op_type]:
            try:
                graph = import_with_static_operands(case, symbolic=symbolic)
            except UnsupportedError as error:
                assert ACCEPTED_LACKS.search(str(error)), case.name
            else:
                check(case, graph)


def test_functions_and_their_expansions_are_right_or_refused(cases):
    passed = 0
    for case in cases:
        nodes = case.model.graph.node
        if len(nodes) > 1 or nodes[0].op_type not in CONVERTERS:
            try:
                graph = import_with_static_operands(case, symbolic=False)
            except UnsupportedError:
                continue
            check(case, graph)
            passed += 1
    assert passed > 400
