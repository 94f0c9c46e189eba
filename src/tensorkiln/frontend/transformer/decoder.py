"""One step of a language model, for the packed tokens of any number of sequences.

    tokens, positions, sequences   [T]      `sequences` has each token's row of the table
    is_long                        [S]      only with LongRoPE
    page_table                     [S, N]
    picked                         [R]      the tokens whose successors are wanted
    keys, values                            the cache, which comes back as `new_keys`, `new_values`

It gives `logits` and their `likeliest` for each picked token. All layers share the two pools, so a
step passes two arrays however deep the model is: layer `l` of page `p` is entry `p * layers + l`.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from tensorkiln import dtypes, ops
from tensorkiln.dtypes import DType
from tensorkiln.frontend.transformer.checkpoint import Checkpoint
from tensorkiln.frontend.transformer.decoder_config import SLIDING, DecoderConfig
from tensorkiln.frontend.transformer.layers import (
    ACTIVATIONS,
    graph_of,
    linear,
    look_up,
    project,
    tensor,
)
from tensorkiln.frontend.transformer.rope import Rope
from tensorkiln.graph import Graph, Node
from tensorkiln.symbolic import Symbol

UPDATED_POOLS = {"new_keys": "keys", "new_values": "values"}


@dataclass(frozen=True)
class _Tokens:
    """What the layers of one type know of each token."""

    sequences: Node
    starts: Node
    stops: Node
    cos: Node
    sin: Node

    def only(self, picked: Node) -> "_Tokens":
        return replace(self, **{name: ops.gather(x, [picked]) for name, x in vars(self).items()})


def decoder_step(config: DecoderConfig, checkpoint: Checkpoint, cache_dtype: DType) -> Graph:
    return _Decoder(config, cache_dtype).step(checkpoint)


class _Decoder:
    def __init__(self, config: DecoderConfig, cache_dtype: DType) -> None:
        self.config, self.settings, self.family = config, config.settings, config.family
        count, entries = Symbol("T", 1), Symbol("P", 1)
        self.tokens, self.positions = tensor("tokens", count), tensor("positions", count)
        self.sequences = tensor("sequences", count)
        self.picked = tensor("picked", Symbol("R"))
        self.table = tensor("page_table", Symbol("S", 1), Symbol("N", 1))
        self.is_long = tensor("is_long", self.table.shape[0])
        heads, size, page = config.key_value_heads, config.head_dim, ops.PAGE_TOKENS
        self.keys = tensor("keys", entries, heads, size, page, dtype=cache_dtype)
        self.values = tensor("values", entries, heads, page, size, dtype=cache_dtype)
        columns = ops.shift_right(self.positions, page.bit_length() - 1)
        # Each layer adds 1 to these two. Adding its own number would give it kernels of its own.
        self.table *= len(config.layer_types)
        self.entries = ops.gather(self.table, [self.sequences, columns])
        self.slots = ops.bit_and(self.positions, page - 1)

    def step(self, checkpoint: Checkpoint) -> Graph:
        settings, model = self.settings, checkpoint.holding("embed_tokens.weight")
        head, shape = model / "embed_tokens", (settings.vocab_size, settings.hidden_size)
        x = look_up(head.array("weight", *shape), self.tokens)
        if self.family.is_gemma:
            x *= math.sqrt(settings.hidden_size)
        described = {kind: self._describe(kind, rope) for kind, rope in self.config.ropes.items()}
        for number, kind in enumerate(self.config.layer_types):
            is_last = number == settings.num_hidden_layers - 1
            x = self._layer(x, model / "layers" / number, described[kind], is_last)
            self.table, self.entries = self.table + 1, self.entries + 1
        if not settings.tie_word_embeddings:
            head = checkpoint.holding("lm_head.weight") / "lm_head"
        logits = project(self._norm(x, model / "norm"), head.array("weight", *shape), head)
        if cap := settings.final_logit_softcapping:
            logits = cap * ops.tanh(logits / cap)
        likeliest = ops.squeeze(ops.arg_extreme(logits, "maximum", 1), [1])
        pools = {"new_keys": self.keys, "new_values": self.values}
        return graph_of({"logits": logits, "likeliest": likeliest, **pools})

    def _describe(self, kind: str, rope: Rope) -> _Tokens:
        stops = self.positions + 1
        window = self.settings.sliding_window if kind == SLIDING else None
        starts = (
            ops.maximum(stops - min(window, self.settings.max_position_embeddings), 0)
            if window
            else ops.full(stops.shape, 0, dtypes.int32)
        )
        frequencies = ops.constant(rope.frequencies())
        if rope.long_after:
            both = ops.constant(np.stack([rope.frequencies(), rope.frequencies(is_long=True)]))
            frequencies = ops.gather(both, [ops.gather(self.is_long, [self.sequences])])
        angles = ops.unsqueeze(ops.cast(self.positions, dtypes.float32), [1]) * frequencies
        cos, sin = ops.cos(angles) * rope.gain, ops.sin(angles) * rope.gain
        return _Tokens(self.sequences, starts, stops, cos, sin)

    def _layer(self, x: Node, layer: Checkpoint, tokens: _Tokens, is_last: bool) -> Node:
        config, attention = self.config, layer / "self_attn"
        normal = self._norm(x, layer / "input_layernorm")
        keys = _rotated(self._heads(normal, attention, "k"), tokens)
        self._store(keys, self._heads(normal, attention, "v"))
        if is_last:  # nothing more is needed of the tokens that give no logits
            x, normal = (ops.gather(rows, [self.picked]) for rows in (x, normal))
            tokens = tokens.only(self.picked)
        attended = ops.paged_attention(
            _rotated(self._heads(normal, attention, "q"), tokens),
            self.keys,
            self.values,
            self.table,
            tokens.sequences,
            tokens.starts,
            tokens.stops,
            scale=(self.settings.query_pre_attn_scalar or config.head_dim) ** -0.5,
        )
        y = linear(
            ops.reshape(attended, (x.shape[0], config.heads * config.head_dim)),
            attention / "o_proj",
            self.settings.hidden_size,
            has_bias=self.settings.attention_bias,
        )
        if not self.family.is_gemma:
            x += y
            return x + self._mlp(self._norm(x, layer / "post_attention_layernorm"), layer / "mlp")
        x += self._norm(y, layer / "post_attention_layernorm")
        y = self._mlp(self._norm(x, layer / "pre_feedforward_layernorm"), layer / "mlp")
        return x + self._norm(y, layer / "post_feedforward_layernorm")

    def _heads(self, x: Node, attention: Checkpoint, part: str) -> Node:
        """The queries, keys or values, as `part` is "q", "k" or "v"."""
        size, shared = self.config.head_dim, self.config.key_value_heads
        counts = {"q": self.config.heads, "k": shared, "v": shared}
        has_bias = self.settings.attention_bias or self.family.has_qkv_bias
        y = self._part(x, attention, part, {name: n * size for name, n in counts.items()}, has_bias)
        y = ops.reshape(y, (x.shape[0], counts[part], size))
        is_normalized = self.family.has_head_norms and part != "v"
        return self._norm(y, attention / f"{part}_norm") if is_normalized else y

    def _store(self, keys: Node, values: Node) -> None:
        at, slots = (ops.unsqueeze(x, [1, 2]) for x in (self.entries, self.slots))
        heads, features = (ops.positions(keys.shape, axis) for axis in (1, 2))
        keys, values = (ops.cast(x, self.keys.dtype) for x in (keys, values))
        self.keys = ops.scatter(self.keys, [at, heads, features, slots], keys)
        rows = [ops.squeeze(x, [2]) for x in (at, heads, slots)]
        self.values = ops.scatter(self.values, rows, values)

    def _mlp(self, x: Node, mlp: Checkpoint) -> Node:
        settings = self.settings
        sizes = dict.fromkeys(("gate", "up"), settings.intermediate_size)
        gate, up = (self._part(x, mlp, part, sizes, settings.mlp_bias) for part in sizes)
        gated = ACTIVATIONS[settings.hidden_act](gate) * up
        return linear(gated, mlp / "down_proj", settings.hidden_size, has_bias=settings.mlp_bias)

    def _part(
        self, x: Node, module: Checkpoint, part: str, sizes: dict[str, int], has_bias: bool
    ) -> Node:
        """One of several projections of `x`, which some families store as one matrix."""
        if not self.family.has_joined_weights:
            return linear(x, module / f"{part}_proj", sizes[part], has_bias=has_bias)
        joined = module / ("gate_up_proj" if "gate" in sizes else "qkv_proj")
        weight = joined.array("weight", sum(sizes.values()), self.settings.hidden_size)
        start = sum(list(sizes.values())[: list(sizes).index(part)])
        return project(x, weight[start : start + sizes[part]], joined)

    def _norm(self, x: Node, module: Checkpoint) -> Node:
        weight = module.vector("weight", x.shape[-1])
        normal = ops.divide_by_rms(x, [-1], self.settings.rms_norm_eps)
        return normal * (1 + weight if self.family.is_gemma else weight)


def _rotated(heads: Node, tokens: _Tokens) -> Node:
    """Features `i` and `i + half` of a head are a point, which turns by the token's angle `i`."""
    count, number, size = heads.shape
    half = tokens.cos.shape[1]
    points = ops.reshape(ops.narrow(heads, 2, 0, 2 * half), (count, number, 2, half))
    cos, sin = (ops.unsqueeze(x, [1, 2]) for x in (tokens.cos, tokens.sin))
    signs = ops.constant([[-1], [1]], dtypes.float32)
    turned = points * cos + ops.flip(points, 2) * (sin * signs)
    turned = ops.reshape(turned, (count, number, 2 * half))
    if 2 * half == size:
        return turned
    return ops.concat([turned, ops.narrow(heads, 2, 2 * half, size - 2 * half)], 2)
