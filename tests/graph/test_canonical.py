import dataclasses

import numpy as np
import onnx
import pytest
from cli.samples import make_model
from formats import samples
from formats.samples import program_of

import tensorkiln as kiln
from tensorkiln import dtypes, ops
from tensorkiln.graph import verify


def test_the_order_and_the_names_of_a_models_nodes_make_no_difference():
    head = "(float[n] x, float[m] z, float[k] w) => (float[?] y)"
    first = f"{head} {{ a = Concat<axis=0>(x, z) b = Neg(w) c = Add(x, z) y = Sum(a, b, c) }}"
    second = f"{head} {{ r = Add(x, z) q = Neg(w) p = Concat<axis=0>(x, z) y = Sum(p, q, r) }}"
    a, b = (kiln.parse_onnx(make_model(text)) for text in (first, second))
    assert a.sort() == b.sort() and hash(a) == hash(b)
    assert str(a.sort()) == str(b.sort())


def test_sizes_from_data_are_numbered_afresh():
    a, b = samples.everything(), samples.everything()
    assert str(a) != str(b)
    assert a == b == a.sort() and str(a.sort()) == str(b.sort()) == str(a.sort().sort())
    verify(a.sort()._graph)
    samples.assert_gives_everything(kiln.compile(a.sort()))


def test_two_readings_of_a_model_with_sizes_from_data_are_equal():
    text = """(float[n] x) => (int64[1, ?] y) {
        a = NonZero(x) m = Relu(x) b = NonZero(m) y = Add(a, b) }"""
    data = onnx.ModelProto.SerializeToString(make_model(text))
    assert kiln.parse_onnx(data) == kiln.parse_onnx(data)


def adding(value, dtype=np.float32, **inputs):
    return program_of(lambda x: x + ops.constant(value, dtype), **(inputs or {"x": ("n",)}))


def test_weights_are_compared_by_their_bits():
    nans = np.array([0x7FC0_0000, 0x7FC0_0001], np.uint32).view(np.float32)
    large = np.zeros(5000, np.float32)
    other = large.copy()
    other[4321] = -0.0
    assert adding(nans[:1]) == adding(nans[:1].copy()) != adding(nans[1:])
    assert adding(large) == adding(large.copy()[::-1]) != adding(other)


def looping(step):
    return lambda x: ops.loop(lambda _, state: [state[0] + step], [x], limit=3)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda x: x - x * x, lambda x: x * x - x),
        (lambda x: {"a": x, "b": -x}, lambda x: {"b": -x, "a": x}),
        (lambda x: ops.pad(x, [(1, 0)], 0.0), lambda x: ops.pad(x, [(1, 0)], -0.0)),
        (lambda x: ops.cast(x, dtypes.int32), lambda x: ops.cast(x, dtypes.uint32)),
        (looping(1), looping(2)),
    ],
    ids=["operands", "outputs", "attribute", "dtype", "body"],
)
def test_a_difference_in_structure_shows(first, second):
    assert program_of(first, x=("n",)) == program_of(first, x=("n",))
    assert program_of(first, x=("n",)) != program_of(second, x=("n",))


def test_the_interface_and_the_metadata_count():
    assert adding(1, x=("n",)) != adding(1, x=("m",))
    a, b = (
        kiln.Program(dataclasses.replace(adding(1)._graph, metadata=dict(pairs)))
        for pairs in (["a1", "b2"], ["b2", "a1"])
    )
    assert a == b != adding(1) != "a string"
