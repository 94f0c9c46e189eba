import numpy as np
import pytest
from frontend.models import model, node, random, typed

import tensorkiln as kiln
from tensorkiln.compat import onnx_backend

DIFFERENCE = model([node("Sub", ["a", "b"], ["y"])], [typed("a", ["n"]), typed("b", ["n"])])
A, B = random(3), random(3, seed=1)


@pytest.mark.parametrize("backend", [onnx_backend, onnx_backend.Backend])
def test_inputs_come_in_order_or_by_name_and_so_do_results(backend):
    prepared = backend.prepare(DIFFERENCE, "CPU:0", threads=1, rtol=0.1)
    assert prepared.executable.threads == 1
    for results in prepared.run([A, B]), prepared.run({"b": B, "a": A}):
        assert results["y"] is results[0]
        np.testing.assert_array_equal(results[0], A - B)
    with pytest.raises(kiln.InputError, match="'a', 'b'"):
        prepared.run([A])


def test_running_compiles_nothing(monkeypatch):
    prepared = onnx_backend.prepare(DIFFERENCE)
    monkeypatch.delattr("tensorkiln.compiler.compile_graph")
    assert [prepared.run([random(n), random(n)])[0].shape for n in (1, 50)] == [(1,), (50,)]


def test_a_node_runs_at_the_opset_that_is_asked_for():
    x, softmax = random(2, 3, 4), node("Softmax", ["x"], ["y"])
    np.testing.assert_allclose(onnx_backend.run_node(softmax, x)[0].sum(), 6, rtol=1e-5)
    [old] = onnx_backend.run_node(softmax, [x], opset_version=11)
    np.testing.assert_allclose(old.sum(), 2, rtol=1e-5)


def test_a_node_may_take_a_sequence():
    [y] = onnx_backend.run_node(node("ConcatFromSequence", ["s"], ["y"], axis=0), [[A, B[:1]]])
    np.testing.assert_array_equal(y, np.concatenate([A, B[:1]]))


def test_what_it_cannot_run():
    assert onnx_backend.is_compatible(DIFFERENCE)
    assert not onnx_backend.is_compatible(model([node("Unheard", ["x"], ["y"])], [typed("x", [1])]))
    assert not onnx_backend.is_compatible(DIFFERENCE, "CUDA")
    with pytest.raises(kiln.DeviceError, match="CUDA"):
        onnx_backend.run_model(DIFFERENCE, [A, B], "CUDA")
