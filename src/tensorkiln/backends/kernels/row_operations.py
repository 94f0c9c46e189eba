"""The parts of templates that are the same on every kind of machine."""

from collections.abc import Callable, Sequence

from tensorkiln import dtypes, ops
from tensorkiln.backends.kernels.context import Context
from tensorkiln.backends.kernels.index_maps import as_index, nest
from tensorkiln.backends.kernels.scalar_functions import SCALARS
from tensorkiln.graph import Node
from tensorkiln.loops import Builder, Value
from tensorkiln.ops.attention import FARTHEST, AttentionOperands, reach_of
from tensorkiln.symbolic import Dim, Shape

# The most additions in a row before a sum is set aside and a new one is begun.
MAX_SUM_CHAIN = 1024

Entry = tuple[Value, Value]  # a key and a position. No two are equal, so their order is stable


def combiner_of(b: Builder, node: Node) -> tuple[Callable[[Value, Value], Value], Value]:
    """How a node combines elements, and what it starts from."""
    combine = node.attrs.get("combine", "add")
    return SCALARS[combine], b.constant(ops.identity_of(combine, node.dtype), node.dtype)


def scatter_all(k: Context, positions: dict[int, Dim]) -> None:
    """Write an update for every index, in order, at one place along the other axes."""
    node, output = k.anchor, k.output
    first, shape = node.attrs["axis"], node.inputs[2].shape
    looped = [axis for axis in range(len(shape)) if first + axis not in positions]
    *outer, last = [shape[axis] for axis in looped] or [1]
    with nest(k.b, outer) as others, k.long_range(last, cost=16) as i:
        moving = dict(zip(looped, (*others, i), strict=False))
        pick = [moving.get(axis, positions.get(first + axis, 0)) for axis in range(len(shape))]
        place, value = update_at(k, positions, pick)
        if combine := node.attrs["combine"]:
            value = SCALARS[combine](k.b.load(output.pointer, place), value)
        k.b.store(output.pointer, place, value)


def update_at(k: Context, positions: dict[int, Dim], pick: Sequence[Dim]) -> tuple[Dim, Value]:
    """Where in the output one of a scatter's updates goes, and its value."""
    node, elements = k.anchor, k.elements()
    _, updates, *indices = node.inputs
    index = as_index(updates.rank, positions | dict(enumerate(pick, node.attrs["axis"])))
    return k.output.offset(elements.picked(node, indices, index)), elements.at(updates, index)


def sort_entry(k: Context, row: dict[int, Dim], i: Dim) -> Entry:
    (x,), attrs = k.anchor.inputs, k.anchor.attrs
    key = _sort_key(k.b, k.load(x, as_index(x.rank, row | {attrs["axis"]: i})))
    return ~key if attrs["descending"] else key, k.b.index(i)


def is_before(a: Entry, b: Entry) -> Value:
    return (a[0] < b[0]) | (a[0].equals(b[0]) & (a[1] < b[1]))


def _sort_key(b: Builder, value: Value) -> Value:
    """An int64 that is ordered as the values are, with NaN last and one zero."""
    if not dtypes.is_float(value.dtype):
        wide = b.convert(value, dtypes.int64)
        return wide ^ dtypes.lowest(dtypes.int64) if value.dtype == dtypes.uint64 else wide
    bits = dtypes.int32 if value.dtype == dtypes.float32 else dtypes.int64
    size = b.convert(b.bitcast(abs(value), bits), dtypes.int64)
    return b.select(
        value.differs(value), dtypes.highest(dtypes.int64), b.select(value < 0, -size, size)
    )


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
