"""Finds values in a constant table with generated code. Strings are found by their handles."""

from collections.abc import Sequence

import numpy as np

from tensorkiln import dtypes, ops
from tensorkiln.dtypes import Array
from tensorkiln.frontend.onnx.operators.common import along
from tensorkiln.graph import Node
from tensorkiln.ops.type_rules import check
from tensorkiln.strings import StringTable

MISSING = -1  # as an index, it picks a default that was put at the end of a table

MAX_LINEAR_SEARCH = 16  # comparing with every key costs no more than hashing does
MULTIPLIER = 0x9E3779B97F4A7C15  # 2**64 over the golden ratio, which spreads out regular keys
_NAN_CODE = -1  # these bits are those of no other float


def texts(strings: Sequence[str]) -> Array:
    return np.array(strings, dtypes.string)


def find(x: Node, keys: Array) -> Node:
    """Each element's position among the keys, or `MISSING`. Of equal keys, the last counts.

    The keys are sorted by their hashes, so those that could match are in one short window.
    """
    check((x.dtype == dtypes.string) == (keys.dtype == dtypes.string), f"it can't take {x.dtype}")
    if not keys.size:
        return ops.full(x.shape, MISSING, dtypes.int64)
    wanted, codes = _as_codes(x, keys.ravel())
    codes, from_end = np.unique(codes[::-1], return_index=True)
    positions = keys.size - 1 - from_end
    window, order = _window(wanted, codes)
    is_match = ops.equal(ops.gather(ops.constant(codes[order]), [window]), wanted)
    found = ops.where(is_match, ops.gather(ops.constant(positions[order]), [window]), MISSING)
    return ops.reduce(found, "maximum", [0], keepdims=False)


def translate(x: Node, keys: Array, values: Array, default: object) -> Node:
    check(keys.size == values.size, f"it has {keys.size} keys but {values.size} values")
    table = np.append(values, np.array([default], values.dtype))
    return ops.gather(ops.constant(table), [find(x, keys)])


def _as_codes(x: Node, keys: Array) -> tuple[Node, Array]:
    """`x` and the keys as int64, equal where their values are. A NaN equals any other."""
    if x.dtype == dtypes.string:
        return ops.bitcast(x, dtypes.int64), StringTable().handles(keys)
    if not dtypes.is_float(keys.dtype):
        return ops.cast(x, dtypes.int64), keys.astype(np.int64)
    bits = ops.bitcast(ops.cast(x, dtypes.float64), dtypes.int64)
    wanted = ops.where(ops.is_nan(x), _NAN_CODE, ops.where(ops.equal(x, 0), 0, bits))
    key_bits = np.where(keys == 0, 0, keys.astype(np.float64).view(np.int64))
    return wanted, np.where(np.isnan(keys), _NAN_CODE, key_bits)


def _window(wanted: Node, codes: Array) -> tuple[Node, Array]:
    """Along a new first axis, the places to look. Then the order to keep the codes in."""
    if codes.size <= MAX_LINEAR_SEARCH:
        return along(ops.iota(codes.size), 0, wanted.rank + 1), np.arange(codes.size)
    bits = codes.size.bit_length() + 1
    buckets = (codes.view(np.uint64) * np.uint64(MULTIPLIER) >> np.uint64(64 - bits)).astype(int)
    counts = np.bincount(buckets, minlength=1 << bits)
    width = int(counts.max())
    starts = np.minimum(counts.cumsum() - counts, codes.size - width)
    bucket = ops.shift_right(ops.bitcast(wanted, dtypes.uint64) * MULTIPLIER, 64 - bits)
    start = ops.gather(ops.constant(starts), [bucket])
    return start + along(ops.iota(width), 0, wanted.rank + 1), buckets.argsort(kind="stable")
