"""Writes tiny text models with random weights, and computes what they should give in NumPy."""

import json
import math

import numpy as np
import safetensors.numpy

START, END, CALL, END_CALL = 258, 259, 260, 261
VOCABULARY = 272  # a few more than the tokenizer has, as is usual

TEMPLATE = (
    "{% if tools %}<|start|>tools\n{{ tools | tojson }}\nAnswer in <tool_call></tool_call><|end|>"
    "{% endif %}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|end|>{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "eos_token_id": END,
}
BERT = {
    "model_type": "bert",
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 64,
}


def write_json(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content))


def write_tokenizer(folder, is_encoder=False, template=TEMPLATE):
    """Token `n` is byte `n`, up to 255. An encoder's texts go between START and END."""
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [n for n in range(256) if n not in shown]
    vocab = {chr(n if n in shown else 256 + hidden.index(n)): n for n in range(256)}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    added = {"<|start|>": START, "<|end|>": END, "<tool_call>": CALL, "</tool_call>": END_CALL}
    level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": True,
    }
    ends = {"type": "BertProcessing", "cls": ["<|start|>", START], "sep": ["<|end|>", END]}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": n, "content": x, "special": n <= END, **flags} for x, n in added.items()
        ],
        "normalizer": None,
        "pre_tokenizer": level,
        "post_processor": ends if is_encoder else None,
        "decoder": level,
        "model": {
            "type": "BPE",
            "vocab": vocab | {"zq": 256, "zqj": 257},
            "merges": ["z q", "zq j"],
        },
    }
    settings = {"eos_token": "<|end|>"} | ({} if is_encoder else {"chat_template": template})
    write_json(folder, {"tokenizer.json": tokenizer, "tokenizer_config.json": settings})


def _random_weights(shapes):
    rng, weights = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        values = rng.normal(size=shape) * (1.5 / math.sqrt(shape[1]) if shape[1:] else 0.2)
        weights[name] = (values + name.lower().endswith("norm.weight")).astype(np.float32)
    return weights


def llama_weights():
    shapes = {
        "model.embed_tokens": (VOCABULARY, 64),
        "model.norm": (64,),
        "lm_head": (VOCABULARY, 64),
    }
    for layer in range(2):
        parts = {"input_layernorm": (64,), "post_attention_layernorm": (64,)}
        parts |= {f"self_attn.{x}_proj": (32 if x in "kv" else 64, 64) for x in "qkvo"}
        parts |= {"mlp.gate_proj": (96, 64), "mlp.up_proj": (96, 64), "mlp.down_proj": (64, 96)}
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in parts.items()}
    return _random_weights({f"{name}.weight": shape for name, shape in shapes.items()})


def write_llama(folder, **config):
    """In two shards."""
    write_tokenizer(folder)
    weights = llama_weights()
    shards = {name: f"model-{n % 2}.safetensors" for n, name in enumerate(weights)}
    index = {"weight_map": shards}
    write_json(folder, {"config.json": LLAMA | config, "model.safetensors.index.json": index})
    for file in set(shards.values()):
        own = {name: x for name, x in weights.items() if shards[name] == file}
        safetensors.numpy.save_file(own, folder / file)
    return folder


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def llama_logits(tokens, window=10_000):
    """A row for each position."""
    w = {x.removesuffix(".weight"): y.astype(float) for x, y in llama_weights().items()}
    count, x = len(tokens), w["model.embed_tokens"][tokens]
    turns = np.exp(1j * np.arange(count)[:, None, None] * 1e4 ** (-np.arange(8) / 8))
    distance = np.arange(count)[:, None] - np.arange(count)

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * w[name]

    def rotated(heads):
        points = (heads[..., :8] + 1j * heads[..., 8:]) * turns
        return np.concatenate([points.real, points.imag], -1)

    for layer in ("model.layers.0.", "model.layers.1."):
        y = norm(x, layer + "input_layernorm")
        q, k, v = ((y @ w[f"{layer}self_attn.{n}_proj"].T).reshape(count, -1, 16) for n in "qkv")
        scores = np.einsum("qhd,khd->hqk", rotated(q), rotated(k).repeat(2, 1)) / 4
        shares = softmax(np.where((distance >= 0) & (distance < window), scores, -np.inf))
        mixed = np.einsum("hqk,khd->qhd", shares, v.repeat(2, 1)).reshape(count, 64)
        x = x + mixed @ w[layer + "self_attn.o_proj"].T
        y = norm(x, layer + "post_attention_layernorm")
        gate, up = (y @ w[f"{layer}mlp.{name}_proj"].T for name in ("gate", "up"))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ w[layer + "mlp.down_proj"].T
    return norm(x, "model.norm") @ w["lm_head"].T


def bert_weights():
    modules = {"embeddings.LayerNorm": (32,), "pooler.dense": (32, 32), "classifier": (1, 32)}
    for layer in range(2):
        parts = {f"attention.self.{name}": (32, 32) for name in ("query", "key", "value")}
        parts |= {"attention.output.dense": (32, 32), "attention.output.LayerNorm": (32,)}
        parts |= {
            "intermediate.dense": (48, 32),
            "output.dense": (32, 48),
            "output.LayerNorm": (32,),
        }
        modules |= {f"encoder.layer.{layer}.{name}": shape for name, shape in parts.items()}
    tables = {"word": VOCABULARY, "position": 64, "token_type": 2}
    shapes = {f"embeddings.{name}_embeddings.weight": (n, 32) for name, n in tables.items()}
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return _random_weights(shapes)


def write_bert(folder, pooling=None, is_normalized=True, **settings):
    """An embedder whose texts are cut to 48 tokens."""
    write_tokenizer(folder, is_encoder=True)
    kinds = {"": "Transformer", "1_Pooling": "Pooling"} | (
        {"2": "Normalize"} if is_normalized else {}
    )
    files = {
        "config.json": BERT,
        "modules.json": [
            {"path": x, "type": f"sentence_transformers.models.{y}"} for x, y in kinds.items()
        ],
        "1_Pooling/config.json": pooling or {"pooling_mode_mean_tokens": True},
        "sentence_bert_config.json": {"max_seq_length": 48},
        "config_sentence_transformers.json": settings,
    }
    write_json(folder, files)
    safetensors.numpy.save_file(bert_weights(), folder / "model.safetensors")
    return folder


def write_reranker(folder):
    write_tokenizer(folder, is_encoder=True)
    head = {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "LABEL_0"}}
    write_json(folder, {"config.json": BERT | head})
    weights = {x if "classifier" in x else f"bert.{x}": y for x, y in bert_weights().items()}
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    return folder


def _dense(weights, x, name):
    return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]


def bert_states(tokens, types=0):
    w, count = bert_weights(), len(tokens)

    def norm(x, name):
        normal = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
        return normal * w[f"{name}.LayerNorm.weight"] + w[f"{name}.LayerNorm.bias"]

    rows = {"word": tokens, "position": np.arange(count), "token_type": types}
    x = sum(w[f"embeddings.{x}_embeddings.weight"][y].astype(float) for x, y in rows.items())
    x = norm(x, "embeddings")
    for layer in ("encoder.layer.0.", "encoder.layer.1."):
        names = (f"{layer}attention.self.{name}" for name in ("query", "key", "value"))
        q, k, v = (_dense(w, x, name).reshape(count, 2, 16) for name in names)
        mixed = np.einsum("hqk,khd->qhd", softmax(np.einsum("qhd,khd->hqk", q, k) / 4), v)
        x = x + _dense(w, mixed.reshape(count, 32), layer + "attention.output.dense")
        x = norm(x, layer + "attention.output")
        y = _dense(w, x, layer + "intermediate.dense")
        y = y / 2 * (1 + np.vectorize(math.erf)(y / math.sqrt(2)))
        x = norm(x + _dense(w, y, layer + "output.dense"), layer + "output")
    return x


def bert_embedding(text):
    mean = bert_states([START, *text.encode()[:46], END]).mean(0)
    return mean / np.linalg.norm(mean)


def bert_score(query, document):
    first, second = [START, *query.encode(), END], [*document.encode(), END]
    w, states = bert_weights(), bert_states(first + second, [0] * len(first) + [1] * len(second))
    return _dense(w, np.tanh(_dense(w, states[0], "pooler.dense")), "classifier")[0]


def script(generator, monkeypatch, tokens):
    """Makes each reply be those tokens, whatever the prompt."""
    step = generator._model.step

    def scripted(chunks):
        logits, _ = step(chunks)
        ending = (x for x, size in chunks if size == x.pending)
        return logits, [tokens[len(x.tokens) - x.prompt_length] for x in ending]

    monkeypatch.setattr(generator._model, "step", scripted)
