"""GroupQueryAttention's caches, as (batch, heads, rows, size). Each sequence has its own length."""

from dataclasses import dataclass
from typing import Literal

from tensorkiln import dtypes, ops
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontend.onnx.operators.quantization import rounded, unpacked
from tensorkiln.graph import Node
from tensorkiln.ops.type_rules import check
from tensorkiln.symbolic import Dim, minimum

Granularity = Literal["NONE", "PER_TENSOR", "PER_CHANNEL"]


@dataclass(frozen=True)
class Encoding:
    """How a cache holds its numbers: as they are, as int8, or as nibbles that are offset by 8."""

    granularity: Granularity
    scale: Node | None
    bits: int

    def _scale_for(self, x: Node) -> Node | None:
        if self.granularity == "NONE":
            check(self.scale is None, "a cache has a scale but no quantization type")
            return None
        if self.scale is None or not self.bits:
            raise ModelError("a quantized cache needs a scale and kv_cache_bit_width")
        shape = () if self.granularity == "PER_TENSOR" else (x.shape[1], 1, x.shape[3])
        return ops.reshape(self.scale, shape)

    def encode(self, x: Node, past: Node | None) -> Node:
        if (scale := self._scale_for(x)) is None:
            return x
        steps = x * (1 / ops.where(ops.equal(scale, 0), 1, scale))
        if self.bits == 8:
            codes = rounded(steps, None, dtypes.int8)
        else:
            nibbles = rounded(ops.clip(steps, -8, 7), ops.constant(8), dtypes.uint8)
            low, high = (ops.narrow(nibbles, 3, n, x.shape[3] // 2, 2) for n in (0, 1))
            codes = low + 16 * high
        if past is not None and past.dtype != codes.dtype:
            raise UnsupportedError(f"a cache of {self.bits} bits that isn't {codes.dtype}")
        return codes

    def decode(self, codes: Node) -> Node:
        if self.granularity != "NONE" and self.bits == 4:
            codes = ops.cast(unpacked(codes, 4), dtypes.int32) - 8
        scale = self._scale_for(codes)
        return codes if scale is None else ops.cast(codes, scale.dtype) * scale


def rows_at(x: Node, index: Node, axis: int = 2) -> Node:
    """Each sequence's own choice along an axis. `index` is (batch, count), and is kept in range."""
    order = (0, axis, *(other for other in (1, 2, 3) if other != axis))
    index = ops.clip(index, 0, ops.dims(x.shape[axis] - 1))
    rows = ops.gather(ops.transpose(x, order), [ops.positions(index.shape, 0), index])
    return ops.transpose(rows, [order.index(each) for each in range(4)])


def appended(past: Node | None, new: Node, starts: Node, added: Node | None, room: Dim) -> Node:
    """A cache with `new` at each sequence's start, or only the first rows of it that are `added`.

    Zeros follow them, unless the cache is updated in place.
    """
    batch, heads, count, size = new.shape
    shape = (batch, heads, room, size)
    cache = zeros = ops.full(shape, 0, new.dtype)
    if past is not None:
        old = ops.pad(past, [(0, 0), (0, 0), (0, room - past.shape[2]), (0, 0)])
        cache = ops.where(ops.less(ops.positions(shape, 2), starts), old, zeros)
        cache = ops.MAY_ALIAS(cache, past, axis=2)
    if count == 0:
        return cache
    row = ops.positions(new.shape, 2)
    if added is not None:
        # A full cache that gets nothing has its last row written back.
        last = ops.constant(0, new.dtype)
        if past is not None:
            rows = minimum(past.shape[2], 1)
            last = ops.narrow(past, 2, past.shape[2] - rows, rows)
            last = ops.pad(last, [(0, 0), (0, 0), (0, 1 - rows), (0, 0)])
        new = ops.where(
            ops.less(row, added), new, ops.where(ops.less(starts, ops.dims(room)), 0, last)
        )
    # Padding may overshoot, and then lands on the last row. Going backward, a real row wins.
    places = ops.flip(ops.squeeze(ops.minimum(starts + row, ops.dims(room - 1)), [3]), 2)
    indices = [ops.positions(new.shape[:3], 0), ops.positions(new.shape[:3], 1), places]
    return ops.scatter(cache, indices, ops.flip(new, 2))


def evicted(count: Node, capacity: Dim, window: int) -> Node:
    """How many of `count` tokens a windowed cache has dropped. When full, it drops all it can."""
    stride = ops.dims(capacity - window + 1)
    return ops.maximum(count - window, 0) / stride * stride
