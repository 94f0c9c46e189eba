"""Chooses sizes and data for a random model, and adapts values to what an operator needs."""

import math
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import helper

from fuzzing.recording import (
    JUMPS,
    MAX_ELEMENTS,
    MOVES,
    Recorder,
    Size,
    Unfit,
    Value,
    is_fixed,
    sums,
)

SHORT_SIZES = (
    1,
    1,
    2,
    2,
    3,
    3,
    4,
    4,
    5,
    6,
    7,
    8,
    9,
    12,
    13,
    15,
    16,
    17,
    24,
    31,
    32,
    33,
    48,
    64,
    65,
)
TILE_SIZES = (1, 4, 6, 14, 16, 32, 48, 64, 85, 128, 256, 512, 1024, 4096)
MAX_SIZE = 40_000
MAX_INPUT_ELEMENTS = 200_000
MAX_MULTIPLICATIONS = 40_000_000
MAX_FACTOR = 64  # a long sum of such factors times weights is still exact in float32
FLOATS = (*[np.float32] * 8, np.float64, np.float16)
DTYPES = (*FLOATS, *[np.float32] * 4, np.int32, np.int64, np.int8, np.uint8)
DIGITS = np.array([1, 2, 3, 4, -1, -2, -3, -4], np.int8)  # a term of 0 could be dropped unnoticed


class Operands(Recorder):
    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.pick, self.between = self.random.choice, self.random.randint
        super().__init__(seed, bindings=self.pick((1, 2, 3, 3, 3)))
        self.may_be_empty = self.one_in(3)
        self.results: list[Value] = []

    def one_in(self, n: int) -> bool:
        return self.between(1, n) == 1

    def axis(self, x: Value) -> int:
        """The longest one is the likeliest."""
        if not x.rank:
            raise Unfit
        longest = max(range(x.rank), key=lambda axis: max(x.shape[axis]))
        return self.pick((longest, self.between(0, x.rank - 1))) - self.pick((0, x.rank))

    def fixed(self, size: int) -> Size:
        return (size,) * self.bindings

    def length(self, limit: int, is_long: bool) -> int:
        limit = max(min(limit, MAX_SIZE), 1)
        if not is_long:
            return self.pick([n for n in SHORT_SIZES if n <= limit])
        rough = round(limit ** self.random.uniform(0.7, 1))
        tile = self.pick([n for n in TILE_SIZES if n <= rough])
        return max(rough // tile * tile + self.pick((-1, 0, 0, 1)), 1)

    def size(self, limit: int, is_long: bool = False, may_vary: bool = True) -> Size:
        first = self.length(limit, is_long)
        if not may_vary or not self.one_in(2 if is_long else 3):
            return self.fixed(first)
        others = [
            self.length(limit, is_long),
            self.length(limit, is_long),
            self.length(limit, False),
            1,
        ]
        sizes = [first, self.pick(others), self.pick((*others, *[0] * 4 * self.may_be_empty))]
        return tuple(sizes[: self.bindings])

    def shape(self, rank: int, fixed_axis: int | None = None) -> list[Size]:
        long_axes = min(self.pick((0, 1, 1, 1, 1, 1, 2)), rank)
        order = self.random.sample(range(rank), rank)
        sizes, room = {}, MAX_INPUT_ELEMENTS
        for position, axis in enumerate(order):
            is_long = position >= rank - long_axes
            share = 1 if position == rank - 1 else 0.6 if is_long else 0.27 if long_axes else 0.45
            sizes[axis] = self.size(int(room**share), is_long, may_vary=axis != fixed_axis)
            room //= max(sizes[axis])
        return [sizes[axis] for axis in range(rank)]

    def data(self, shape: Sequence[int], dtype: Any, is_whole: bool = True) -> np.ndarray:
        if math.prod(shape) > 2 * MAX_ELEMENTS:
            raise Unfit
        if not is_whole:
            return np.asarray(self.generator.standard_normal(shape, np.float32), dtype)
        count = 4 if np.dtype(dtype).kind == "u" else 8
        return np.asarray(DIGITS[self.generator.integers(0, count, shape, np.uint8)], dtype)

    def fresh(self, shape: Sequence[Size | int], dtype: Any, *, is_input: bool = False) -> Value:
        """New data, which are usually weights if their shape is fixed."""
        sizes = [self.fixed(n) if isinstance(n, int) else n for n in shape]
        is_whole = np.dtype(dtype).kind != "f" or not self.one_in(12)
        shapes = [[size[n] for size in sizes] for n in range(self.bindings)]
        if all(map(is_fixed, sizes)) and not is_input and not self.one_in(4):
            return self.constant(self.data(shapes[0], dtype, is_whole), dtype)
        return self.input([self.data(each, dtype, is_whole) for each in shapes])

    def integers(self, shape: Sequence[Size | int], low: int, high: int, dtype: Any) -> Value:
        sizes = [self.fixed(n) if isinstance(n, int) else n for n in shape]
        shapes = [[size[n] for size in sizes] for n in range(self.bindings)]
        if max(map(math.prod, shapes)) > 2 * MAX_ELEMENTS:
            raise Unfit
        if all(map(is_fixed, sizes)) and not self.one_in(6):
            return self.constant(self.generator.integers(low, high, shapes[0]), dtype)
        return self.input(
            [np.asarray(self.generator.integers(low, high, s), dtype) for s in shapes]
        )

    def indices(self, shape: Sequence[Size | int], size: Size) -> Value:
        limit = min(size) or 1
        return self.integers(shape, self.pick((0, -limit)), limit, np.int64)

    def partner(self, x: Value) -> Value:
        """Something that broadcasts against `x`."""

        def fits(y: Value) -> bool:
            pairs = zip(y.shape[::-1], x.shape[::-1], strict=False)
            return y.dtype == x.dtype and all(a in (b, self.fixed(1)) for a, b in pairs)

        fitting = [y for y in self.results if y is not x and y.rank <= x.rank and fits(y)]
        if fitting and self.one_in(2):
            return self.pick(fitting)
        shape = [self.pick((size, size, 1)) for size in x.shape]
        if shape and self.one_in(8):  # it broadcasts in one run only
            shape[-1] = (1, *x.shape[-1][1:])
        return self.fresh(shape[self.pick((0, 0, self.between(0, x.rank))) :], x.dtype)

    def cast(self, x: Value, dtype: Any) -> Value:
        dtype = np.dtype(dtype)
        if x.dtype == dtype:
            return x
        if dtype.kind == "f":
            rounding = sums(1, x.peak) if dtype.itemsize <= x.dtype.itemsize else MOVES
        else:
            rounding, x = JUMPS, self.tamed(x)
            if dtype.kind == "u" and x.dtype.kind in "fi":
                x = self.emit("Abs", MOVES, x)
        return self.emit("Cast", rounding, x, to=helper.np_dtype_to_tensor_dtype(dtype))

    def floating(self, x: Value) -> Value:
        return self.tamed(x if x.dtype.kind == "f" else self.cast(x, np.float32))

    def single(self, x: Value) -> Value:
        """In float32, which is all that ONNX Runtime has for many operators."""
        return self.tamed(self.cast(x, np.float32))

    def wide(self, x: Value) -> Value:
        return self.tamed(x if x.dtype.itemsize >= 4 else self.cast(x, np.float32))

    def tamed(self, x: Value) -> Value:
        """Made small again. Clipping would hide a wrong value, which a remainder doesn't."""
        if x.peak <= MAX_FACTOR:
            return x
        if x.is_whole:
            return self.emit("Mod", JUMPS, x, self.constant(13, x.dtype), fmod=1)
        scale = self.constant(2.0 ** -math.ceil(math.log2(x.peak / 4)), x.dtype)
        return self.emit("Mul", sums(1, 4), x, scale)

    def ranked(self, x: Value, rank: int) -> Value:
        if x.rank < rank:
            axes = self.random.sample(range(rank), rank - x.rank)
            return self.emit("Unsqueeze", MOVES, x, self.constant(axes))
        if x.rank > rank:
            return self.emit("Reshape", MOVES, x, self.constant([0] * (rank - 1) + [-1]))
        return x

    def longest_last(self, x: Value) -> Value:
        order = sorted(range(x.rank), key=lambda axis: max(x.shape[axis]))
        return x if order == sorted(order) else self.emit("Transpose", MOVES, x, perm=order)

    def image(self, x: Value, rank: int | None = None) -> Value:
        """With a batch, a fixed number of channels, and one to three spatial axes."""
        rank = rank or (x.rank if 3 <= x.rank <= 5 else self.pick((3, 4, 4, 5)))
        if x.rank == rank and is_fixed(x.shape[1]) and x.shape[1][0]:
            return x
        if self.one_in(2):
            return self.fresh(self.shape(rank, fixed_axis=1), np.float32, is_input=True)
        x = self.ranked(x, rank)
        if not is_fixed(x.shape[1]) or not x.shape[1][0]:
            raise Unfit
        return x

    def columns(self, x: Value, depth: int) -> int:
        """The most columns that a product of `x` may have, with sums that long."""
        rows = max(x.elements // max(depth, 1), 1)
        limits = MAX_MULTIPLICATIONS // max(x.elements, 1), MAX_ELEMENTS // max(rows, depth)
        return max(min(limits), 1)
