"""An output that only appends to an input may share its buffer."""

import numpy as np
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
