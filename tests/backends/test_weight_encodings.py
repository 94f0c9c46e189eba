"""Narrow weights stay narrow on every target."""

import pytest
from harness import graph_of, random

import tensorkiln as kiln
from tensorkiln import ops

SIZE = 512
# Of the float32 size. Four bits a weight have a float32 scale for every 32.
SHARES = {"float16": 1 / 2, "bfloat16": 1 / 2, "int8-weights": 1 / 4, "int4-weights": 5 / 32}


@pytest.mark.parametrize("target", ["cpu:x86-64-v3", "cuda:sm_90", "amdgpu:gfx942"])
@pytest.mark.parametrize("mode", SHARES)
def test_quantized_weights_are_stored_once_and_narrow(mode, target):
    matrix = random(SIZE, SIZE)
    program = kiln.Program(graph_of(lambda x: ops.matmul(x, ops.constant(matrix)), x=("n", SIZE)))
    quantized = kiln.quantize(program, mode)
    executable = kiln.compile(quantized, target=target)
    stored = sum(map(len, executable._image.program.blobs))
    assert stored <= 1.02 * SHARES[mode] * matrix.nbytes
    assert executable._program() == quantized
