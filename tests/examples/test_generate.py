"""The example's decoding loop, on a toy model that has SmolLM2's interface."""

import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest
from cli.samples import make_model
from harness import random

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "generate" / "generate.py"))

TABLE, HEAD = random(50, 64), random(64, 50)
PROMPT = [3, 1, 4]

# The logits depend on the sum of every cached row, so a lost or stale one shows.
DECODER = """(
    int64[1, new] input_ids, int64[1, total] attention_mask,
    float[1, 1, past, 64] "past_key_values.0.key"
) => (float[1, 1, 50] logits, float[1, 1, length, 64] "present.0.key")
<int64[1] heads = {1}, int64[1] time = {2}> {
    embedded = Gather(table, input_ids)
    keys = Unsqueeze(embedded, heads)
    "present.0.key" = Concat <axis = 2> ("past_key_values.0.key", keys)
    summed = ReduceSum <keepdims = 0> ("present.0.key", time)
    state = Sin(summed)
    logits = MatMul(state, head)
}"""


@pytest.fixture
def decoder(tmp_path):
    model = make_model(DECODER)
    model.graph.initializer.extend(
        map(onnx.numpy_helper.from_array, (TABLE, HEAD), ("table", "head"))
    )
    onnx.save(model, tmp_path / "decoder.onnx")
    return tmp_path / "decoder.onnx"


@pytest.mark.parametrize("precision", EXAMPLE["PRECISIONS"])
def test_each_token_is_about_the_likeliest_after_all_before_it(decoder, precision):
    model = EXAMPLE["load_model"](decoder, precision, PROMPT)
    tokens = list(PROMPT)
    for token in EXAMPLE["generate"](model, PROMPT, 8):
        logits = np.sin(TABLE[tokens].sum(axis=0)) @ HEAD
        assert token in logits.argsort()[-2 if precision == "int4-weights" else -1 :]
        tokens.append(token)
    assert len(tokens) == len(PROMPT) + 8
