"""The example's repository, with a table of vectors in the place of MiniLM."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from serving import onnx_model, serving, write_model
from tritonclient.utils import InferenceServerException

EXAMPLE = Path(__file__).parents[2] / "examples" / "embeddings"
WORDS = {"[PAD]": 0, "clay": 1, "kiln": 2, "fire": 3}
TOKENIZER = {
    "version": "1.0",
    "truncation": {"direction": "Right", "max_length": 1, "strategy": "LongestFirst", "stride": 0},
    "padding": {"direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "[PAD]"},
    "pre_tokenizer": {"type": "Whitespace"},
    "model": {"type": "WordLevel", "vocab": WORDS, "unk_token": "[PAD]"},
}
TABLE = np.random.default_rng(0).standard_normal((len(WORDS), 384), np.float32)


def test_text_goes_in_and_embeddings_come_out(tmp_path):
    skipped = shutil.ignore_patterns("*.onnx")
    repository = shutil.copytree(EXAMPLE / "models", tmp_path / "models", ignore=skipped)
    (repository / "tokenizer" / "1" / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    names = ["input_ids", "attention_mask", "token_type_ids"]
    inputs = dict.fromkeys(names, ("int64", ("batch", "tokens")))
    lookup = onnx_model(lambda op, ids, *_: {"last_hidden_state": op.Gather(TABLE, ids)}, **inputs)
    write_model(repository, "minilm", lookup)
    pooling = runpy.run_path(str(EXAMPLE / "prepare.py"))["pooling"]()
    write_model(repository, "pooling", pooling.SerializeToString())

    with serving(repository) as served:
        client = served.client("http")
        result = client.run("embeddings", {"text": np.array([["clay"], ["kiln fire"]], object)})
        with pytest.raises(InferenceServerException, match=r"400.*'tokenizer'.*isn't UTF-8"):
            client.run("embeddings", {"text": np.array([[b"\xff"]], object)})

    sums = np.stack([TABLE[1], TABLE[2] + TABLE[3]])
    expected = sums / np.linalg.norm(sums, axis=1, keepdims=True)
    np.testing.assert_allclose(result.as_numpy("embedding"), expected, atol=1e-6)
