"""Values and accesses for a vector of neighbouring threads, one in each lane."""

import math
from typing import NamedTuple, TypeAlias

from tensorkiln import dtypes
from tensorkiln.loops import Value, ValueType
from tensorkiln.simulator import checks
from tensorkiln.simulator.arrays import ATOMICS, pointer_of, root_of
from tensorkiln.simulator.checks import outside
from tensorkiln.simulator.workbench import Workbench, array_bytes, unknown_sources
from tensorkiln.symbolic import Dim


class Ramp(NamedTuple):
    """The int64s `first`, `first + step` and so on, which need no vector to be used as an index."""

    first: Value
    step: int


# A scalar is the same in every lane. A pointer is held as its index in its array.
Lanewise: TypeAlias = Value | Ramp


class Lanes:
    def __init__(self, b: Workbench, count: int) -> None:
        self.b, self.count = b, count
        self.values: dict[Value, Lanewise] = {}
        self.ids: list[Dim] = []  # of the thread in the first lane
        self.mask: Value | None = None  # the lanes that are running. One at least always is

    def vector(self, x: Lanewise) -> Value:
        if isinstance(x, Value):
            return self.b.splat(x, self.count)
        steps = (lane * x.step for lane in range(self.count))
        wrapped = tuple((n + 2**63) % 2**64 - 2**63 for n in steps)
        return self.b.constant(wrapped, dtypes.int64, self.count) + x.first

    def running(self, condition: Lanewise | None = None) -> Value:
        if condition is None:
            condition = self.b.constant(True, dtypes.bool_)
        return self.vector(condition) if self.mask is None else self.mask & self.vector(condition)

    def blend(self, new: Lanewise, old: Value) -> Value:
        new = self.vector(new)
        return new if self.mask is None else self.b.select(self.mask, new, old)

    def value(self, value: Value) -> Lanewise:
        for needed in unknown_sources(value, self.values):
            self.values[needed] = self.compute(needed)
        return self.values[value]

    def scalar(self, value: Value) -> Value | None:
        """Unless it varies."""
        x = self.value(value)
        return x if isinstance(x, Value) and x.lanes == 1 else None

    def compute(self, value: Value) -> Lanewise:
        """A pure value, or an array."""
        b = self.b
        if value.type.space and value.op != "offset":
            return b.index(0)
        if b.plan.is_uniform(value) and not value.type.space:
            return b.uniform(value)
        if value.op == "local_id":
            first = b.index(self.ids[value.detail])
            return first if value.detail else Ramp(first, 1)
        op, operands = value.op, list(map(self.value, value.operands))
        op, dtype = ("add", dtypes.int64) if op == "offset" else (op, value.dtype)
        scalars = [x for x in operands if isinstance(x, Value) and x.lanes == 1]
        if len(scalars) == len(operands):
            return b.emit(op, scalars, ValueType(dtype), value.detail)
        if (ramp := _ramp(op, operands)) is not None:
            return ramp
        vectors = list(map(self.vector, operands))
        if op in ("div", "rem") and not dtypes.is_float(dtype) and vectors[1].op != "constant":
            vectors[1] = b.select(vectors[1].equals(0), 1, vectors[1])  # idle lanes hold anything
        return b.emit(op, vectors, ValueType(dtype, self.count), value.detail)

    @property
    def thread(self) -> Dim:
        (x, y, z), (width, height, _) = self.ids, self.b.shape
        return x + width * (y + height * z)

    def access(self, access: Value) -> Value:
        """Gives what was read. Each form of index has its own quickest way."""
        b, pointer = self.b, pointer_of(access)
        root, index = root_of(pointer), self.value(pointer)
        start = self._local_arrays(root) if root.op == "local" else b.uniform(root)
        data = [self.value(x) for x in access.operands if x is not pointer]
        is_alike = self.scalar(pointer) is not None
        if root.op == "local":
            self._check(access, index)
            if isinstance(index, Value) and is_alike:
                return self._together(access, start, Ramp(index * self.count, 1), data)
            places = self.vector(index) * self.count + self.vector(Ramp(b.index(0), 1))
            return self._together(access, start, places, data)
        if is_alike or access.op in ATOMICS or (isinstance(index, Ramp) and index.step != 1):
            self._check(access, index)
            return self._together(access, start, index, data)

        first = index.first if isinstance(index, Ramp) else b.extract(index, 0)
        is_whole = b.constant(True, dtypes.bool_)
        if (size := self._size(access)) is not None:
            is_whole = ~outside(b, first, self.count, size)
        if not isinstance(index, Ramp):
            is_whole &= ~b.any(self.running(index.differs(self.vector(Ramp(first, 1)))))
        # An idle lane may read, but only where it is known to stay in the array or its slack.
        if self.mask is not None and (data or (size is None and root.op == "parameter")):
            is_whole &= ~b.any(~self.mask)
        result = b.variable(b.constant(0, pointer.dtype, self.count))
        with b.when(is_whole):
            run = b.offset(start, b.let("first", first))
            type = ValueType(pointer.dtype, self.count)
            whole = b.emit(access.op, [*map(self.vector, data), run], type)
            result.set(0 if data else whole)
        with b.otherwise():
            self._check(access, index)
            parts = self._together(access, start, index, data)
            result.set(0 if data else parts)
        return result.get()

    def _local_arrays(self, array: Value) -> Value:
        """Those of a vector's threads are interleaved, so that one index finds a vector."""
        (x, y, z), (width, height, depth) = self.ids, self.b.shape
        size, vectors = array_bytes(array) * self.count, math.ceil(width / self.count)
        if len(self.b.plan.regions) == 1:
            return self.b.place(array, array.dtype, size)
        arrays = self.b.place(array, array.dtype, size * vectors * height * depth)
        number = x // self.count + vectors * (y + height * z)
        return self.b.offset(arrays, number * (size // array.dtype.itemsize))

    def _size(self, access: Value) -> Value | None:
        if access not in self.b.arrays:
            return None
        count = self.b.arrays[access][0].size
        return self.b.index(count) if isinstance(count, int) else self.scalar(count)

    def _check(self, access: Value, index: Lanewise) -> None:
        if (size := self._size(access)) is None:
            return
        b = self.b
        indices = index if isinstance(index, Value) else self.vector(index)
        strays = outside(b, indices, 1, size)
        with b.when(strays if strays.lanes == 1 else b.any(self.running(strays))):
            b.store(b.head, checks.GroupHeader.THREAD, self.thread)
            itemsize = pointer_of(access).dtype.itemsize
            details = self.running(strays), self.vector(indices) * itemsize, size * itemsize
            b.call(checks.report_lane(self.count), b.head, b.site(access), *details)
            b.return_()

    def _together(
        self, access: Value, start: Value, index: Lanewise, data: list[Lanewise]
    ) -> Value:
        b, type = self.b, ValueType(start.dtype, self.count)
        vectors, mask = list(map(self.vector, data)), [] if self.mask is None else [self.mask]
        if access.op in ATOMICS:
            return self._in_turn(access, start, self.vector(index), *vectors)
        scalars = [x for x in (*data, index) if isinstance(x, Value) and x.lanes == 1]
        if len(scalars) == len(data) + 1:
            place = b.offset(start, b.let("index", scalars.pop()))
            return b.emit(access.op, [*scalars, place], ValueType(start.dtype))
        if isinstance(index, Ramp) and index.step == 1:
            place = b.offset(start, b.let("index", index.first))
            return b.emit(access.op, [*vectors, place, *mask], type)
        op = "scatter" if data else "gather"
        return b.emit(op, [*vectors, start, self.vector(index), *mask], type)

    def _in_turn(self, atomic: Value, start: Value, *vectors: Value) -> Value:
        b, everyone = self.b, self.b.lanes(0, self.count)
        results, staged = b.local(atomic.dtype, self.count), []
        for vector in self.running(), *vectors:
            staged.append(b.local(vector.dtype, self.count))
            b.store(staged[-1], everyone, vector)
        with b.range(self.count, name="lane") as lane, b.when(b.load(staged[0], lane)):
            index, *operands = (b.load(array, lane) for array in staged[1:])
            place = b.offset(start, b.let("index", index))
            b.store(results, lane, b.copy(atomic, [place, *operands]))
        return b.load(results, everyone)


def _ramp(op: str, operands: list[Lanewise]) -> Ramp | None:
    if len(operands) != 2 or any(isinstance(x, Value) and x.lanes > 1 for x in operands):
        return None
    a, b = (x if isinstance(x, Ramp) else Ramp(x, 0) for x in operands)
    if op in ("add", "sub"):
        step = a.step + b.step if op == "add" else a.step - b.step
        return Ramp(a.first.builder.apply(op, a.first, b.first), step)
    for ramp, factor in (a, b), (b, a):
        if op == "mul" and factor.first.op == "constant" and not factor.step:
            return Ramp(ramp.first * factor.first, ramp.step * factor.first.detail)
    return None
