"""An output that updates an input, or appends to one, may share its buffer."""

import numpy as np
import onnx.parser
import pytest
from harness import assert_close, build, guarded, random

import tensorkiln as kiln
from tensorkiln import ops


def decoder(past, new):
    present = ops.concat([past, new * 2], 2)
    scores = ops.matmul(new, ops.transpose(present, (0, 1, 3, 2)))
    return {"y": ops.matmul(ops.softmax(scores, -1), present), "present": present}


def projected(past, new):
    """A matmul reads this cache by address."""
    present = ops.concat([past, new * 2], 2)
    return {"y": ops.matmul(present, ops.constant(random(20, 5))), "present": present}


SHAPES = {"past": ("batch", "heads", "old", 20), "new": ("batch", "heads", "added", 20)}


@pytest.fixture(scope="module", params=[decoder, projected])
def model(request):
    return build(request.param, **SHAPES)


@pytest.mark.parametrize("outer", [(1, 1), (1, 3), (2, 1), (2, 3)])
@pytest.mark.parametrize("order", ["C", "F"])
def test_a_cache_grows_inside_its_buffer(model, outer, order):
    buffer = np.asarray(guarded(np.full((*outer, 12, 20), 7, np.float32)), order=order)
    length = 0
    for added in (5, 1, 0, 1, 5):
        inputs = {"past": buffer[:, :, :length], "new": random(*outer, added, 20, seed=length)}
        expected = ops.interpret(model.graph, inputs)
        length += added
        outputs = model.executable.run(inputs, out={"present": buffer[:, :, :length]})
        assert_close(outputs["y"], expected["y"])
        assert_close(buffer[:, :, :length], expected["present"])
        assert (buffer[:, :, length:] == 7).all()


def test_only_the_new_rows_are_written(tmp_path):
    """A page of a private mapping stops following its file once it is written."""
    shape = (1, 2, 1024, 20)
    file = np.lib.format.open_memmap(tmp_path / "cache.npy", "w+", np.float32, shape)
    buffer = np.asarray(np.load(tmp_path / "cache.npy", mmap_mode="c"))
    inputs = {"past": buffer[:, :, :1000], "new": np.ones((1, 2, 1, 20), np.float32)}
    build(decoder, **SHAPES).executable.run(inputs, out={"present": buffer[:, :, :1001]})
    file[...] = 5
    assert (buffer[:, :, 100:900] == 5).all()
    assert (buffer[:, :, 1000] == 2).all()


def test_any_other_overlap_is_refused_before_anything_is_written(model):
    buffer = random(1, 2, 12, 20)
    before, new = buffer.copy(), random(1, 2, 1, 20)
    for inputs, out in [
        ({"past": buffer[:, :, 1:5], "new": new}, buffer[:, :, :5]),
        ({"past": buffer[:, :, :4], "new": buffer[:, :, 4:5]}, buffer[:, :, :5]),
    ]:
        with pytest.raises(kiln.InputError, match="overlaps"):
            model.executable.run(inputs, out={"present": out})
    np.testing.assert_array_equal(buffer, before)


def parsed(text):
    opsets = '<ir_version: 10, opset_import: ["": 24, "com.microsoft": 1]> g '
    return onnx.parser.parse_model(opsets + text)


def private_copy_of(path, shape):
    """A file, and a mapping whose pages follow it until they are written."""
    file = np.lib.format.open_memmap(path, "w+", np.float32, shape)
    return file, np.asarray(np.load(path, mmap_mode="c"))


GQA = """
    ({0}[b, n, 64] qkv, {0}[b, 1, past, 16] k, {0}[b, 1, past, 16] v, int32[b] last, int32 total)
    => ({0}[b, n, 32] y, {0}[b, 1, all, 16] k2, {0}[b, 1, all, 16] v2) {{
      y, k2, v2 = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1>(
        qkv, "", "", k, v, last, total)
    }}
"""


@pytest.mark.parametrize("is_one_buffer", [False, True], ids=["growing views", "one buffer"])
@pytest.mark.parametrize(
    ("element", "target"), [("float", "cpu"), ("float16", "cpu"), ("float", "sim")]
)
def test_group_query_attention_decodes_in_its_callers_buffers(element, target, is_one_buffer):
    executable = kiln.compile(parsed(GQA.format(element)), target=target)
    dtype = executable.inputs[0].dtype
    buffers = {name: np.full((2, 1, 12, 16), np.nan, dtype) for name in "kv"}
    apart, length = {name: np.zeros((2, 1, 0, 16), dtype) for name in "kv"}, 0
    for added in (5, 1, 1):
        old, length = length, length + added
        feeds = {"qkv": random(2, added, 64, seed=old).astype(dtype)}
        feeds |= {"last": np.int32([length - 1] * 2), "total": np.array(length, np.int32)}
        expected = executable.run(feeds | apart)
        apart = {"k": expected["k2"], "v": expected["v2"]}
        past = {x: y if is_one_buffer else y[:, :, :old] for x, y in buffers.items()}
        out = {f"{x}2": y if is_one_buffer else y[:, :, :length] for x, y in buffers.items()}
        np.testing.assert_array_equal(executable.run(feeds | past, out=out)["y"], expected["y"])
        for name in "kv":
            np.testing.assert_array_equal(buffers[name][:, :, :length], apart[name])


@pytest.mark.parametrize("lengths", [(1000, 1001), (1024, 1024)])
def test_group_query_attention_writes_only_its_new_rows(tmp_path, lengths):
    file, cache = private_copy_of(tmp_path / "cache.npy", (2, 2, 1, 1024, 16))
    feeds = {"qkv": np.ones((2, 1, 64), np.float32), "last": np.int32([1000, 990])}
    feeds |= {"total": np.array(1001, np.int32)}
    feeds |= {"k": cache[0, :, :, : lengths[0]], "v": cache[1, :, :, : lengths[0]]}
    executable = kiln.compile(parsed(GQA.format("float")))
    with pytest.raises(kiln.InputError, match=r"the length of out\['k2'\]"):
        executable.run(feeds, out={"k2": cache[0, :, :, :999]})
    executable.run(
        feeds, out={"k2": cache[0, :, :, : lengths[1]], "v2": cache[1, :, :, : lengths[1]]}
    )
    file[...] = 5
    assert (cache[..., 100:900, :] == 5).all()
    assert (cache[:, 0, 0, 1000] == 1).all() and (cache[:, 1, 0, 990] == 1).all()


TENSOR_SCATTER = """
    (float[b, rows, 16] cache, float[b, n, 16] new, int64[b] at) => (float[] next, float[] old) {
      next = TensorScatter(cache, new, at)
      old = ReduceSum<keepdims=0>(cache)
    }
"""


def test_tensor_scatter_updates_in_place_after_the_caches_other_readers(tmp_path):
    file, cache = private_copy_of(tmp_path / "cache.npy", (2, 1024, 16))
    executable = kiln.compile(parsed(TENSOR_SCATTER))
    feeds = {"cache": cache, "new": np.ones((2, 3, 16), np.float32)}
    with pytest.raises(kiln.InputError, match="out of range"):
        executable.run(feeds | {"at": np.array([0, 1023])}, out={"next": cache})
    assert not cache.any()
    outputs = executable.run(feeds | {"at": np.array([0, 1000])}, out={"next": cache})
    assert (outputs["old"], cache.sum()) == (0, 96)
    file[...] = 5
    assert (cache[:, 100:900] == 5).all()


@pytest.mark.parametrize("target", ["cpu", "sim"])
@pytest.mark.parametrize("step", [1, 2], ids=["contiguous", "with gaps"])
def test_a_traced_functions_written_arguments_are_updated_where_they_lie(target, step):
    def update(cache, count, square):
        cache[1] = cache[0] + count
        count += 1
        square[:] = square.T * 2
        return cache.sum()

    arrays = {"cache": random(4, 3), "count": random(3), "square": random(5, 5)}
    executable = kiln.compile(
        kiln.trace(update, {x: kiln.Tensor(y) for x, y in arrays.items()}), target=target
    )
    expected = executable.run(arrays)
    spaced = {x: np.repeat(y, step, -1)[..., ::step] for x, y in arrays.items()}
    outputs = executable.run(spaced, out=spaced)
    for name, array in expected.items():
        np.testing.assert_array_equal(spaced.get(name, outputs[name]), array)


@pytest.mark.parametrize(("output", "length"), [("edited", 3), ("present", 4), ("twice", 5)])
def test_any_update_of_an_input_may_share_its_buffer(output, length):
    def updates(past, new):
        edited, present = ops.scatter(past, [ops.constant([0])], new, 0), ops.concat([past, new], 0)
        return {"edited": edited, "twice": ops.concat([present, -new], 0), "present": present}

    model, cache = build(updates, past=("n", 4), new=(1, 4)), random(8, 4)
    inputs = {"past": cache[:3], "new": random(1, 4)}
    expected = {name: y.copy() for name, y in ops.interpret(model.graph, inputs).items()}
    outputs = model.executable.run(inputs, out={output: cache[:length]})
    assert_close(cache[:length], expected[output])
    for name, y in expected.items():
        assert_close(outputs[name], y)


def test_a_traced_function_may_return_the_argument_that_it_writes():
    def remember(cache, row):
        cache[1] = row
        return cache

    inputs = {"cache": np.zeros((3, 2), np.float32), "row": np.ones(2, np.float32)}
    program = kiln.trace(remember, {name: kiln.Tensor(x) for name, x in inputs.items()})
    outputs = kiln.compile(program).run(inputs, out={"cache": inputs["cache"]})
    assert outputs["output"].tolist() == inputs["cache"].tolist() == [[0, 0], [1, 1], [0, 0]]
