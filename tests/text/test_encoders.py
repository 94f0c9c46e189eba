import random
import string
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy
from text_models import (
    BERT,
    END,
    START,
    bert_embedding,
    bert_score,
    bert_states,
    write_bert,
    write_json,
    write_reranker,
)

import tensorkiln as kiln
from tensorkiln import text
from tensorkiln.frontend.transformer.pooling import MODES

TEXTS = ["".join(random.Random(n).choices(string.ascii_uppercase, k=n)) for n in range(60)]


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return text.Embedder(write_bert(tmp_path_factory.mktemp("bert"), prompts={"query": "Q: "}))


def test_texts_are_truncated_pooled_and_normalized(embedder):
    vectors = embedder.embed(TEXTS)
    assert vectors.dtype == np.float32 and embedder.embed([]).shape == (0, 32)
    np.testing.assert_allclose(vectors, list(map(bert_embedding, TEXTS)), atol=1e-5)


def test_a_vector_is_the_same_to_the_bit_whatever_it_is_packed_with(embedder):
    alone = np.concatenate([embedder.embed([each]) for each in TEXTS])
    before = embedder._packer.prompt_tokens
    with ThreadPoolExecutor(4) as pool:
        for start, vectors in enumerate(pool.map(embedder.embed, [TEXTS[n:] for n in range(4)])):
            np.testing.assert_array_equal(vectors, alone[start:])
    lengths = [min(len(each) + 2, 48) for n in range(4) for each in TEXTS[n:]]
    assert embedder._packer.prompt_tokens - before == sum(lengths)


def test_prompts_token_ids_and_fewer_dimensions(embedder):
    (whole,) = embedder.embed(["Q: Hi"])
    np.testing.assert_array_equal(embedder.embed(["Hi"], prompt_name="query")[0], whole)
    np.testing.assert_array_equal(embedder.embed([[START, *b"Q: Hi", END]])[0], whole)
    (short,) = embedder.embed(["Q: Hi"], dimensions=8)
    np.testing.assert_allclose(short, whole[:8] / np.linalg.norm(whole[:8]), atol=1e-6)


def test_every_pooling_mode_may_leave_out_the_prompt_and_feed_a_dense_layer(tmp_path):
    pooling = dict.fromkeys(MODES.values(), True) | {"include_prompt": False}
    write_bert(tmp_path, pooling, prompts={"query": "Q:"}, default_prompt_name="query")
    modules = [{"type": "Pooling", "path": "1_Pooling"}, {"type": "Dense", "path": "2_Dense"}]
    dense = {"out_features": 5, "bias": False}
    write_json(tmp_path, {"modules.json": modules, "2_Dense/config.json": dense})
    weight = np.random.default_rng(0).normal(0, 0.03, (5, 6 * 32)).astype(np.float32)
    safetensors.numpy.save_file({"linear.weight": weight}, tmp_path / "2_Dense/model.safetensors")
    states = bert_states([START, *b"Q:Hello", END])
    own, ranks = states[3:], np.arange(4, 10)
    means = own.mean(0), own.sum(0) / np.sqrt(6), ranks @ own / ranks.sum()
    expected = np.tanh(weight @ np.concatenate([states[0], own.max(0), *means, states[-1]]))
    np.testing.assert_allclose(
        text.Embedder(tmp_path).embed(["A", "Hello"])[1], expected, atol=1e-5
    )


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        ("one", {}, "a list of texts, not str"),
        ([None], {}, "not NoneType"),
        ([[]], {}, "text 0 has no tokens"),
        ([[1] * 49], {}, "49 tokens, but the limit is 48"),
        ([[999]], {}, "it has 999"),
        (["a"], {"dimensions": 33}, "1 to 32"),
        (["a"], {"prompt_name": "passage"}, "only .'query'"),
    ],
)
def test_bad_input_is_refused_by_name(embedder, texts, options, message):
    with pytest.raises(kiln.InputError, match=message):
        embedder.embed(texts, **options)


def test_a_reranker_gives_logits(tmp_path):
    reranker = text.Reranker(write_reranker(tmp_path))
    expected = [bert_score("Why?", each) for each in TEXTS[1:40]]
    np.testing.assert_allclose(reranker.score("Why?", TEXTS[1:40]), expected, atol=1e-4)
    assert reranker.score("Why?", ["A" * 500]) == reranker.score("Why?", ["A" * 57])


@pytest.mark.parametrize(
    ("kind", "files", "message"),
    [
        (text.Embedder, {"config.json": BERT | {"model_type": "mpnet"}}, "'mpnet'"),
        (text.Embedder, {"config.json": BERT | {"position_embedding_type": "alibi"}}, "'alibi'"),
        (text.Embedder, {"modules.json": [{"type": "models.LSTM"}]}, "LSTM"),
        (text.Embedder, {"1_Pooling/config.json": {"pooling_mode": "median"}}, "'median'"),
        (text.Reranker, {}, "sequence classifier"),
        (text.Generator, {}, "'bert'"),
    ],
)
def test_a_model_that_cant_be_honoured_is_refused_by_name(tmp_path, kind, files, message):
    write_json(write_bert(tmp_path), files)
    with pytest.raises(kiln.UnsupportedError, match=message):
        kind(tmp_path)
