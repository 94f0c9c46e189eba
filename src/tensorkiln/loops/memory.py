"""The part of the builder that reads and writes memory.

An index is an expression. If it holds a *lane symbol*, which stands for several neighbouring
positions at once, the access is a vector one, and the expression shows which kind is needed.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from tensorkiln import dtypes
from tensorkiln.dtypes import DType
from tensorkiln.loops.arithmetic import INDEX, Arithmetic
from tensorkiln.loops.ir import Operand, Value, ValueType, pointer_to
from tensorkiln.symbolic import (
    Atom,
    Dim,
    Expr,
    Symbol,
    bounds,
    cancel_remainders,
    coefficient,
    evaluate,
    leaves_of,
    substitute,
)


class Run(NamedTuple):
    """Evenly spaced elements, one for each lane."""

    first: Dim
    stride: Dim
    lanes: int


class Memory(Arithmetic):
    def __init__(self) -> None:
        super().__init__()
        self._lane_starts: dict[Atom, Dim] = {}
        self._mask: Value | None = None
        self._serials = itertools.count()
        self.locate: Callable[[], str | None] = lambda: None  # tells each effect its line

    def _effect(
        self, op: str, operands: Sequence[Value], type: ValueType = INDEX, detail: Any = None
    ) -> Value:
        value = self._value(op, operands, detail, type, len(self._scopes) - 1)
        value.line = self.locate()
        self._scopes[-1].block.append(value)
        return value

    def bind(self, symbol: Atom, value: Value) -> None:
        """Give a symbol its value, or a new one."""
        if symbol in self._atoms:
            self._atoms = {a: v for a, v in self._atoms.items() if symbol not in a.symbols}
        self._atoms[symbol] = value

    def let(
        self, name: str, value: Value | Dim, low: float = 0, limit: Dim | None = None
    ) -> Symbol:
        """A symbol for an int64. The caller vouches that it lies from `low` up to `limit`."""
        value = value if isinstance(value, Value) else self.index(value)
        # No model's symbol has a NUL in its name, so this one is new.
        symbol = Symbol(f"{name}\0{next(self._serials)}", low, math.inf, limit)
        self.bind(symbol, value)
        return symbol

    def lanes(self, start: Dim, count: int, limit: Dim | None = None) -> Dim:
        """`start`, `start + 1` and so on, all at once. Lanes from `limit` up must be masked."""
        if count == 1:
            return start
        steps = self.constant(tuple(range(count)), dtypes.int64, count)
        symbol = self.let("lanes", steps + start, bounds(start)[0], limit)
        self._lane_starts[symbol] = start
        return symbol

    def lanes_below(self, start: Dim, count: int, limit: Dim) -> Value:
        """Which of `count` positions from `start` are below `limit`."""
        left = self.apply("max", self.apply("min", limit - start, count), 0)
        steps = self.constant(tuple(range(count)), dtypes.int32, count)
        return steps < self.convert(left, dtypes.int32)

    @contextmanager
    def masked(self, mask: Value | None) -> Iterator[None]:
        """Inside, vector accesses skip the lanes that are false. One lane at least must be true."""
        outer = self._mask
        self._mask = outer if mask is None else self.active(mask)
        yield
        self._mask = outer

    def active(self, mask: Value) -> Value:
        """`mask`, without the lanes that are already masked off."""
        return mask if self._mask is None else mask & self._mask

    def _vector_symbols(self, index: Dim) -> list[Symbol]:
        symbols = (leaf for leaf in leaves_of(index) if isinstance(leaf, Symbol))
        return [symbol for symbol in symbols if self._atoms[symbol].lanes > 1]

    def lanes_in(self, *indices: Dim) -> int:
        return max((self._atom(leaf).lanes for leaf in leaves_of(*indices)), default=1)

    def run_of(self, index: Dim) -> Run | None:
        """The elements that an index names, unless they are scattered."""
        vectors = self._vector_symbols(index)
        if not vectors:
            return Run(index, 0, 1)
        symbol = vectors[0]
        if len(vectors) > 1 or symbol not in self._lane_starts:
            return None
        start, lanes = self._lane_starts[symbol], self._atoms[symbol].lanes
        stride = coefficient(index, symbol)
        if stride is not None:
            return Run(index + stride * (start - symbol), stride, lanes)
        # `i // 64` is the same in all of 8 lanes, which shows once `i` is spelled `8*t + lane`.
        index, lane = self._by_lane(index, symbol)
        stride = coefficient(index, lane)
        return None if stride is None else Run(index - stride * lane, stride, lanes)

    def _by_lane(self, index: Dim, vector: Symbol) -> tuple[Dim, Symbol]:
        """The index in terms of a lane's number, and the symbol for that."""
        lane = Symbol("\0lane", limit=self._atoms[vector].lanes)
        return substitute(index, {vector: self._lane_starts[vector] + lane}), lane

    def _load_repeating(self, pointer: Value, index: Dim) -> Value | None:
        """Lanes that repeat a few neighbours, as in `i // 2`, take one load and a shuffle."""
        vector, *others = self._vector_symbols(index)
        if others or vector not in self._lane_starts or self._mask is not None:
            return None
        index, lane = self._by_lane(index, vector)
        first = substitute(index, {lane: 0})
        if leaves_of(index - first) != {lane}:
            return None
        order = [evaluate(index - first, {lane: n}) for n in range(self._atoms[vector].lanes)]
        count = len(set(order))
        if count == 1 or set(order) != set(range(count)):
            return None
        few = self._effect("load", (self.offset(pointer, first),), ValueType(pointer.dtype, count))
        return self.shuffle(few, few, order)

    def _pieces(self, index: Dim) -> list[Dim] | None:
        """Scattered lanes may be a few contiguous runs, as when a vector spans two heads."""
        vector, *others = self._vector_symbols(index)
        if others or vector not in self._lane_starts or self._mask is not None:
            return None
        start, lanes = self._lane_starts[vector], self._atoms[vector].lanes
        for length in (lanes // count for count in (2, 4, 8) if lanes >= 4 * count):
            runs = (self.lanes(start + n, length, vector.limit) for n in range(0, lanes, length))
            pieces = [substitute(index, {vector: run}) for run in runs]
            if all((run := self.run_of(piece)) and run.stride == 1 for piece in pieces):
                return pieces
        return None

    def offset(self, pointer: Value, index: Dim) -> Value:
        if index != 0:
            for term in self._terms(index):
                pointer = self._pure("offset", (pointer, term), pointer.type)
        return pointer

    def address(self, pointer: Value) -> Value:
        """A pointer as an int64, which can be stored."""
        return self._pure("address", (pointer,), INDEX)

    def pointer(self, address: Value, dtype: DType) -> Value:
        """An address, or a pointer to something else, as a pointer to `dtype`."""
        address = self.address(address) if address.type.space else address
        return self._pure("pointer", (address,), pointer_to(dtype))

    def bounded(self, pointer: Value, count: Dim) -> Value:
        """The same pointer, as the start of `count` elements. Only for code that is checked."""
        return self._pure("bounded", (pointer, self.index(count)), pointer.type)

    def local(self, dtype: DType, count: int) -> Value:
        """A small array that lasts until the function returns."""
        return self._effect("local", (), pointer_to(dtype), count)

    def load(self, pointer: Value, index: Dim = 0) -> Value:
        index = cancel_remainders(index)
        run = self.run_of(index)
        if run is not None and run.stride == 0:
            return self._effect(
                "load", (self.offset(pointer, run.first),), ValueType(pointer.dtype)
            )
        if run is None and (repeating := self._load_repeating(pointer, index)) is not None:
            return repeating
        if run is None and (pieces := self._pieces(index)):
            parts = [self.load(pointer, piece) for piece in pieces]
            while len(parts) > 1:
                pairs = zip(parts[::2], parts[1::2], strict=True)
                parts = [self.shuffle(a, b, range(2 * a.lanes)) for a, b in pairs]
            return parts[0]
        op, operands, lanes = self._vector_access(pointer, index, run, ("load", "gather"))
        return self._effect(op, operands, ValueType(pointer.dtype, lanes))

    def store(self, pointer: Value, index: Dim, value: Operand) -> None:
        if isinstance(value, Expr):
            value = self.index(value)
        elif not isinstance(value, Value):
            value = self.constant(value, pointer.dtype)
        index = cancel_remainders(index)
        run = self.run_of(index)
        if run is not None and run.stride == 0:
            self._effect("store", (self.extract(value, 0), self.offset(pointer, run.first)))
            return
        if run is None and (pieces := self._pieces(index)):
            whole, length = self.splat(value, self.lanes_in(index)), self.lanes_in(pieces[0])
            for n, piece in enumerate(pieces):
                part = self.shuffle(whole, whole, range(n * length, (n + 1) * length))
                self.store(pointer, piece, part)
            return
        op, operands, lanes = self._vector_access(pointer, index, run, ("store", "scatter"))
        self._effect(op, (self.splat(value, lanes), *operands))

    def _vector_access(
        self, pointer: Value, index: Dim, run: Run | None, ops: tuple[str, str]
    ) -> tuple[str, tuple[Value, ...], int]:
        """The operands are the pointer, then a stride or each lane's offset, then any mask."""
        mask = () if self._mask is None else (self._mask,)
        if run is None:
            offsets = self.index(index)
            return ops[1], (pointer, offsets, *mask), offsets.lanes
        first = self.offset(pointer, run.first)
        if run.stride == 1:
            return ops[0], (first, *mask), run.lanes
        return ops[1], (first, self.index(run.stride), *mask), run.lanes

    def prefetch(self, pointer: Value, index: Dim = 0) -> None:
        """Start to bring a cache line near. Any address is safe. Of a vector, the first lane's."""
        index = run.first if (run := self.run_of(index)) else index
        self._effect("prefetch", (self.offset(pointer, index),))

    def keep_order(self) -> None:
        """LLVM moves no access to memory across this. It is no instruction."""
        self._effect("keep_order", ())

    # The atomic operations work on int64, and are sequentially consistent.

    def atomic_load(self, pointer: Value, index: Dim) -> Value:
        return self._effect("atomic_load", (self.offset(pointer, index),))

    def atomic_add(self, pointer: Value, index: Dim, amount: int) -> Value:
        """Gives what was there before."""
        return self._effect("atomic_add", (self.offset(pointer, index), self.index(amount)))

    def atomic_swap(self, pointer: Value, index: Dim, new: int) -> Value:
        return self._effect("atomic_swap", (self.offset(pointer, index), self.index(new)))

    def compare_swap(self, pointer: Value, index: Dim, old: int, new: int) -> Value:
        """Writes `new` if `old` is there, and tells whether it was."""
        operands = (self.offset(pointer, index), self.index(old), self.index(new))
        return self._effect("compare_swap", operands, ValueType(dtypes.bool_))
