import numpy as np
import onnx
import pytest
from text_models import (
    END,
    LLAMA,
    START,
    llama_logits,
    llama_weights,
    write_bert,
    write_json,
    write_tokenizer,
)

import tensorkiln as kiln
from tensorkiln import text

PROMPT = list(b"The quick brown fox jumps over the lazy dog. ") * 4
ANGLES = np.arange(1024)[:, None] * 1e4 ** (-np.arange(8) / 8)
COS, SIN = np.cos(ANGLES).astype(np.float32), np.sin(ANGLES).astype(np.float32)
GENAI = {
    "model": {
        "context_length": 1024,
        "eos_token_id": END,
        "decoder": {"filename": "graph.onnx", "head_size": 16},
    },
    "search": {"do_sample": False},
}


def as_optimum(b):
    """A merged decoder, whose attention is spelled out, with every optional input."""
    op, positions = b.op, b.input("position_ids", "int64", ("batch", "new"))
    has_past = b.input("use_cache_branch", "bool", (1,))
    mask = b.input("attention_mask", "int64", ("batch", "total"))
    places = op.Unsqueeze(op.Sub(op.CumSum(mask, 1), 1), [1, 2])
    bias = op.Where(op.LessOrEqual(places, op.Unsqueeze(positions, [1, 3])), np.float32(0), -1e30)

    def extended(past, new):
        sides = {"then_branch": lambda: op.Concat(past, new, axis=2)}
        return op.If(has_past, else_branch=lambda: op.Identity(new), **sides)

    def attend(q, k, v, past):
        q, k, v = (
            op.Transpose(op.Reshape(x, [0, 0, -1, 16]), perm=[0, 2, 1, 3]) for x in (q, k, v)
        )
        q, k = (op.RotaryEmbedding(x, COS, SIN, positions) for x in (q, k))
        present = [extended(*pair) for pair in zip(past, (k, v), strict=True)]
        k, v = (op.Gather(x, [0, 0, 1, 1], axis=1) for x in present)
        scores = op.Mul(op.MatMul(q, op.Transpose(k, perm=[0, 1, 3, 2])), 0.25)
        mixed = op.MatMul(op.Softmax(op.Add(scores, bias)), v)
        return op.Reshape(op.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, 64]), *present

    start = op.Unsqueeze(op.Neg(b.input("num_logits_to_keep", "int64", ())), [0])
    return attend, 16, lambda x: op.Slice(x, start, [2**40], [1])


def as_genai(b):
    """The mask gives only lengths, and the size of a head is in the config."""
    op, mask = b.op, b.input("attention_mask", "int64", ("batch", "total"))
    lengths = op.Cast(op.Sub(op.ReduceSum(mask, [1], keepdims=0), 1), to=6)
    total = op.Cast(op.Gather(op.Shape(mask), 1), to=6)
    heads = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "outputs": 3}
    attention = b.domain("com.microsoft").GroupQueryAttention

    def attend(q, k, v, past):
        return attention(q, k, v, *past, lengths, total, COS, SIN, **heads)

    return attend, "kv_cache_dim", lambda x: x


def exported(style):
    b, w, outputs = kiln.Builder(23), llama_weights(), {}
    op, (attend, size, keep) = b.op, style(b)

    def linear(x, name):
        return op.MatMul(x, w[f"{name}.weight"].T)

    def norm(x, name):
        return op.RMSNormalization(x, w[f"{name}.weight"], epsilon=1e-6)

    x = op.Gather(w["model.embed_tokens.weight"], b.input("input_ids", "int64", ("batch", "new")))
    for n in range(2):
        layer, slots = f"model.layers.{n}.", [f"{n}.key", f"{n}.value"]
        past = [
            b.input(f"past_key_values.{x}", "float32", ("batch", 2, "past", size)) for x in slots
        ]
        y = norm(x, layer + "input_layernorm")
        mixed, *present = attend(*(linear(y, f"{layer}self_attn.{x}_proj") for x in "qkv"), past)
        outputs |= {f"present.{slot}": x for slot, x in zip(slots, present, strict=True)}
        x = op.Add(x, linear(mixed, layer + "self_attn.o_proj"))
        y = norm(x, layer + "post_attention_layernorm")
        gate, up = (linear(y, f"{layer}mlp.{name}_proj") for name in ("gate", "up"))
        x = op.Add(x, linear(op.Mul(op.Mul(gate, op.Sigmoid(gate)), up), layer + "mlp.down_proj"))
    return b.to_onnx({"logits": linear(norm(keep(x), "model.norm"), "lm_head"), **outputs})


@pytest.mark.parametrize(
    ("style", "file", "configs"),
    [
        (as_optimum, "onnx/model.onnx", {"config.json": LLAMA}),
        (as_genai, "graph.onnx", {"genai_config.json": GENAI}),
    ],
)
def test_an_export_is_fed_what_it_declares(tmp_path, generator, style, file, configs):
    write_tokenizer(tmp_path)
    write_json(tmp_path, configs | {file: None})
    onnx.save(exported(style), tmp_path / file)
    model = text.Generator(tmp_path)
    for prompt in (PROMPT, [7]):
        reply = model.generate(prompt, max_tokens=20, temperature=0, ignore_eos=True)
        expected = llama_logits(prompt + reply.tokens)[len(prompt) - 1 : -1].argmax(1)
        assert reply.tokens == expected.tolist()
    sampled = {"max_tokens": 10, "temperature": 1, "seed": 1}
    assert model.generate(PROMPT, **sampled) == generator.generate(PROMPT, **sampled)
    assert not model._model._caches


def test_an_exported_encoder_embeds_or_reranks(tmp_path):
    b, table = kiln.Builder(), llama_weights()["lm_head.weight"]
    tokens, mask = (b.input(x, "int64", ("batch", "n")) for x in ("input_ids", "attention_mask"))
    kept = b.op.Unsqueeze(b.op.Cast(mask, to=1), [2])
    states = b.op.CumSum(b.op.Mul(b.op.Gather(table, tokens), kept), 1)
    (write_bert(tmp_path, is_normalized=False) / "model.safetensors").unlink()
    config = {"model_type": "other", "vocab_size": len(table)}
    write_json(tmp_path, {"config.json": config})
    onnx.save(b.to_onnx({"last_hidden_state": states}), tmp_path / "model.onnx")
    texts = ["A", "Longer"]
    means = [table[[START, *x.encode(), END]].cumsum(0).mean(0) for x in texts]
    np.testing.assert_allclose(text.Embedder(tmp_path).embed(texts), means, atol=1e-6)

    classifier = {"architectures": ["OtherForSequenceClassification"], "num_labels": 1}
    write_json(tmp_path, {"config.json": config | classifier})
    logits = b.op.Slice(b.op.Gather(states, -1, axis=1), [0], [1], [1])
    onnx.save(b.to_onnx({"logits": logits}), tmp_path / "ranker.onnx")
    (tmp_path / "ranker.onnx").replace(tmp_path / "model.onnx")
    sums = [table[[START, *b"Q", END, *x.encode(), END], 0].sum() for x in texts]
    np.testing.assert_allclose(text.Reranker(tmp_path).score("Q", texts), sums, atol=1e-6)


def test_a_graph_that_cant_be_fed_is_refused(tmp_path):
    b = kiln.Builder()
    write_json(tmp_path, {"config.json": LLAMA})
    onnx.save(
        b.to_onnx({"y": b.op.Neg(b.input("pixels", "float32", (1,)))}), tmp_path / "model.onnx"
    )
    with pytest.raises(kiln.UnsupportedError, match="'pixels'"):
        text.Generator(tmp_path)
