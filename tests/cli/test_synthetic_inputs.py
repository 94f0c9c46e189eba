import numpy as np
import pytest
from cli.samples import LOOKUP, SUM

# Like an exported decoder, it names every size apart, and reads the mask at each position.
DECODER = """(
    int64[s0, s1] input_ids, int64[s2, s3] attention_mask,
    float[s0, 2, s4, 4] past_key, float[s0, 2, s5, 4] past_value
) => (float[] cache, int64[] seen)
<int64 zero = {0}, int64 one = {1}, int64 two = {2}> {
    cache = Concat<axis = 1>(past_key, past_value)
    ids_shape = Shape(input_ids)
    cache_shape = Shape(cache)
    new = Gather(ids_shape, one)
    past = Gather(cache_shape, two)
    total = Add(new, past)
    positions = Range(zero, total, one)
    seen = Gather<axis = 1>(attention_mask, positions)
}"""

# Like a vision transformer, it has a position for each of a fixed number of patches.
PATCHES = """(float[n, c, h, w] pixels, float[1, 3, 36] positions) => (float[] y)
<int64[3] rows = {0, 0, -1}> {
    patches = MaxPool<kernel_shape = [16, 16], strides = [16, 16]>(pixels)
    flat = Reshape(patches, rows)
    y = Concat<axis = 0>(flat, positions)
}"""


def shapes(kiln, *arguments):
    return {x["name"]: tuple(x["shape"]) for x in kiln("run", *arguments, "--json").json["inputs"]}


def test_ids_fit_a_small_table(kiln, model):
    [y] = kiln("run", model(LOOKUP), "--json").json["outputs"]
    assert 0.5 <= y["min"] < y["max"] <= 2.5


def test_they_are_the_same_every_time(kiln, model):
    first, second = (kiln("run", model(SUM), "--json").json["outputs"] for _ in range(2))
    assert first == second


def test_they_follow_the_sizes_of_given_inputs(kiln, model):
    np.save("a.npy", np.zeros(5, np.float32))
    assert shapes(kiln, model(SUM), "-i", "a=a.npy")["b"] == (5,)


def test_a_mask_is_all_ones(kiln, model):
    assert kiln("run", model(DECODER), "--json").json["outputs"][1]["min"] == 1


@pytest.mark.parametrize(
    "pins", [[], ["s1=1"], ["s4=0"], ["s4=3000"], ["s5=11", "s0=3"], ["s3=16"], ["s3=5"]]
)
def test_a_mask_covers_the_cache_and_the_new_tokens(kiln, model, pins):
    chosen = shapes(kiln, model(DECODER), *(f"--dim={pin}" for pin in pins))
    batch, new = chosen["input_ids"]
    assert chosen["past_key"] == chosen["past_value"]
    assert chosen["attention_mask"] == (batch, chosen["past_key"][2] + new)


def test_an_image_gets_a_size_that_the_model_takes(kiln, model):
    batch, channels, height, width = shapes(kiln, model(PATCHES))["pixels"]
    assert (batch, channels, height // 16, width // 16) == (1, 3, 6, 6)


def test_sizes_that_cant_be_found_are_asked_for(kiln, model):
    error = kiln("run", model(PATCHES), "--dim", "h=80", status=1).err
    assert "No sizes were found" in error and "--shape" in error


def test_an_absurd_size_is_an_error(kiln, model):
    assert "too large" in kiln("run", model(SUM), "--dim", f"n={2**55}", status=1).err
