"""Each family against `transformers`, on tiny random models, for `make test-families`."""

import json

import numpy as np
import pytest
import torch
import transformers
from text_models import END, START, VOCABULARY, write_json, write_tokenizer

from tensorkiln import text

SIZES = {"vocab_size": VOCABULARY, "hidden_size": 48, "intermediate_size": 80}
SIZES |= {"num_hidden_layers": 3, "num_attention_heads": 4, "pad_token_id": 1}
DECODER = SIZES | {"num_key_value_heads": 2, "max_position_embeddings": 256, "eos_token_id": END}
TRAINED = {"original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG = {"type": "longrope", "short_factor": [1.0, 1.1, 1.2], "long_factor": [1.5, 3.0, 9.0]}
GEMMA = {"head_dim": 16, "sliding_window": 20, "sliding_window_pattern": 2, "rope_theta": 5e4}
GEMMA |= {"query_pre_attn_scalar": 24, "rope_local_base_freq": 300.0}
GEMMA |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "final_logit_softcapping": 3.0}
SLIDING = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}

# In the old spelling. The library saves them in the new one.
DECODERS = {
    "llama 2": (
        "llama",
        {"num_key_value_heads": 4, "rope_scaling": {"type": "linear", "factor": 2.0}},
    ),
    "llama 3": ("llama", {"rope_theta": 5e2, "rope_scaling": LLAMA3 | TRAINED, "head_dim": 20}),
    "llama, biases": ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
    "llama, dynamic": ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}),
    "mistral": ("mistral", {"sliding_window": 20}),
    "qwen2": ("qwen2", {"sliding_window": 20, "tie_word_embeddings": True}),
    "qwen2, yarn": ("qwen2", SLIDING | {"rope_scaling": {"type": "yarn", "factor": 4.0} | TRAINED}),
    "qwen3": ("qwen3", SLIDING | {"head_dim": 32, "attention_bias": True}),
    "gemma3": ("gemma3_text", GEMMA),
    "phi3": ("phi3", {"sliding_window": 20}),
    "phi3, long": ("phi3", TRAINED | {"rope_scaling": LONG, "partial_rotary_factor": 0.5}),
}
PROMPT = np.random.default_rng(0).integers(2, 256, 55).tolist()


def saved_model(folder, kind, config, dtype=torch.float32):
    """Biases and norms are random too, which they wouldn't be as the library starts them."""
    write_json(folder, {"config.json": config})
    torch.manual_seed(0)
    model = kind.from_config(transformers.AutoConfig.from_pretrained(folder)).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight.copy_((weight + 0.2 * torch.randn_like(weight)).to(dtype))
    model.save_pretrained(folder, max_shard_size="100KB")
    if dtype != torch.float32:
        kind.from_pretrained(folder, dtype=dtype).save_pretrained(folder, max_shard_size="100KB")
    return model


def assert_generates_as(model, generator, prompt, count=16):
    reply = generator.generate(
        prompt, max_tokens=count, temperature=0, logprobs=True, ignore_eos=True
    )
    tokens = list(prompt)
    for entry in reply.logprobs:
        with torch.no_grad():
            expected = model(torch.tensor([tokens])).logits[0, -1].log_softmax(0)
        assert entry.token == expected.argmax()
        assert entry.logprob == pytest.approx(expected.max().item(), abs=2e-4)
        tokens.append(entry.token)
    assert len(tokens) == len(prompt) + count


@pytest.mark.parametrize("name", DECODERS)
def test_a_decoder_in_both_spellings(tmp_path, name):
    family, own = DECODERS[name]
    config = DECODER | own | {"model_type": family}
    dtype = {"llama 3": torch.bfloat16, "gemma3": torch.bfloat16, "phi3": torch.float16}
    model = saved_model(
        tmp_path, transformers.AutoModelForCausalLM, config, dtype.get(name, torch.float32)
    )
    write_tokenizer(tmp_path)
    assert "rope_parameters" in json.loads((tmp_path / "config.json").read_text())
    assert_generates_as(model, text.Generator(tmp_path), PROMPT)
    write_json(tmp_path, {"config.json": config})
    assert_generates_as(model, generator := text.Generator(tmp_path), PROMPT)
    assert_generates_as(model, generator, PROMPT * 2, count=2)  # after a shorter one's prefix


def test_the_text_model_of_a_gemma_that_also_sees(tmp_path):
    sight = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    sight |= {"num_attention_heads": 1, "image_size": 8, "patch_size": 4}
    config = {"model_type": "gemma3", "text_config": DECODER | GEMMA, "vision_config": sight}
    config["text_config"].pop("final_logit_softcapping")
    model = saved_model(tmp_path, transformers.AutoModelForImageTextToText, config)
    write_tokenizer(tmp_path)
    assert_generates_as(model, text.Generator(tmp_path), PROMPT)


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta"])
def test_an_encoder(tmp_path, family):
    config = SIZES | {"model_type": family, "max_position_embeddings": 66, "num_labels": 1}
    config |= {"type_vocab_size": 2 if family == "bert" else 1, "layer_norm_eps": 1e-5}
    model = saved_model(tmp_path, transformers.AutoModelForSequenceClassification, config)
    write_tokenizer(tmp_path, is_encoder=True)
    texts = ["A", "A padding token, \1, has no position", "Longer than a page of tokens"]
    vectors, scores = (
        text.Embedder(tmp_path).embed(texts),
        text.Reranker(tmp_path).score("Q", texts),
    )
    for each, vector, score in zip(texts, vectors, scores, strict=True):
        pair = torch.tensor([[START, *b"Q", END, *each.encode(), END]])
        types = (torch.arange(pair.shape[1])[None] > 2) * int(family == "bert")
        with torch.no_grad():
            states = model.base_model(
                torch.tensor([[START, *each.encode(), END]])
            ).last_hidden_state
            assert score == pytest.approx(model(pair, token_type_ids=types).logits.item(), abs=1e-4)
        np.testing.assert_allclose(vector, states[0].mean(0), atol=1e-4)


def test_smollm2_chats_as_in_transformers():
    repo = "HuggingFaceTB/SmolLM2-135M-Instruct"
    messages = [{"role": "user", "content": "Why is the sky blue?"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(repo)
    model = transformers.AutoModelForCausalLM.from_pretrained(repo, dtype=torch.float32)
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    expected = model.generate(**inputs, max_new_tokens=48, do_sample=False)[0]
    reply = text.Generator(f"hf://{repo}").chat(messages, max_tokens=48, temperature=0)
    assert reply.tokens == expected[reply.prompt_tokens :].tolist()
    assert reply.text == tokenizer.decode(reply.tokens, skip_special_tokens=True)


@pytest.mark.parametrize(
    "repo", ["sentence-transformers/all-MiniLM-L6-v2", "FacebookAI/roberta-base"]
)
def test_a_real_encoder_embeds_as_in_transformers(repo):
    texts, embedder = ["Kilns fire clay.", "Ça va? 漢字 " * 200], text.Embedder(f"hf://{repo}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(repo)
    model = transformers.AutoModel.from_pretrained(repo)
    for each, vector in zip(texts, embedder.embed(texts), strict=True):
        inputs = tokenizer(
            each, truncation=True, max_length=embedder.max_length, return_tensors="pt"
        )
        with torch.no_grad():
            mean = model(**inputs).last_hidden_state[0].mean(0)
        np.testing.assert_allclose(vector / np.linalg.norm(vector), mean / mean.norm(), atol=1e-4)
