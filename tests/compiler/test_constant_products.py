import numpy as np
import pytest
from harness import HOST, assert_matches_at, compiled, graph_of, random, weight

import tensorkiln as kiln
from tensorkiln import ops, targets
from tensorkiln.compiler import fused_graph


def positional(x):
    keys = ops.matmul(weight(256, 128), weight(128, 160, seed=1)) + weight(160)
    return ops.matmul(x, ops.swap_last(keys))


def count_products(graph, target=HOST):
    return sum(bool(group.anchor) for group in fused_graph(graph, target).groups)


@pytest.mark.parametrize("target", [HOST, targets.AVX2, targets.NEON], ids=["host", "avx2", "neon"])
def test_a_product_of_weights_is_not_repeated_in_each_run(target):
    assert count_products(graph_of(positional, x=("rows", 160)), target) == 1


def test_the_result_is_right_and_a_saved_file_keeps_the_weights():
    model = compiled(graph_of(positional, x=("rows", 160)))
    assert_matches_at(model, rows=[1, 9])
    again, x = kiln.load_buffer(kiln.save_buffer(model.executable), recompile=True), random(3, 160)
    assert again._program() == kiln.Program(model.graph)
    np.testing.assert_allclose(again.run({"x": x})[0], model.run(x=x)[0], atol=1e-3)


def test_a_product_that_is_larger_than_its_weights_is_left():
    def adapted(x):
        return ops.matmul(x, ops.matmul(weight(1024, 8), weight(8, 1024)))

    assert count_products(graph_of(adapted, x=("rows", 1024))) == 2
