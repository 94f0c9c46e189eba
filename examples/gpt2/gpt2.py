"""GPT-2, written with Tensors. Each token is one native call, which updates the cache in place."""

import argparse
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tensorkiln import Tensor, Variable, jit, nn, no_grad

REPO = "openai-community/gpt2"
WEIGHTS = f"hf://{REPO}/model.safetensors"


@dataclass(frozen=True)
class Config:
    vocabulary: int = 50257
    context: int = 1024
    width: int = 768
    heads: int = 12
    layers: int = 12


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        self.heads = config.heads
        self.c_attn = nn.Linear(config.width, 3 * config.width)
        self.c_proj = nn.Linear(config.width, config.width)

    def forward(self, x: Tensor, cache: Tensor, start: int | Variable) -> Tensor:
        """`cache` is (keys or values, heads, context, head size). A prompt must start at 0."""
        length, width = x.shape
        projected = self.c_attn(x).reshape(length, 3, self.heads, -1).permute(1, 2, 0, 3)
        cache[:, :, start : start + length] = projected[1:]
        keys, values = cache[0, :, : start + length], cache[1, :, : start + length]
        y = projected[0].scaled_dot_product_attention(keys, values, is_causal=length > 1)
        return self.c_proj(y.permute(1, 0, 2).reshape(length, width))


class FeedForward(nn.Module):
    def __init__(self, config: Config) -> None:
        self.c_fc = nn.Linear(config.width, 4 * config.width)
        self.c_proj = nn.Linear(4 * config.width, config.width)

    def forward(self, x: Tensor) -> Tensor:
        return self.c_proj(self.c_fc(x).gelu("tanh"))


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        self.ln_1, self.attn = nn.LayerNorm(config.width), Attention(config)
        self.ln_2, self.mlp = nn.LayerNorm(config.width), FeedForward(config)

    def forward(self, x: Tensor, cache: Tensor, start: int | Variable) -> Tensor:
        x = x + self.attn(self.ln_1(x), cache, start)
        return x + self.mlp(self.ln_2(x))


class GPT2(nn.Module):
    def __init__(self, config: Config) -> None:
        self.config = config
        self.wte = nn.Embedding(config.vocabulary, config.width)
        self.wpe = nn.Embedding(config.context, config.width)
        self.h = [Block(config) for _ in range(config.layers)]
        self.ln_f = nn.LayerNorm(config.width)
        self.lm_head = nn.Linear(config.width, config.vocabulary, bias=False)
        self.lm_head.weight = self.wte.weight

    def forward(self, tokens: Tensor, caches: list[Tensor], start: int | Variable) -> Tensor:
        """The logits of the token that comes next."""
        x = self.wte(tokens) + self.wpe.weight[start : start + tokens.shape[0]]
        for block, cache in zip(self.h, caches, strict=True):
            x = block(x, cache, start)
        return self.lm_head(self.ln_f(x[-1]))

    def load_published(self, weights: Mapping[str, Tensor]) -> None:
        """OpenAI's files hold each block's matrices transposed, and its causal mask as a bias."""
        kept = {name: x for name, x in weights.items() if not name.endswith(".attn.bias")}
        self.load_state_dict(
            {name: x.T if name.startswith("h.") and x.ndim == 2 else x for name, x in kept.items()}
        )


class Decoder:
    """Holds the cache of one text."""

    def __init__(self, model: GPT2, temperature: float = 0) -> None:
        config = model.config
        shape = (2, config.heads, config.context, config.width // config.heads)
        self.model, self.temperature = model, temperature
        self.caches = [Tensor.zeros(*shape) for _ in model.h]
        self.position = Variable("position", 0, config.context - 1)
        self.next_token = jit(self._next_token)

    @no_grad()
    def _next_token(self, tokens: Tensor, start: int | Variable) -> Tensor:
        logits = self.model(tokens, self.caches, start)
        if self.temperature:  # with Gumbel noise, the largest is a sample from the softmax
            logits = logits - self.temperature * (-Tensor.rand(*logits.shape).log()).log()
        return logits.argmax().cast(tokens.dtype).reshape(1)

    def generate(self, prompt: list[int], count: int) -> Iterator[int]:
        if not prompt or len(prompt) + count - 1 > self.model.config.context:
            raise ValueError(f"a text must have 1 to {self.model.config.context} tokens")
        token = Tensor(prompt)
        for step in range(count):
            start = self.position.bind(len(prompt) + step - 1) if step else 0
            token = self.next_token(token, start)
            yield token.item()


def load_tokenizer():
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_pretrained(REPO)
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # since 1.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="A kiln is an oven that")
    parser.add_argument("--tokens", type=int, default=40, help="how many to generate")
    parser.add_argument("--temperature", type=float, default=0, help="0 picks the likeliest")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    tokenizer, model = load_tokenizer(), GPT2(Config())
    model.load_published(nn.load_safetensors(WEIGHTS))
    Tensor.manual_seed(arguments.seed)
    decoder = Decoder(model, arguments.temperature)
    tokens, ticks = list(tokenizer.encode(arguments.prompt).ids), []
    for token in decoder.generate(tokens.copy(), arguments.tokens):
        tokens.append(token)
        ticks.append(time.perf_counter())
    print(tokenizer.decode(tokens))
    if len(ticks) > 2:  # the first two calls compile
        print(f"[{(len(ticks) - 2) / (ticks[-1] - ticks[1]):.1f} tokens a second]", file=sys.stderr)


if __name__ == "__main__":
    main()
