"""The arithmetic of choosing a token. Each graph takes one row of logits, of any length."""

import math

from tensorkiln import dtypes, ops
from tensorkiln.frontend.transformer.layers import graph_of, tensor
from tensorkiln.graph import Graph, Node
from tensorkiln.ops.activations import log_softmax
from tensorkiln.symbolic import Symbol

VOCABULARY = Symbol("V", 1)
SETTINGS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "draw")
# A float from 0 to 1 has only this many low bits, which order such floats as integers would.
WEIGHT_BITS = 30


def sampling() -> Graph:
    """`draw` is uniform in [0, 1). Tokens that tie at a cut-off are all kept."""
    logits, offsets = (tensor(x, VOCABULARY, dtype=dtypes.float32) for x in ("logits", "offsets"))
    is_seen, is_allowed = (
        ops.less(0, tensor(name, VOCABULARY, dtype=dtypes.uint8)) for name in ("seen", "allowed")
    )
    settings = tensor("settings", len(SETTINGS), dtype=dtypes.float32)
    temperature, top_k, top_p, min_p, penalty, draw = (
        ops.narrow(settings, 0, n, 1) for n in range(len(SETTINGS))
    )
    penalized = ops.where(ops.less(logits, 0), logits * penalty, logits / penalty)
    scores = ops.where(is_allowed, ops.where(is_seen, penalized, logits) + offsets, -math.inf)
    gaps = scores - ops.reduce(scores, "maximum", [0])
    weights = ops.where(ops.equal(gaps, 0), 1, ops.exp(gaps / temperature))
    ones = ops.full(weights.shape, 1, dtypes.float32)
    weights = _heaviest(weights, ones, top_k, ops.less(0, top_k))
    mass = top_p * ops.reduce(weights, "add", [0])
    weights = _heaviest(weights, weights, mass, ops.less(top_p, 1))
    weights = ops.where(ops.less(weights, min_p), 0, weights)
    totals = ops.scan(ops.cast(weights, dtypes.float64), "add", 0)
    point = ops.cast(draw, dtypes.float64) * ops.narrow(totals, 0, VOCABULARY - 1, 1)
    passed = ops.cast(ops.less_equal(totals, point), dtypes.int32)
    return graph_of({"token": ops.reduce(passed, "add", [0])})


def _heaviest(weights: Node, measures: Node, needed: Node, is_wanted: Node) -> Node:
    """The fewest of the heaviest weights whose measures add up to `needed`. The others become 0.

    The cut-off is found bit by bit, with a vectorized pass for each, which is far less than a sort.
    """
    bits = ops.bitcast(weights, dtypes.int32)

    def refine(_: object, state: list[Node]) -> list[Node]:
        _, cut, bit = state
        kept = ops.reduce(ops.where(ops.less(bits, cut + bit), 0, measures), "add", [0])
        cut = ops.where(ops.less(kept, needed), cut, cut + bit)
        return [ops.reshape(ops.less(1, bit), ()), cut, ops.shift_right(bit, 1)]

    start = (ops.constant([x], dtypes.int32) for x in (0, 1 << WEIGHT_BITS - 1))
    _, cut, _ = ops.loop(refine, [ops.reshape(is_wanted, ()), *start], conditional=True)
    return ops.where(
        ops.less(weights, ops.minimum(ops.bitcast(cut, dtypes.float32), 1)), 0, weights
    )


def log_probabilities() -> Graph:
    """Of the `token`, and then of as many of the likeliest as `ranks` is long."""
    logits, ranks = tensor("logits", VOCABULARY, dtype=dtypes.float32), tensor("ranks", Symbol("K"))
    likeliest = ops.argsort(logits, 0, count=ranks.shape[0], descending=True)
    tokens = ops.concat([tensor("token", 1), ops.cast(likeliest, dtypes.int32)], 0)
    values = ops.gather(log_softmax(logits, 0), [tokens])
    return graph_of({"tokens": tokens, "values": values}, also=[ranks])
