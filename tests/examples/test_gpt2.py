"""The example at a toy size, against the same model in NumPy, without a cache."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from harness import random

from tensorkiln import Tensor

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "gpt2" / "gpt2.py"))
CONFIG = EXAMPLE["Config"](vocabulary=40, context=12, width=16, heads=2, layers=2)


def published_weights(model):
    shapes = {name: x.shape for name, x in model.named_parameters().items()}
    return {
        name: 0.5 * random(*(shape[::-1] if name.startswith("h.") else shape), seed=seed)
        for seed, (name, shape) in enumerate(shapes.items())
    } | {"h.0.attn.bias": np.tri(CONFIG.context, dtype=np.float32)}


def next_logits(w, tokens):
    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * w[f"{name}.weight"] + w[f"{name}.bias"]

    def linear(x, name):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    length = len(tokens)
    x = (w["wte.weight"][tokens] + w["wpe.weight"][:length]).astype(float)
    for h in (f"h.{n}" for n in range(CONFIG.layers)):
        projected = linear(norm(x, f"{h}.ln_1"), f"{h}.attn.c_attn")
        q, k, v = projected.reshape(length, 3, CONFIG.heads, -1).transpose(1, 2, 0, 3)
        powers = np.tril(np.exp(q @ k.swapaxes(1, 2) / np.sqrt(q.shape[-1])))
        y = powers / powers.sum(-1, keepdims=True) @ v
        x = x + linear(y.swapaxes(0, 1).reshape(x.shape), f"{h}.attn.c_proj")
        y = linear(norm(x, f"{h}.ln_2"), f"{h}.mlp.c_fc")
        y = y * (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3))) / 2
        x = x + linear(y, f"{h}.mlp.c_proj")
    return norm(x[-1], "ln_f") @ w["wte.weight"].T


def test_each_token_is_the_likeliest_up_to_the_end_of_the_context():
    model = EXAMPLE["GPT2"](CONFIG)
    weights = published_weights(model)
    model.load_published({name: Tensor(x) for name, x in weights.items()})
    decoder, tokens = EXAMPLE["Decoder"](model), [3, 1, 4]
    for token in decoder.generate(tokens.copy(), 10):
        assert token == next_logits(weights, tokens).argmax()
        tokens.append(token)
    assert len(tokens) == 13
    # Any stale row of the cache would show in these.
    logits = model(Tensor([7]), decoder.caches, decoder.position.bind(11))
    np.testing.assert_allclose(logits.numpy(), next_logits(weights, [*tokens[:11], 7]), atol=1e-4)
    with pytest.raises(ValueError, match="1 to 12 tokens"):
        next(decoder.generate(tokens, 1))
