"""Builds a function. A `with` statement opens a block, so a kernel reads like its own loop nest."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from tensorkiln import dtypes
from tensorkiln.loops.arithmetic import INDEX, Scope
from tensorkiln.loops.ir import PURE, Block, For, Function, If, Operand, Repeat, Value, ValueType
from tensorkiln.loops.threads import Threads
from tensorkiln.symbolic import Dim, Symbol, ceil_div, prove_at_most, prove_below


class Builder(Threads):
    def __init__(self, name: str, group: tuple[int, int, int] | None = None) -> None:
        super().__init__()
        self.function = Function(name, [], self._scopes[0].block, group)

    def parameter(self, name: str, type: ValueType = INDEX) -> Value:
        value = Value("parameter", (), name, type, self, 0)
        self.function.parameters.append(value)
        return value

    def size_parameter(self, name: str) -> Symbol:
        """A parameter that is never negative, for use in expressions."""
        return self.let(name, self.parameter(name))

    @contextmanager
    def _block(self) -> Iterator[Block]:
        """Its statement is only added afterwards, to come after what was hoisted out of it."""
        self._scopes.append(Scope())
        yield self._scopes[-1].block
        self._scopes.pop()

    @contextmanager
    def range(self, stop: Dim, *, start: Dim = 0, step: int = 1, name: str = "i") -> Iterator[Dim]:
        """Like `for i in range(start, stop, step)`, with a positive step."""
        count = ceil_div(stop - start, step)
        if count == 1:
            yield start
            return
        trips = self.index(count)
        with self._block() as body:
            index = Value("index", (), name, INDEX, self, len(self._scopes) - 1)
            yield start + step * self.let(name, index, limit=count)
        self._scopes[-1].block.append(For(index, trips, body))

    @contextmanager
    def when(self, condition: Value | bool) -> Iterator[None]:
        if not isinstance(condition, Value):
            condition = self.constant(condition, dtypes.bool_)
        with self._block() as body:
            yield
        self._scopes[-1].block.append(If(condition, body))

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """Follows a `when` directly."""
        branch = self._scopes[-1].block.pop()
        assert isinstance(branch, If)
        with self._block() as branch.otherwise:
            yield
        self._scopes[-1].block.append(branch)

    @contextmanager
    def repeat(self) -> Iterator[None]:
        with self._block() as body:
            yield
        self._scopes[-1].block.append(Repeat(body))

    def break_if(self, condition: Value) -> None:
        """Leave the nearest `repeat`."""
        with self.when(condition):
            self._effect("break", ())

    def return_(self, result: Value | Dim = 0) -> None:
        self._effect("return", self._alike([result]))

    def below(self, a: Dim, b: Dim) -> Value:
        """`a < b`, which is a constant where that can be proved."""
        if prove_below(a, b) or prove_at_most(b, a):
            return self.constant(prove_below(a, b), dtypes.bool_)
        run = self.run_of(a - b)
        if run and run.stride == 1 and run.first % run.lanes == 0:
            return self.index(run.first) < 0  # an aligned run never straddles the boundary
        return self.index(a) < b

    def variable(self, initial: Value) -> "Variable":
        variable = Variable(self, self._effect("variable", (), initial.type))
        variable.set(initial)
        return variable

    def call(self, function: Function | Value, *arguments: Value | Dim) -> Value:
        """Call a function, or whatever lies at an address."""
        values = [x if isinstance(x, Value) else self.index(x) for x in arguments]
        if isinstance(function, Function):
            return self._effect("call", values, detail=function)
        return self._effect("call_address", (function, *values))

    def emit(
        self, op: str, operands: Sequence[Value], type: ValueType, detail: object = None
    ) -> Value:
        """Any instruction, for those that rewrite a function."""
        return (self._pure if op in PURE else self._effect)(op, operands, type, detail)

    def address_of(self, function: Function) -> Value:
        return self._pure("function", (), INDEX, function)

    def pause(self) -> None:
        """Tell the processor that this is a spin loop."""
        self._effect("pause", ())

    def swap_float_mode(self, mode: Value | Literal["ieee", "flush"] = "ieee") -> Value:
        """Set how this thread rounds, and whether it flushes subnormals. Gives the old mode."""
        if isinstance(mode, Value):
            return self._effect("swap_float_mode", (mode,))
        return self._effect("swap_float_mode", (), detail=mode)


@dataclass(frozen=True)
class Variable:
    """A value that can be assigned again. It lives in a register."""

    builder: Builder
    slot: Value

    def get(self) -> Value:
        return self.builder._effect("get", (self.slot,), self.slot.type)

    def set(self, value: Operand) -> None:
        _, value = self.builder._alike([self.slot, value])
        self.builder._effect("set", (self.slot, value))
