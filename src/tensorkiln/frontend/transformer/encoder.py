"""BERT and its kin, on the packed tokens of any number of texts.

    tokens, token_types, positions, sequences   [T]       `sequences` has each token's text
    firsts, lengths                             [S]       where each text is among the tokens
    page_tokens                                 [P, PAGE] the token in each slot of each page
    page_table                                  [S, N]

Only attention sees pages, which start afresh with each text, so that its neighbours change no bit.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import msgspec

from tensorkiln import dtypes, ops
from tensorkiln.errors import ModelError
from tensorkiln.frontend.transformer.checkpoint import Checkpoint
from tensorkiln.frontend.transformer.layers import ACTIVATIONS, linear, look_up, tensor
from tensorkiln.frontend.transformer.settings import (
    Activation,
    Count,
    family_of,
    parsed,
    refuse_others,
)
from tensorkiln.graph import Node
from tensorkiln.symbolic import Symbol

# For each family, whether it is RoBERTa's kind, whose positions start after the padding token's id.
FAMILIES = {"bert": False, "roberta": True, "xlm-roberta": True}


class TokenLimits(msgspec.Struct, frozen=True, kw_only=True):
    """What any encoder's config says of the tokens that it takes."""

    model_type: str
    vocab_size: Count
    max_position_embeddings: Count = 512
    type_vocab_size: int = 2
    pad_token_id: int | None = 1

    @property
    def padding_token(self) -> int | None:
        """If positions are counted from it. The token itself then takes none."""
        return self.pad_token_id or 0 if FAMILIES.get(self.model_type) else None


class EncoderConfig(TokenLimits, frozen=True, kw_only=True):
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    hidden_act: Activation = "gelu"
    layer_norm_eps: float = 1e-12

    @staticmethod
    def read(config: Mapping[str, Any]) -> "EncoderConfig":
        family_of(config, FAMILIES, "an encoder")
        refuse_others(
            config,
            add_cross_attention=[False],
            hidden_act=list(ACTIVATIONS),
            is_decoder=[False],
            position_embedding_type=["absolute"],
            quantization_config=(),
        )
        read = parsed(config, EncoderConfig)
        if read.hidden_size % read.num_attention_heads:
            raise ModelError("hidden_size must be a multiple of num_attention_heads")
        return read


class PackedTexts(ABC):
    """What a head, such as pooling, may ask of an encoder."""

    def __init__(self) -> None:
        count, texts = Symbol("T", 1), Symbol("S", 1)
        self.positions, self.sequences = tensor("positions", count), tensor("sequences", count)
        self.firsts, self.lengths = tensor("firsts", texts), tensor("lengths", texts)

    @abstractmethod
    def states(self, only: Node | None = None) -> Node:
        """The last layer's result for each token, or `only` for those."""

    @abstractmethod
    def class_logits(self, labels: int) -> Node: ...


class Encoder(PackedTexts):
    def __init__(self, config: EncoderConfig, checkpoint: Checkpoint) -> None:
        super().__init__()
        self._config, self._checkpoint = config, checkpoint
        self._model = checkpoint.holding("embeddings.word_embeddings.weight")
        self._page_tokens = tensor("page_tokens", Symbol("P", 1), ops.PAGE_TOKENS)
        self._table = tensor("page_table", *self.lengths.shape, Symbol("N", 1))

    def states(self, only: Node | None = None) -> Node:
        x, layers = self._embedded(), self._model / "encoder.layer"
        for number in range(last := self._config.num_hidden_layers - 1):
            x = self._layer(x, layers / number, None)
        return self._layer(x, layers / last, only)

    def class_logits(self, labels: int) -> Node:
        x, size = self.states(only=self.firsts), self._config.hidden_size
        head = self._checkpoint / "classifier"
        if FAMILIES[self._config.model_type]:
            return linear(ops.tanh(linear(x, head / "dense", size)), head / "out_proj", labels)
        return linear(ops.tanh(linear(x, self._model / "pooler.dense", size)), head, labels)

    def _embedded(self) -> Node:
        config, embeddings = self._config, self._model / "embeddings"
        tokens, types = (tensor(name, *self.positions.shape) for name in ("tokens", "token_types"))
        positions = self.positions
        if (padding := config.padding_token) is not None:
            is_padding = ops.equal(tokens, padding)
            is_counted = ops.cast(ops.bit_not(is_padding), dtypes.int32)
            counts = ops.scan(is_counted, "add", 0)
            before = ops.gather(counts - is_counted, [ops.gather(self.firsts, [self.sequences])])
            positions = ops.where(is_padding, 0, counts - before) + padding

        def rows(name: str, count: int, which: Node) -> Node:
            table = embeddings.array(f"{name}_embeddings.weight", count, config.hidden_size)
            return look_up(table, which)

        x = rows("word", config.vocab_size, tokens)
        x += rows("token_type", config.type_vocab_size, types)
        x += rows("position", config.max_position_embeddings, positions)
        return self._norm(x, embeddings)

    def _layer(self, x: Node, layer: Checkpoint, only: Node | None) -> Node:
        config, attention = self._config, layer / "attention"
        size, heads = config.hidden_size, config.num_attention_heads

        def split(rows: Node, name: str) -> Node:
            y = linear(rows, attention / "self" / name, size)
            return ops.reshape(y, (rows.shape[0], heads, size // heads))

        keys, values = (
            ops.gather(split(x, name), [self._page_tokens]) for name in ("key", "value")
        )
        sequences = self.sequences
        if only:
            x, sequences = ops.gather(x, [only]), ops.gather(sequences, [only])
        attended = ops.paged_attention(
            split(x, "query"),
            ops.transpose(keys, (0, 2, 3, 1)),
            ops.transpose(values, (0, 2, 1, 3)),
            self._table,
            sequences,
            ops.full(sequences.shape, 0, dtypes.int32),
            ops.gather(self.lengths, [sequences]),
            scale=(size // heads) ** -0.5,
        )
        x += linear(ops.reshape(attended, x.shape), attention / "output.dense", size)
        x = self._norm(x, attention / "output")
        y = linear(x, layer / "intermediate.dense", config.intermediate_size)
        y = linear(ACTIVATIONS[config.hidden_act](y), layer / "output.dense", size)
        return self._norm(x + y, layer / "output")

    def _norm(self, x: Node, module: Checkpoint) -> Node:
        weight, bias = (
            module.vector(f"LayerNorm.{name}", x.shape[1]) for name in ("weight", "bias")
        )
        return ops.standardize(x, [1], self._config.layer_norm_eps)[0] * weight + bias
