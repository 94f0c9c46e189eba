"""Reads the config of a language model, in the spelling of `transformers` 4 or 5."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from tensorkiln.errors import ModelError
from tensorkiln.frontend.transformer.rope import Rope
from tensorkiln.frontend.transformer.settings import (
    ACTIVATIONS,
    Activation,
    Count,
    Positive,
    family_of,
    parsed,
    refuse_others,
    unsupported,
)

FULL, SLIDING = "full_attention", "sliding_attention"


@dataclass(frozen=True)
class Family:
    """How an architecture differs from Llama. `defaults` are for what its config leaves out."""

    defaults: Mapping[str, Any] = field(default_factory=dict)
    reads_biases: tuple[str, ...] = ()  # which of attention_bias and mlp_bias it heeds
    has_qkv_bias: bool = False
    has_head_norms: bool = False  # queries and keys are normalized, head by head
    has_joined_weights: bool = False  # qkv_proj and gate_up_proj
    is_gemma: bool = False  # norms add 1 to their weights, and follow each block too


_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "num_key_value_heads": 32}
_GEMMA3 = {
    "vocab_size": 262208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 256,
    "rope_theta": 1e6,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
FAMILIES = {
    "llama": Family({"max_position_embeddings": 2048}, ("attention_bias", "mlp_bias")),
    "mistral": Family(
        {"max_position_embeddings": 131072, "sliding_window": 4096, "num_key_value_heads": 8}
    ),
    "qwen2": Family(_QWEN, has_qkv_bias=True),
    "qwen3": Family(_QWEN | {"head_dim": 128}, ("attention_bias",), has_head_norms=True),
    "gemma3_text": Family(_GEMMA3, ("attention_bias",), has_head_norms=True, is_gemma=True),
    "phi3": Family(
        {
            "max_position_embeddings": 4096,
            "original_max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
        },
        has_joined_weights=True,
    ),
}


class Settings(msgspec.Struct, frozen=True):
    """The fields of config.json that matter."""

    model_type: str
    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    max_position_embeddings: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    hidden_act: Activation = "silu"
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    query_pre_attn_scalar: Positive | None = None
    final_logit_softcapping: Positive | None = None
    layer_types: list[str] | None = None
    sliding_window: Count | None = None
    sliding_window_pattern: Count = 6
    use_sliding_window: bool = False
    max_window_layers: int = 28
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_theta: Positive = 1e4
    rope_local_base_freq: Positive = 1e4
    partial_rotary_factor: Positive | None = None
    original_max_position_embeddings: Count | None = None


class DecoderConfig:
    def __init__(self, config: Mapping[str, Any]) -> None:
        _refuse_unsupported(config)
        if config.get("model_type") == "gemma3":  # with a vision tower, which is left out
            config = parsed(config.get("text_config"), dict) | {"model_type": "gemma3_text"}
            _refuse_unsupported(config)
        self.family = family_of(config, FAMILIES, "a language model")
        config = {**self.family.defaults, **config}
        if self.family.is_gemma:
            config["hidden_act"] = config["hidden_activation"]
        refuse_others(config, hidden_act=ACTIVATIONS)
        for name in {"attention_bias", "mlp_bias"}.difference(self.family.reads_biases):
            config.pop(name, None)
        self.settings = settings = parsed(config, Settings)
        self.heads = settings.num_attention_heads
        self.key_value_heads = settings.num_key_value_heads or self.heads
        self.head_dim = settings.head_dim or settings.hidden_size // self.heads
        if self.heads % self.key_value_heads:
            raise ModelError("num_attention_heads must be a multiple of num_key_value_heads")
        self.layer_types = self._layer_types()
        self.ropes = {kind: self._rope(kind) for kind in dict.fromkeys(self.layer_types)}

    @property
    def long_after(self) -> int | None:
        return next((rope.long_after for rope in self.ropes.values() if rope.long_after), None)

    def _layer_types(self) -> list[str]:
        settings, layers = self.settings, range(self.settings.num_hidden_layers)
        window = settings.sliding_window
        if settings.model_type == "llama" and window and window < settings.max_position_embeddings:
            raise unsupported("sliding_window", window)
        if settings.model_type in ("qwen2", "qwen3"):
            window = window if settings.use_sliding_window else None
            slides = [n >= settings.max_window_layers for n in layers]
        else:
            period = settings.sliding_window_pattern
            slides = [not self.family.is_gemma or (n + 1) % period > 0 for n in layers]
        kinds = settings.layer_types or [SLIDING if x and window else FULL for x in slides]
        if len(kinds) != len(layers) or set(kinds) - ({FULL, SLIDING} if window else {FULL}):
            raise unsupported("layer_types", kinds)
        return kinds

    def _rope(self, kind: str) -> Rope:
        settings = self.settings
        given, theta = settings.rope_scaling or settings.rope_parameters or {}, settings.rope_theta
        if FULL in given or SLIDING in given:
            given = parsed(given.get(kind) or {}, dict)
        elif self.family.is_gemma and kind == SLIDING:
            given = {}
        if self.family.is_gemma and kind == SLIDING:
            theta = settings.rope_local_base_freq
        fields = {
            "rope_type": given.get("type", "default"),
            "rope_theta": theta,
            "partial_rotary_factor": settings.partial_rotary_factor or 1.0,
            "original_max_position_embeddings": settings.max_position_embeddings,
            **{name: value for name, value in given.items() if value is not None},
            "head_dim": self.head_dim,
            "max_position_embeddings": settings.max_position_embeddings,
        }
        if trained := settings.original_max_position_embeddings:
            fields["original_max_position_embeddings"] = trained
        if settings.model_type != "phi3":
            refuse_others(fields, partial_rotary_factor=[1])
        elif fields["rope_type"] in ("su", "yarn"):  # its earlier names
            fields["rope_type"] = "longrope"
        rope = parsed(fields, Rope)
        rope.check()
        return rope


def _refuse_unsupported(config: Mapping[str, Any]) -> None:
    refuse_others(
        config,
        attn_logit_softcapping=(),
        is_causal=[True],
        per_layer_config=[{}],
        quantization_config=(),
        rope_interleaved=[False],
        use_bidirectional_attention=[False],
    )
    for name in parsed(config.get("architectures") or [], list[str]):
        if "For" in name and not name.endswith(("ForCausalLM", "ForConditionalGeneration")):
            raise unsupported("architectures", name)
