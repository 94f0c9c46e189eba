"""The keys that a query of attention sees are one range, so kernels never visit the others."""

from tensorkiln.backends.kernels.context import Context
from tensorkiln.graph import Node
from tensorkiln.ops.attention import FARTHEST, AttentionOperands, reach_of
from tensorkiln.symbolic import Dim, Shape


def operands_of(k: Context) -> AttentionOperands[Node]:
    return AttentionOperands.of(k.anchor.inputs, k.anchor.attrs["score"])


def visible_keys(k: Context, head: Shape, query: Dim) -> tuple[Dim, Dim]:
    """The first key and the one after the last. Both are 0 if there are none."""
    b, (_, keys, _, _, starts, lengths, _) = k.b, operands_of(k)
    kv_length = keys.shape[-1]
    if starts is None or lengths is None:
        return 0, kv_length
    back, ahead = reach_of(**k.anchor.attrs)
    position = b.apply("min", b.apply("max", k.load(starts, head), -FARTHEST), FARTHEST) + query
    stop = b.apply("min", k.load(lengths, head), kv_length)
    stop = b.apply("min", stop, position + ahead + 1) if ahead >= 0 else stop
    first = b.apply("max", position - back, 0) if back >= 0 else b.index(0)
    first, stop = (b.select(first < stop, x, 0) for x in (first, stop))
    return b.let("first", first) if back >= 0 else 0, b.let("stop", stop, limit=kv_length + 1)
