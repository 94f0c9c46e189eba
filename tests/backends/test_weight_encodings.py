"""Narrow weights stay narrow on every target, and a microkernel is one record."""

from dataclasses import replace

import numpy as np
import pytest
from harness import HOST, assert_matches_interpreter, build, graph_of, random

import tensorkiln as kiln
from tensorkiln import ops
from tensorkiln.backends.cpu import microkernels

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


def test_a_new_microkernel_needs_only_its_record(monkeypatch):
    steps = []

    def multiply_then_add(left, right, total):
        steps.append(right.dtype)
        return total + left * right

    record = microkernels.Microkernel(
        "unfused", "float32", ("int8",), "float32", multiply_add=multiply_then_add, feature="novel"
    )
    monkeypatch.setattr(microkernels, "MICROKERNELS", (record, *microkernels.MICROKERNELS))
    weights = ops.decode(random(270, 245, dtype=np.int8))

    def layer(x):
        return ops.matmul(x, weights)

    build(layer, HOST, x=("n", 270))
    assert not steps
    capable = replace(HOST, extensions=(*HOST.extensions, "novel"))
    assert_matches_interpreter(build(layer, capable, x=("n", 270)), x=random(13, 270))
    assert set(steps) == {np.dtype(np.float32)}
