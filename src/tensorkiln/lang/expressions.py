"""Translates expressions. What is known while compiling is computed by Python itself."""

import ast
import inspect
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import numpy as np

from tensorkiln import dtypes, ops
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.lang.arrays import FromEnd, View, convert, element_dtype
from tensorkiln.lang.intrinsics import INTRINSICS
from tensorkiln.lang.library import LIBRARY, OPERATORS
from tensorkiln.lang.numbers import Scalar, describe, negation, truth
from tensorkiln.lang.sequences import subscript, unpacked
from tensorkiln.lang.source import Refusal, Source
from tensorkiln.lang.writer import UNSET, Conflict, Names, Writer

VALUE = "<value>"  # no variable can have this name

ARRAY_ATTRIBUTES = ("shape", "ndim", "size", "dtype")
_CONSTRUCTS = {
    "comprehensions": (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp),
    "lists, sets and dicts": (ast.List, ast.Set, ast.Dict),
    "exceptions": (ast.Try, ast.TryStar, ast.Raise),
    "definitions": (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda),
    "imports": (ast.Import, ast.ImportFrom),
    "generators": (ast.Yield, ast.YieldFrom),
    "f-strings": (ast.JoinedStr,),
    "assignments inside expressions": (ast.NamedExpr,),
    "`del` statements": (ast.Delete,),
}


def unsupported(node: ast.AST) -> Refusal:
    names = (name for name, kinds in _CONSTRUCTS.items() if isinstance(node, kinds))
    what = next(names, f"`{type(node).__name__.lower()}`")
    return Refusal(f"{what} can't be used in a kernel")


class Expressions(ABC):
    def __init__(self, source: Source, writer: Writer, names: Names) -> None:
        self.source, self.writer, self.names = source, writer, names

    @abstractmethod
    def inline(self, source: Source, arguments: Sequence[Any], keywords: Names) -> Any: ...

    @contextmanager
    def at(self, node: ast.stmt | ast.expr) -> Iterator[None]:
        """Steps get the node's line, and so do errors."""
        writer, outer = self.writer, self.writer.line
        writer.line = f"{self.source.file}:{node.lineno}"
        writer.places.append(node)
        try:
            yield
        except (Refusal, ModelError, TypeError, OverflowError) as error:
            raise UnsupportedError(f"{error}.\n{self.source.quote(node)}") from None
        finally:
            writer.places.pop()
            writer.line = outer

    def value(self, node: ast.expr) -> Any:
        with self.at(node):
            return self._value(node)

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                found = self.names[name] if name in self.names else self.source.captured(name)
                if isinstance(found, Conflict):
                    raise Refusal(f"'{name}' {found.reason}")
                return found
            case ast.Tuple(parts):
                return tuple(self._values(parts))
            case ast.Attribute(owner, name):
                return _attribute(self.value(owner), name)
            case ast.Subscript(container, key):
                return subscript(self.value(container), self.key(key))
            case ast.UnaryOp(op, operand):
                return self.operate(op, self.value(operand))
            case ast.BinOp(left, op, right):
                return self.operate(op, self.value(left), self.value(right))
            case ast.BoolOp(op, operands):
                return self._short_circuit(op, operands, self.value)
            case ast.Compare(left, comparisons, others):
                return self._chain(self.value(left), comparisons, others)
            case ast.IfExp(test, a, b):
                return self._pick(
                    self.condition(test), lambda: self.value(a), lambda: self.value(b)
                )
            case ast.Call(function, arguments, keywords) if all(x.arg for x in keywords):
                callee, values = self.value(function), self._values(arguments)
                return self._call(
                    callee, values, {x.arg or "": self.value(x.value) for x in keywords}
                )
        raise unsupported(node)

    def _values(self, nodes: Sequence[ast.expr]) -> list[Any]:
        values = []
        for node in nodes:
            is_spread = isinstance(node, ast.Starred)
            values += unpacked(self.value(node.value)) if is_spread else [self.value(node)]  # type: ignore[attr-defined]
        return values

    def key(self, node: ast.expr) -> Any:
        match node:
            case ast.Tuple(parts) if not any(isinstance(x, ast.Starred) for x in parts):
                return tuple(map(self.key, parts))
            case ast.Slice(start, stop, step):
                return slice(*(x and self.value(x) for x in (start, stop, step)))
            case ast.UnaryOp(ast.USub(), ast.Constant(int(distance))) if distance:
                return FromEnd(-distance)
        return self.value(node)

    def operate(self, op: ast.AST, *operands: Any) -> Any:
        if type(op) not in OPERATORS:
            raise unsupported(op)
        return OPERATORS[type(op)](*operands)

    def condition(self, node: ast.expr) -> Scalar | bool:
        with self.at(node):
            if isinstance(node, ast.BoolOp):
                return truth(self._short_circuit(node.op, node.values, self.condition))
            return truth(self._value(node))

    def _short_circuit(
        self, op: ast.boolop, operands: Sequence[ast.expr], read: Callable[[ast.expr], Any]
    ) -> Any:
        first = read(operands[0])
        if len(operands) == 1:
            return first
        goes_on = truth(first) if isinstance(op, ast.And) else negation(first)
        return self._pick(
            goes_on, lambda: self._short_circuit(op, operands[1:], read), lambda: first
        )

    def _chain(
        self, left: Any, comparisons: Sequence[ast.cmpop], others: Sequence[ast.expr]
    ) -> Any:
        right = self.value(others[0])
        holds = self.operate(comparisons[0], left, right)
        if len(others) == 1:
            return holds
        return self._pick(
            truth(holds), lambda: self._chain(right, comparisons[1:], others[1:]), lambda: False
        )

    def _pick(
        self, condition: Scalar | bool, then: Callable[[], Any], other: Callable[[], Any]
    ) -> Any:
        if isinstance(result := self.branch(condition, then, other), Conflict):
            raise Refusal(f"this {result.reason}")
        return result

    def branch(
        self, condition: Scalar | bool, then: Callable[[], Any], other: Callable[[], Any]
    ) -> Any:
        """Translate each side that may run, and join their variables and their values."""
        if not isinstance(condition, Scalar):
            return then() if condition else other()
        before = self.names

        def side(write: Callable[[], Any], is_taken: Any) -> Names:
            start = _shielded(before, is_taken) if self.writer.group is None else before
            self.names = dict(start)
            value = write()
            changes = {n: x for n, x in self.names.items() if x is not start.get(n, UNSET)}
            return before | changes | {VALUE: value}

        self.names = self.writer.branch(
            condition, lambda: side(then, condition), lambda: side(other, negation(condition))
        )
        return self.names.pop(VALUE)

    def _call(self, callee: Any, arguments: list[Any], keywords: Names) -> Any:
        if callable(callee) and callee.__hash__ and (callee in LIBRARY or callee in INTRINSICS):
            try:
                return LIBRARY.get(callee, callee)(*arguments, **keywords)
            except TypeError:
                raise Refusal(f"{describe(callee)} can't take these arguments here") from None
        if isinstance(callee, np.dtype) or (
            isinstance(callee, type) and issubclass(callee, np.generic)
        ):
            if len(arguments) != 1 or keywords:
                raise Refusal("a dtype converts one number")
            return convert(arguments[0], element_dtype(callee))
        if isinstance(source := getattr(callee, "_inlined", None), Source):
            return self.inline(source, arguments, keywords)
        if isinstance(callee, FunctionType) and not _is_from_a_library(callee):
            return self.inline(Source(callee), arguments, keywords)
        raise Refusal(f"{describe(callee)} can't be called in a kernel")


def _is_from_a_library(function: FunctionType) -> bool:
    package = (inspect.unwrap(function).__module__ or "").partition(".")[0]
    return package in (*sys.stdlib_module_names, "numpy", "tensorkiln") and package != "__main__"


def _attribute(owner: Any, name: str) -> Any:
    if isinstance(owner, View) and name not in ARRAY_ATTRIBUTES:
        raise Refusal(f"an array has no '{name}' in a kernel, only {', '.join(ARRAY_ATTRIBUTES)}")
    if isinstance(owner, Scalar) and name == "dtype":
        return owner.node.dtype
    if isinstance(owner, Scalar) or not hasattr(owner, name):
        raise Refusal(f"{describe(owner)} has no attribute '{name}'")
    return getattr(owner, name)


def _shielded(names: Names, is_taken: Scalar) -> Names:
    """The same values, whose gradients only come from where a side is taken.

    Both sides are computed, and `sqrt(x) if x > 0 else 0` would otherwise give 0 times NaN.
    """

    def shield(x: Any) -> Any:
        if not (isinstance(x, Scalar) and dtypes.is_float(x.node.dtype)):
            return x
        return Scalar(ops.where(is_taken.node, x.node, ops.detach(x.node)), x.is_weak)

    return {name: shield(value) for name, value in names.items()}
