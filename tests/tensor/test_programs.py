import weakref

import numpy as np
import pytest

import tensorkiln as kiln
from tensorkiln import Tensor, Variable

WEIGHTS = np.array([[1, -1], [2, 0], [0, 3]], np.float32)
X = np.arange(12, dtype=np.float32).reshape(4, 3) - 4


@pytest.fixture(scope="module")
def model():
    b = kiln.Builder()
    x = b.input("x", "float32", ("batch", 3))
    return kiln.parse_onnx(b.to_onnx({"y": b.op.Relu(b.op.MatMul(x, b.constant(WEIGHTS)))}))


def test_preprocessing_a_model_and_postprocessing_are_one_saved_file(model, tmp_path):
    mean = Tensor([1.0, 2.0, 3.0])

    def pipeline(pixels):
        scores = model(pixels - mean)
        return {"best": scores.argmax(1), "share": scores[1:].sum() / pixels.shape[0]}

    program = kiln.trace(pipeline, {"pixels": X[:2]}, shapes={"pixels": ("n", 3)})
    mean[0] = 100
    kiln.save(kiln.compile(program), tmp_path / "all.kiln")
    outputs = kiln.load(tmp_path / "all.kiln", recompile=True).run({"pixels": X})
    scores = np.maximum((X - [1, 2, 3]) @ WEIGHTS, 0)
    np.testing.assert_array_equal(outputs["best"], scores.argmax(1))
    np.testing.assert_allclose(outputs["share"], scores[1:].sum() / 4)


def test_a_program_is_called_by_position_by_name_or_with_a_dict(model):
    expected = np.maximum(X @ WEIGHTS, 0).tolist()
    x = Tensor(X)
    for result in (model(x), model(x=x), model({"x": x})["y"], kiln.jit(model)(x)):
        assert result.tolist() == expected
    assert model(x[1:2]).tolist() == expected[1:2]


def test_a_state_that_goes_round_through_a_program_leaves_no_history_behind():
    step = kiln.trace(lambda x: (x + 1, x.sum()), {"x": X})
    state, _ = step(Tensor(X))
    first = weakref.ref(state._read())
    for _ in range(4):
        state, total = step(state)
        total.item()
    assert first() is None


def test_gradients_pass_through_a_program(model):
    x = Tensor(X)
    model(x).sum().backward()
    np.testing.assert_array_equal(x.grad.numpy(), (X @ WEIGHTS > 0) @ WEIGHTS.T)


@pytest.mark.parametrize("wrap", [kiln.jit, lambda function: function])
def test_a_program_checks_its_tensors(model, wrap):
    for bad in (Tensor(X.T), Tensor(X[0]), Tensor(X).int()):
        with pytest.raises(kiln.InputError, match="x"):
            wrap(model)(bad)
    with pytest.raises(kiln.InputError, match="missing"):
        wrap(model)(z=Tensor(X))


def test_a_program_with_sizes_from_data_can_be_used_twice_in_a_trace():
    shapes = {"x": ("n",)}
    kept = kiln.trace(lambda x: x[x > 0], {"x": X[0]}, shapes=shapes)
    kept = kiln.load_buffer(kiln.save_buffer(kept))
    twice = kiln.trace(lambda x: kept(kept(x) - 5), {"x": X[0]}, shapes=shapes)
    assert twice(Tensor(X.ravel())).tolist() == [1, 2]


def test_a_written_argument_becomes_an_output_and_a_variable_an_input():
    def put(cache, row, position):
        cache[position] = row

    example = Tensor(X)
    position = Variable("position", 0, 9).bind(1)
    executable = kiln.compile(
        kiln.trace(put, {"cache": example, "row": X[0], "position": position})
    )
    outputs = executable.run({"cache": X, "row": X[0], "position": np.array(2)})
    np.testing.assert_array_equal(outputs["cache"], X[[0, 1, 0, 3]])
    np.testing.assert_array_equal(example.numpy(), X)
    with pytest.raises(kiln.InputError):
        executable.run({"cache": X, "row": X[0], "position": np.array(4)})


def test_a_traced_draw_is_new_in_each_run():
    noisy = kiln.compile(kiln.trace(lambda x: x + Tensor.rand(3), {"x": X[0]}))
    assert noisy.run({"x": X[0]})[0].tolist() != noisy.run({"x": X[0]})[0].tolist()


def test_a_program_cant_write_what_it_captures():
    state = Tensor([0.0])
    with pytest.raises(RuntimeError, match="as an input"):
        kiln.trace(lambda x: state.assign(x), {"x": state})


def test_only_an_index_or_a_slice_makes_a_failed_call_an_index_error():
    third = kiln.trace(lambda x: x[2] + 1, {"x": X[0]}, shapes={"x": ("n",)})
    for program in third, kiln.load_buffer(kiln.save_buffer(third)):
        with pytest.raises(IndexError):
            program(Tensor([1.0, 2.0]))

    name = "a slice must lie"
    add = kiln.trace(lambda x, y: x + y, {name: X[0], "y": X[0]}, shapes={name: ("n",)})
    with pytest.raises(kiln.InputError, match=name) as caught:
        add(Tensor([1.0, 2.0]), Tensor(X[0]))
    assert not isinstance(caught.value, IndexError)


@pytest.mark.parametrize("name", ["(length)", "(offset 1)"])
def test_a_variable_varies_whatever_its_name(name):
    traces = []

    @kiln.jit
    def total(x, count):
        traces.append(name)
        return x[:count].sum()

    count = Variable(name, 1, 3)
    assert [total(Tensor([1, 2, 4]), count.bind(n)).item() for n in (2, 3)] == [3, 7]
    assert len(traces) == 1
