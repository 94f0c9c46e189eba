"""From an encoder's states to one vector for each text, as sentence-transformers' modules do it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from tensorkiln import dtypes, ops
from tensorkiln.frontend.transformer.checkpoint import Checkpoint
from tensorkiln.frontend.transformer.encoder import PackedTexts
from tensorkiln.frontend.transformer.layers import linear, tensor
from tensorkiln.frontend.transformer.settings import Count, parsed, unsupported
from tensorkiln.graph import Node
from tensorkiln.snapshots import Snapshot

# Each mode and its older flag, in the order in which the flags' results are joined.
MODES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
MIN_NORM = 1e-12


@dataclass(frozen=True)
class Pooling:
    modes: tuple[str, ...] = ("mean",)
    includes_prompt: bool = True

    @staticmethod
    def read(config: Mapping[str, Any], file: str) -> "Pooling":
        flagged = [mode for mode, flag in MODES.items() if config.get(flag, mode == "mean")]
        named = config.get("pooling_mode") or flagged
        modes = parsed([named] if isinstance(named, str) else named, tuple[str, ...], file)
        if not modes or set(modes) - MODES.keys():
            raise unsupported("pooling_mode", named, file)
        return Pooling(modes, bool(config.get("include_prompt", True)))

    def of(self, encoder: PackedTexts) -> Node:
        """Without the prompt, the graph also takes how many tokens of each text are `skipped`."""
        if self.modes == ("cls",):
            return encoder.states(only=encoder.firsts)
        states, (texts,) = encoder.states(), encoder.lengths.shape
        skipped = ops.constant(0, dtypes.int32)
        if not self.includes_prompt:
            skipped = ops.gather(tensor("skipped", texts), [encoder.sequences])
        is_kept = ops.unsqueeze(ops.less_equal(skipped, encoder.positions), [1])

        def combined(rows: Node, combine: Any = "add", start: float = 0) -> Node:
            result = ops.full((texts, rows.shape[1]), start, dtypes.float32)
            return ops.scatter(
                result, [encoder.sequences], ops.where(is_kept, rows, start), 0, combine
            )

        ranks = ops.unsqueeze(ops.cast(encoder.positions + 1, dtypes.float32), [1])
        counts = ops.maximum(combined(ops.full(ranks.shape, 1, dtypes.float32)), 1)
        results = {
            "cls": ops.gather(states, [encoder.firsts]),
            "max": combined(states, "maximum", -math.inf),
            "mean": combined(states) / counts,
            "mean_sqrt_len_tokens": combined(states) / ops.sqrt(counts),
            "weightedmean": combined(states * ranks) / ops.maximum(combined(ranks), 1),
            "lasttoken": ops.gather(states, [encoder.firsts + encoder.lengths - 1]),
        }
        return ops.concat([results[mode] for mode in self.modes], 1)


class Dense(msgspec.Struct, frozen=True):
    out_features: Count
    bias: bool = True
    activation_function: str = "torch.nn.modules.activation.Tanh"

    @staticmethod
    def read(config: Mapping[str, Any], file: str) -> "Dense":
        dense = parsed(config, Dense, file)
        if not dense.activation_function.endswith((".Tanh", ".Identity")):
            raise unsupported("activation_function", dense.activation_function, file)
        return dense

    def of(self, x: Node, weights: Snapshot) -> Node:
        y = linear(x, Checkpoint.open([weights]) / "linear", self.out_features, has_bias=self.bias)
        return ops.tanh(y) if self.activation_function.endswith(".Tanh") else y


def shortened(x: Node) -> Node:
    """With zeros for the features past each text's `dimensions`, which the graph then takes."""
    dimensions = ops.cast(tensor("dimensions", x.shape[0]), dtypes.int64)
    return ops.where(ops.less(ops.positions(x.shape, 1), ops.unsqueeze(dimensions, [1])), x, 0)


def normalized(x: Node) -> Node:
    return x / ops.maximum(ops.sqrt(ops.reduce(x * x, "add", [1])), MIN_NORM)
