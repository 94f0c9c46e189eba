"""The part of the builder that makes pure values.

A pure value is made once, in the outermost block that has all of its operands. That is all the
optimization that kernels need, so LLVM's own passes, which would double the compile time, stay off.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

from tensorkiln import dtypes
from tensorkiln.dtypes import DType
from tensorkiln.loops.ir import COMPARISONS, Block, Operand, Value, ValueType
from tensorkiln.symbolic import Atom, Call, Dim, Expr, bounds, derived_behind

if TYPE_CHECKING:
    from tensorkiln.loops.builder import Builder

INDEX = ValueType(dtypes.int64)


@dataclass
class Scope:
    """A block that is still being written."""

    block: Block = field(default_factory=list)
    shared: dict[Hashable, Value] = field(default_factory=dict)


class Arithmetic:
    def __init__(self) -> None:
        self._scopes = [Scope()]
        self._atoms: dict[Atom, Value] = {}

    def _value(
        self, op: str, operands: Sequence[Value], detail: Any, type: ValueType, depth: int
    ) -> Value:
        return Value(op, tuple(operands), detail, type, cast("Builder", self), depth)

    def _pure(
        self, op: str, operands: Sequence[Value], type: ValueType, detail: Any = None
    ) -> Value:
        depth = max((operand.depth for operand in operands), default=0)
        scope = self._scopes[depth]
        key = (op, *operands, type, detail)
        if key not in scope.shared:
            scope.shared[key] = self._value(op, operands, detail, type, depth)
            scope.block.append(scope.shared[key])
        return scope.shared[key]

    def constant(self, number: float | tuple[int, ...], dtype: DType, lanes: int = 1) -> Value:
        """One number in every lane, or a tuple with one for each. Integers wrap to fit."""
        if not isinstance(number, tuple):
            number = _fit(number, dtype)
        key = (repr(number), dtype, lanes)
        shared = self._scopes[0].shared
        if key not in shared:
            shared[key] = self._value("constant", (), number, ValueType(dtype, lanes), 0)
        return shared[key]

    def _alike(self, operands: Sequence[Operand], lanes: int = 1) -> list[Value]:
        """Numbers take the dtype of the values beside them, and scalars spread across lanes."""
        given = [self.index(x) if isinstance(x, Expr) else x for x in operands]
        values = [x for x in given if isinstance(x, Value)]
        dtype = values[0].dtype if values else dtypes.int64
        lanes = max([lanes, *(value.lanes for value in values)])
        return [
            self.splat(x, lanes) if isinstance(x, Value) else self.constant(x, dtype, lanes)
            for x in given
        ]

    def apply(self, op: str, *operands: Operand) -> Value:
        """One of `ARITHMETIC` or `COMPARISONS`."""
        values = self._alike(operands)
        type = values[0].type
        if op in COMPARISONS:
            type = ValueType(dtypes.bool_, type.lanes)
        return self._pure(op, values, type)

    def fma(self, a: Operand, b: Operand, c: Operand) -> Value:
        """`a * b + c`, rounded once where the machine can."""
        return self.apply("fma", a, b, c)

    def select(self, condition: Value, a: Operand, b: Operand) -> Value:
        a, b = self._alike((a, b), condition.lanes)
        return self._pure("select", (condition, a, b), a.type)

    def convert(self, value: Value, dtype: DType) -> Value:
        """The same number in another dtype. A float must lie in the range of an integer dtype."""
        if value.dtype == dtype:
            return value
        if dtype == dtypes.bool_:
            return value.differs(0)
        return self._pure("convert", (value,), ValueType(dtype, value.lanes))

    def bitcast(self, value: Value, dtype: DType) -> Value:
        """The same bits as another dtype. If its width differs, so does the number of lanes."""
        if value.dtype == dtype:
            return value
        lanes = value.lanes * value.dtype.itemsize // dtype.itemsize
        return self._pure("bitcast", (value,), ValueType(dtype, lanes))

    def dot_pairs(self, a: Value, b: Value) -> Value:
        """From vectors of int16, the int32 `a[0]*b[0] + a[1]*b[1]`, and so on for each pair."""
        return self._pure("dot_pairs", (a, b), ValueType(dtypes.int32, a.lanes // 2))

    def dot_quads(self, total: Value, a: Value, b: Value) -> Value:
        """Adds to each int32 the products of four bytes of `a` with four int8 of `b`."""
        return self._pure("dot_quads", (total, a, b), total.type)

    def splat(self, value: Value, lanes: int) -> Value:
        if value.lanes == lanes:
            return value
        if value.op == "constant":
            return self.constant(value.detail, value.dtype, lanes)
        return self._pure("splat", (value,), ValueType(value.dtype, lanes))

    def extract(self, vector: Value, lane: int) -> Value:
        if vector.lanes == 1:
            return vector
        return self._pure("extract", (vector,), ValueType(vector.dtype), lane)

    def shuffle(self, a: Value, b: Value, order: Sequence[int]) -> Value:
        """Picks lanes from `a` and `b`, which are numbered as if they were joined."""
        return self._pure("shuffle", (a, b), ValueType(a.dtype, len(order)), tuple(order))

    def look_up(self, table: Value, positions: Value) -> Value:
        """Picks among 16 float32 lanes, by the low bits of as many int32 positions."""
        return self._pure("look_up", (table, positions), table.type)

    def any(self, mask: Value) -> Value:
        """Whether any lane is true."""
        return mask if mask.lanes == 1 else self._pure("any", (mask,), ValueType(dtypes.bool_))

    def index(self, dim: Dim) -> Value:
        """An expression as an int64. It is a vector if any of its symbols is."""
        total, *rest = self._terms(dim)
        for term in rest:
            total += term
        return total

    def _terms(self, dim: Dim) -> list[Value]:
        """The terms of a sum, in the order that lets partial sums be hoisted furthest.

        The constant comes last, so that neighbours share the rest and it folds into an address.
        """
        if isinstance(dim, int):
            return [self.constant(int(dim), dtypes.int64)]
        terms = []
        for monomial, factor in dim.sorted_terms():
            factors = [] if factor == 1 and monomial else [self.index(factor)]
            term, *rest = sorted([*factors, *map(self._atom, monomial)], key=_hoisting_order)
            for other in rest:
                term *= other
            terms.append(term)
        return sorted(terms, key=lambda term: (term.op == "constant", *_hoisting_order(term)))

    def _atom(self, atom: Atom) -> Value:
        if atom not in self._atoms and isinstance(atom, Call):
            self._atoms[atom] = self._call(atom)
        elif atom not in self._atoms:
            for size in derived_behind(atom, self._atoms.__contains__):
                self._atoms[size] = self.apply("max", self.index(size.formula), 0)
        return self._atoms[atom]

    def _call(self, atom: Call) -> Value:
        left, right = self.index(atom.left), self.index(atom.right)
        match atom.function:
            case "min" | "max":
                return self.apply(atom.function, left, right)
            case "broadcast":
                return self.select(left.equals(1), right, left)
        if bounds(atom.right)[0] <= 0:
            right = self.select(right.equals(0), 1, right)
        op = "div" if atom.function == "//" else "rem"
        if min(bounds(atom.left)[0], bounds(atom.right)[0]) >= 0:
            unsigned = (self.bitcast(value, dtypes.uint64) for value in (left, right))
            return self.bitcast(self.apply(op, *unsigned), dtypes.int64)
        # The machine rounds toward zero, and expressions round down.
        rest = self.apply("rem", left, right)
        overshot = rest.differs(0) & ((rest ^ right) < 0)
        if op == "rem":
            return self.select(overshot, rest + right, rest)
        return left / right - self.convert(overshot, dtypes.int64)


def _hoisting_order(value: Value) -> tuple[int, int]:
    return value.lanes, value.depth


def _fit(number: float, dtype: DType) -> float:
    if dtype.kind == "b":
        return bool(number)
    if dtype.kind not in "iu":
        return float(dtype.type(number))
    span = 1 << 8 * dtype.itemsize
    lowest = -span // 2 if dtype.kind == "i" else 0
    return (int(number) - lowest) % span + lowest
