"""Random numbers. Each is a hash of a key and its position, so threads and tiling don't matter."""

import math
import struct

from tensorkiln import dtypes
from tensorkiln.dtypes import DType
from tensorkiln.graph import Node, next_serial
from tensorkiln.ops import elementwise as ew
from tensorkiln.ops.host import host_call
from tensorkiln.ops.movement import reshape
from tensorkiln.ops.reductions import reduce, scan
from tensorkiln.ops.selection import count_at_most
from tensorkiln.ops.sources import constant, iota
from tensorkiln.symbolic import Dim, Shape, product

# SplitMix64's step, which is 2**64 over the golden ratio, and the rounds of its hash.
_STEP = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))


def random_key(seed: float | None = None) -> Node:
    """The same key for the same seed. Without a seed, a new one each time that it is evaluated."""
    if seed is None:
        drawn = host_call("random_seed", dtype=dtypes.int64, shape=(), stream=next_serial())
        return ew.bitcast(drawn, dtypes.uint64)
    return _hash(constant(int.from_bytes(struct.pack(">d", seed)), dtypes.uint64))


def _hash(bits: Node) -> Node:
    for shift, factor in _ROUNDS:
        bits = ew.bit_xor(bits, ew.shift_right(bits, shift)) * factor
    return ew.bit_xor(bits, ew.shift_right(bits, 31))


def random_bits(key: Node, shape: Shape) -> Node:
    """The outputs of SplitMix64 from the state `key`, as uint64."""
    counter = ew.cast(iota(product(shape)), dtypes.uint64) + 1
    return reshape(_hash(key + counter * _STEP), shape)


def random_uniform(key: Node, shape: Shape, dtype: DType = dtypes.float32) -> Node:
    """From 0 up to, but never, 1. The dtype is float32 or float64."""
    digits, whole = (53, dtypes.int64) if dtype == dtypes.float64 else (24, dtypes.int32)
    leading = ew.cast(ew.shift_right(random_bits(key, shape), 64 - digits), whole)
    return ew.cast(leading, dtype) * 2.0**-digits


def random_normal(key: Node, shape: Shape, dtype: DType = dtypes.float32) -> Node:
    """With mean 0 and variance 1, by the Box-Muller transform."""
    radius = ew.sqrt(-2 * ew.log(1 - random_uniform(key, shape, dtype)))
    return radius * ew.cos(2 * math.pi * random_uniform(_hash(ew.bit_not(key)), shape, dtype))


def random_classes(key: Node, logits: Node, count: Dim) -> Node:
    """`count` draws from each row's softmax."""
    logits = ew.cast(logits, dtypes.float64)
    totals = scan(ew.exp(logits - reduce(logits, "maximum", [1])), "add", 1)
    shares = random_uniform(key, (logits.shape[0], count), dtypes.float64)
    return count_at_most(totals, shares * reduce(totals, "maximum", [1]))
