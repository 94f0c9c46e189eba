"""Products of one left operand share a launch, wherever that leaves every result as it was."""

import numpy as np
import pytest
from harness import (
    HOST,
    SCHEDULES,
    assert_matches_at,
    build,
    compiled,
    graph_of,
    random,
    weight,
)

from tensorkiln import InputError, ops
from tensorkiln.compiler.pipeline import fused_graph
from tensorkiln.dtypes import int32, int64
from tensorkiln.symbolic import derived


def project(x, columns, seed):
    return ops.matmul(x, weight(x.shape[-1], columns, seed=seed))


def qkv(x):
    parts = [project(x, n, seed) + weight(n, seed=seed) for seed, n in enumerate((576, 200, 33))]
    return ops.concat(parts, 1)


def gated(x):
    return project(ops.sigmoid(project(x, 700, 1)) * project(x, 700, 2), 48, 3)


def gated_thrice(x):
    return project(
        (ops.sigmoid(project(x, 300, 1)) * project(x, 300, 2)) + project(x, 300, 3), 48, 4
    )


def scaled_apart(x):
    """The second's scales are made after the first, and have to go ahead of it."""
    scales = [ops.reduce(x * n, "add", [1]) for n in (2, 3)]
    return ops.concat([project(x, 130, n) * scale for n, scale in enumerate(scales)], 1)


def reversed_gate(x):
    """A task of the second reads columns from other tasks of the first."""
    return project(ops.flip(ops.sigmoid(project(x, 700, 1)), 1) * project(x, 700, 2), 48, 3)


def normalized_gate(x):
    gate = project(x, 700, 1)
    return project(ops.reduce(gate, "add", [1]) * project(x, 700, 2), 48, 3)


def outputs(x):
    return project(x, 100, 1), project(x, 100, 2)


MERGED = {
    qkv: [3],
    gated: [2],
    gated_thrice: [2],  # the third writes over what the first made
    scaled_apart: [2],
    reversed_gate: [],
    normalized_gate: [],
    outputs: [],
}


@pytest.mark.parametrize("function", MERGED)
def test_what_is_merged(function):
    fused = fused_graph(graph_of(function, x=("rows", 64)), HOST, verify=True)
    assert [len(groups) for groups in fused.by_launch() if groups[1:]] == MERGED[function]


@pytest.mark.parametrize("target", [HOST, SCHEDULES["avx2, tiny caches"]], ids=["host", "tiny"])
@pytest.mark.parametrize("function", MERGED)
def test_results_are_right_and_the_same_at_any_thread_count(function, target):
    alone = build(function, target, 1, x=("rows", 64))
    assert_matches_at(alone, rows=[0, 1, 7, 130])
    for threads in (2, 3, 7):
        shared = type(alone.executable)(alone.executable._image, threads)
        for rows in (1, 25, 400):
            x = random(rows, 64)
            np.testing.assert_array_equal(shared.run({"x": x})[0], alone.run(x=x)[0])


def test_a_profile_times_each_product():
    engine = build(qkv, HOST, x=("rows", 64)).executable._loaded()
    flops = [timing.flops for timing in engine.profile({"x": random(5, 64)}) if timing.flops]
    assert flops == [2 * 5 * 64 * columns for columns in (576, 200, 33)]


def test_a_bad_index_in_a_later_product_is_reported():
    def looked_up(x, ids):
        table = ops.gather(weight(9, 70), [ids], 0)
        return ops.concat([project(x, 100, 1), project(x, 70, 2) + table], 1)

    graph = graph_of(looked_up, x=("rows", 64), ids=(int64, "rows"))
    assert fused_graph(graph, HOST).merged
    with pytest.raises(InputError, match="Index 9 is out of range"):
        compiled(graph, HOST).run(x=random(2, 64), ids=np.array([0, 9]))


def test_a_pair_whose_kernels_were_made_for_different_likely_depths():
    """The gate reuses the first product's kernel, whose blocks suit a much shorter sum."""

    def pair(x, w, v):
        places = ops.iota(derived(40 * x.shape[1])) * 0
        first = ops.matmul(x, w)
        left = ops.gather(first, [places], 1)
        gate, up = (ops.matmul(left, ops.gather(y, [places], 0)) for y in (w, v))
        return [ops.reduce(y, "add", [1]) for y in (gate * up, gate)]

    model = build(pair, HOST, x=(int32, "rows", "n"), w=(int32, "n", 300), v=(int32, "n", 300))
    assert_matches_at(model, rows=[3, 100, 700], n=[2])
