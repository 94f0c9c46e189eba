import numpy as np
import pytest
from harness import SCHEDULES, TARGET, assert_matches_interpreter, build, random

from tensorkiln import InputError, ops
from tensorkiln.dtypes import float16, float32, int32

PAGE = ops.PAGE_TOKENS


def model_of(heads, groups, depth, dtype=float32, target=TARGET, softcap=0):
    def attend(q, k, v, table, sequences, starts, stops):
        spans = sequences, starts, stops
        return ops.paged_attention(q * 2, k, v, table, *spans, scale=0.1, softcap=softcap) + q

    per_token = dict.fromkeys(("sequences", "starts", "stops"), (int32, "t"))
    pools = {"k": (dtype, "p", groups, depth, PAGE), "v": (dtype, "p", groups, PAGE, depth)}
    return build(
        attend, target, q=("t", heads, depth), **pools, table=(int32, "s", "n"), **per_token
    )


def step_of(model, spans, window=10**6):
    """Each sequence has the tokens from a start to a stop. Slots that are not in use hold NaN."""
    ports = {port.name: port for port in model.graph.inputs}
    (_, heads, depth), groups, dtype = ports["q"].shape, ports["k"].shape[1], ports["k"].dtype
    width = max(stop for _, stop in spans) // PAGE + 2
    table = np.random.default_rng(0).permutation(len(spans) * width).reshape(-1, width)
    k, v = (random(table.size, PAGE, groups, depth, dtype=dtype, seed=n) for n in (1, 2))
    for row, (_, stop) in zip(table, spans, strict=True):
        unused = np.arange(stop, width * PAGE)
        for pool in (k, v):
            pool[row[unused // PAGE], unused % PAGE] = np.nan
        row[-1] = table.size  # no token reaches it
    stops = np.concatenate([np.arange(*span) + 1 for span in spans]).astype(int32)
    return {
        "q": random(len(stops), heads, depth),
        "k": k.transpose(0, 2, 3, 1).copy(),
        "v": v.transpose(0, 2, 1, 3).copy(),
        "table": table.astype(int32),
        "sequences": np.repeat(range(len(spans)), [b - a for a, b in spans]).astype(int32),
        "starts": stops - window,
        "stops": stops,
    }


MIXED = [(0, 1), (0, 19), (70, 71), (31, 38), (15, 16), (16, 17)]


@pytest.mark.parametrize(
    ("heads", "groups", "depth", "dtype", "softcap"),
    [
        (9, 3, 64, float16, 0),
        (2, 2, 24, float32, 0),
        (7, 1, 88, float32, 1.5),
        (4, 2, 5, float16, 0),
    ],
)
def test_prompts_and_single_tokens_share_a_step(heads, groups, depth, dtype, softcap):
    model = model_of(heads, groups, depth, dtype, softcap=softcap)
    for window in (10**6, 20, 1, 0):
        assert_matches_interpreter(model, **step_of(model, MIXED, window))


@pytest.mark.cpu_schedule
@pytest.mark.parametrize("schedule", ["sse", "avx2", "avx512", "neon"])
def test_a_token_has_the_same_bits_alone(schedule):
    model = model_of(6, 2, 32, float16, SCHEDULES[schedule])
    step = step_of(model, MIXED, window=33)
    assert_matches_interpreter(model, **step)
    (together,) = model.run(**step)
    for token, expected in enumerate(together):
        own = {x: step[x][token : token + 1] for x in ("q", "sequences", "starts", "stops")}
        np.testing.assert_array_equal(model.run(**step | own)[0][0], expected)


@pytest.mark.cpu_schedule
def test_a_long_context_with_the_heads_of_a_large_model():
    model = model_of(32, 8, 128, float16)
    assert_matches_interpreter(model, **step_of(model, [(8190, 8193)]))


@pytest.mark.parametrize("name", ["table", "sequences"])
def test_a_bad_index_is_an_error(name):
    model = model_of(2, 1, 16)
    step = step_of(model, MIXED)
    step[name].flat[0] = 1000
    with pytest.raises(InputError, match="1000"):
        model.run(**step)
