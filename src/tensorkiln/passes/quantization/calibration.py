"""Measures the activations that meet int8 weights, and turns them into integers.

They are held in int16, which is what the multiply-add instructions take. An activation gets as many
of those bits as the int32 sums leave room for, and so needs no zero point.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tensorkiln import dtypes, ops
from tensorkiln.dtypes import Array
from tensorkiln.graph import Graph, Node
from tensorkiln.passes.quantization.candidates import find_weights
from tensorkiln.signature import Slot

MIN_LEVELS = 127
# Beyond this many levels, the weights' own rounding is nearly all of the error. So further ones
# extend the range instead, for inputs that go up to MAX_HEADROOM times as far as calibration did.
AMPLE_LEVELS = 1024
MAX_HEADROOM = 4
MIN_PEAK = 1e-30  # so that a step and its reciprocal are normal numbers


class Steps(NamedTuple):
    """An activation is close to `counts * size`. The counts are int32."""

    counts: Node
    size: float


def quantizable_activations(graph: Graph) -> list[Node]:
    products = (node for node in find_weights(graph) if node.op is not ops.GATHER)
    return list(dict.fromkeys(node.inputs[0] for node in products))


def peak_probe(graph: Graph, activations: Sequence[Node]) -> Graph:
    """A graph with the same inputs, whose outputs are the activations' largest magnitudes."""
    peaks = {
        f"peak {number}": ops.reduce(ops.absolute(x), "maximum", range(x.rank), keepdims=False)
        for number, x in enumerate(activations)
    }
    slots = tuple(Slot(name, "tensor", (name,), dtypes.float32) for name in peaks)
    interface = replace(graph.interface, outputs=slots) if graph.interface else None
    return replace(graph, outputs=peaks, interface=interface)


def safe_levels(codes: Array, axes: tuple[int, ...]) -> int:
    """The largest count for which no sum of counts times a channel's codes can overflow."""
    heaviest = int(np.abs(codes).sum(axes, dtype=np.int64).max())
    return int(dtypes.highest(dtypes.int32)) // max(heaviest, 1)


def in_steps(x: Node, peak: float, limits: Iterable[int]) -> Steps | None:
    """None if calibration saw only zeros, or if the `safe_levels` of its users are too few."""
    levels = min(int(dtypes.highest(dtypes.int16)), *limits)
    if levels < MIN_LEVELS or peak < MIN_PEAK:
        return None
    headroom = min(max(levels / AMPLE_LEVELS, 1), MAX_HEADROOM)
    size = peak * headroom / levels
    counts = ops.cast(ops.clip(ops.rint(x * (1 / size)), -levels, levels), dtypes.int16)
    return Steps(ops.cast(counts, dtypes.int32), size)
