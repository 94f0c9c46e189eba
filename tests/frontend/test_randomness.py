"""Random tensors. Each bound on a statistic is at least six standard errors wide."""

import numpy as np
import pytest
from frontend.comparing import Call
from frontend.models import model, node, normal
from harness import graph_of
from onnx import TensorProto

import tensorkiln as kiln
from tensorkiln import ops
from tensorkiln.frontend.onnx.operators.randomness import drop_at_random

COUNT = 100_000


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_uniform_numbers_fill_their_range_evenly(dtype):
    (x,) = Call("RandomUniformLike", np.zeros(COUNT, dtype), low=-1.0, high=3.0, seed=1.0).native()
    assert x.dtype == dtype and x.min() >= -1 and x.max() < 3
    assert np.abs(np.histogram(x, 10, (-1, 3))[0] / COUNT - 0.1).max() < 0.006
    assert abs(np.corrcoef(x[1:], x[:-1])[0, 1]) < 0.02


def test_normal_numbers_have_their_mean_scale_and_tails():
    (x,) = Call("RandomNormal", shape=[COUNT], mean=5.0, scale=2.0, seed=2.0).native()
    assert abs(x.mean() - 5) < 0.04 and abs(x.std() - 2) < 0.03
    assert abs(np.mean(np.abs(x - 5) > 4) - 0.0455) < 0.004


def test_a_seed_decides_the_numbers():
    call, other = (Call("RandomUniformLike", np.zeros(99, np.float32), seed=s) for s in (0.0, 0.5))
    np.testing.assert_array_equal(call.native(), call.interpreted())
    assert not np.intersect1d(call.interpreted(), other.interpreted()).size


def test_without_a_seed_every_node_and_every_run_differs():
    nodes = [node("RandomUniform", [], [y], shape=[4], dtype=TensorProto.DOUBLE) for y in "ab"]
    executable = kiln.compile(model(nodes, outputs="ab"))
    assert np.unique([*executable.run({}), *executable.run({})]).size == 16


def test_bernoulli_follows_its_chances():
    chances = np.tile(np.float32([0, 0.25, 1]), (COUNT, 1))
    (x,) = Call("Bernoulli", chances, dtype=TensorProto.BOOL, seed=3.0).interpreted()
    assert x.dtype == bool and not x[:, 0].any() and x[:, 2].all()
    assert abs(x[:, 1].mean() - 0.25) < 0.009


def test_multinomial_draws_from_the_softmax():
    chances = np.float32([[0, 0.2, 0, 0.8, 0], [0.5, 0.1, 0.1, 0, 0.3]])
    with np.errstate(divide="ignore"):
        logits = np.log(chances) + 500
    (x,) = Call("Multinomial", logits, sample_size=COUNT, seed=4.0).native()
    shares = np.array([np.bincount(row, minlength=5) / COUNT for row in x])
    assert x.dtype == np.int32 and not shares[chances == 0].any()
    assert np.abs(shares - chances).max() < 0.01


def test_dropout_scales_what_it_keeps():
    graph = graph_of(lambda x, ratio: drop_at_random(x, ratio, 5), x=(COUNT,), ratio=())
    x = normal(COUNT)
    y, is_kept = ops.interpret(graph, {"x": x, "ratio": np.array(0.75, np.float32)}).values()
    np.testing.assert_array_equal(y, 4 * x * is_kept)
    assert abs(is_kept.mean() - 0.25) < 0.009


def test_only_floats_can_be_drawn():
    with pytest.raises(kiln.ModelError, match="can't draw int64"):
        Call("RandomNormalLike", [1, 2]).interpreted()
