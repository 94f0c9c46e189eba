"""ONNX's node tests: all under the interpreter, and a sample as compiled code.

`make conformance` compiles every one.
"""

import re
import zlib

import conformance
import onnx
import pytest
from workers import outcome_of

from tensorkiln.compat import onnx_backend

SHARDS = 4
ONE_COMPILED_IN = 12
LISTED = conformance.listed_failures()

# Why a model may be refused once its sizes are symbolic.
NEEDS_FIXED_SIZES = re.compile(r"until the model runs|must be fixed")


class WithSymbolicSizes(conformance.Interpreted):
    def __init__(self, model):
        proto = onnx.ModelProto()
        proto.CopyFrom(model)
        for port in proto.graph.input:
            tensor = port.type.tensor_type
            sizes = [dim.dim_value for dim in tensor.shape.dim]
            may_decide_a_rank = tensor.elem_type == onnx.TensorProto.INT64 and len(sizes) == 1
            if not may_decide_a_rank and sizes != [1]:  # which often stands for a scalar
                for axis, dim in enumerate(tensor.shape.dim):
                    dim.dim_param = f"{port.name}{axis}"
        super().__init__(proto)


def outcomes(backend, part, parts):
    """A hash picks the tests, so that the sample stays the same when ONNX adds to them."""
    tests = conformance.node_tests(backend)
    chosen = [name for name in tests if zlib.crc32(name.encode()) % parts == part]
    assert len(chosen) > 100
    return {name: outcome_of(tests[name]) for name in chosen}


def surprises(outcomes):
    return {name: each for name, each in outcomes.items() if conformance.is_surprise(name, each)}


def test_the_list_of_failures_is_short_and_names_real_tests():
    tests = conformance.node_tests(onnx_backend)
    assert LISTED.keys() <= tests.keys()
    assert len(LISTED) <= 0.05 * len(tests)


def test_a_sample_passes_as_compiled_code():
    assert not surprises(outcomes(onnx_backend, 0, ONE_COMPILED_IN))


@pytest.mark.parametrize("shard", range(SHARDS))
def test_all_pass_under_the_interpreter(shard):
    assert not surprises(outcomes(conformance.Interpreted, shard, SHARDS))


def test_a_sample_passes_with_symbolic_sizes():
    results = outcomes(WithSymbolicSizes, 0, 3)
    assert not {
        n: x for n, x in surprises(results).items() if not NEEDS_FIXED_SIZES.search(x.detail)
    }
    assert sum(each.kind == "passes" for each in results.values()) > 0.9 * len(results)
