"""The frequencies of rotary position embeddings, under each way of stretching them."""

import math
from typing import Any

import msgspec
import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.errors import ModelError
from tensorkiln.frontend.transformer.settings import Count, Positive, unsupported

_NEEDS = {
    "default": (),
    "dynamic": (),  # it only differs past max_position_embeddings, where no sequence goes
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "longrope": ("short_factor", "long_factor"),
    "yarn": (),
}


class Rope(msgspec.Struct, frozen=True):
    """A config's `rope_parameters`, with the sizes that they refer to."""

    head_dim: Count
    max_position_embeddings: Count
    original_max_position_embeddings: Count
    rope_theta: Positive
    rope_type: str = "default"
    partial_rotary_factor: Positive = 1.0
    factor: Positive | None = None
    attention_factor: Positive | None = None
    low_freq_factor: float = 0
    high_freq_factor: float = 0
    short_factor: tuple[Positive, ...] = ()
    long_factor: tuple[Positive, ...] = ()
    beta_fast: Positive = 32
    beta_slow: Positive = 1
    mscale: float = 0
    mscale_all_dim: float = 0
    truncate: bool = True

    def check(self) -> None:
        if self.rope_type not in _NEEDS:
            raise unsupported("rope_type", self.rope_type)
        if self.width % 2 or not 0 < self.width <= self.head_dim:
            raise ModelError(f"RoPE can't turn {self.width} of a head's {self.head_dim} features")
        for name in _NEEDS[self.rope_type]:
            value = getattr(self, name)
            if not value or (isinstance(value, tuple) and len(value) != self.width // 2):
                raise ModelError(f"config.json lacks a valid {name} for '{self.rope_type}' RoPE")

    @property
    def width(self) -> int:
        """How many of a head's features are turned."""
        return int(self.head_dim * self.partial_rotary_factor)

    @property
    def long_after(self) -> int | None:
        """LongRoPE turns every position of a sequence otherwise, once it has more tokens."""
        return self.original_max_position_embeddings if self.rope_type == "longrope" else None

    @property
    def _stretch(self) -> float:
        return self.factor or self.max_position_embeddings / self.original_max_position_embeddings

    @property
    def gain(self) -> float:
        """What the turned features are multiplied by."""
        if self.rope_type not in ("longrope", "yarn"):
            return 1.0
        if self.attention_factor:
            return self.attention_factor
        growth = math.log(max(self._stretch, 1))
        if self.rope_type == "longrope":
            return math.sqrt(1 + growth / math.log(self.original_max_position_embeddings))
        if self.mscale and self.mscale_all_dim:
            return (1 + 0.1 * self.mscale * growth) / (1 + 0.1 * self.mscale_all_dim * growth)
        return 1 + 0.1 * growth

    def frequencies(self, is_long: bool = False) -> Array:
        """Radians for each position, for each pair of features."""
        plain = self.rope_theta ** (-np.arange(0, self.width, 2) / self.width)
        if self.rope_type == "longrope":
            scaled = plain / np.array(self.long_factor if is_long else self.short_factor)
        else:
            slowed = np.clip(self._share_slowed(plain), 0, 1)
            scaled = plain * (1 - slowed + slowed / self._stretch)
        return np.asarray(scaled, np.float32)

    def _share_slowed(self, plain: Array) -> Any:
        """Pairs that turn many times within the trained length keep their frequency."""
        turns = plain * self.original_max_position_embeddings / (2 * math.pi)
        if self.rope_type == "llama3":
            band = self.high_freq_factor - self.low_freq_factor
            return (self.high_freq_factor - turns) / (band or 1e-9)
        if self.rope_type == "yarn":
            first, last = (
                self.width / 2 * math.log(turns[0] / count, self.rope_theta)
                for count in (self.beta_fast, self.beta_slow)
            )
            if self.truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, self.width - 1)
            return (np.arange(len(plain)) - first) / (last - first or 1e-3)
        return float(self.rope_type == "linear")
