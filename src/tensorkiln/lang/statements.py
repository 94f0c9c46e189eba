"""Translates a function's statements. A call is replaced by the body of what it calls.

The result has no jumps. `continue`, `break` and `return` set a hidden variable instead, and what
follows them runs only while that says to go on. The kernel's own `return` is a step as well, for
the sake of its barriers.
"""

import ast
import inspect
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any

from tensorkiln.errors import UnsupportedError
from tensorkiln.lang import numbers
from tensorkiln.lang.arrays import View
from tensorkiln.lang.expressions import Expressions, unsupported
from tensorkiln.lang.numbers import Scalar, describe, equal
from tensorkiln.lang.sequences import Items, items_of, unpacked
from tensorkiln.lang.source import Refusal, Source
from tensorkiln.lang.writer import Conflict, Names, Writer

EXIT, RESULT = "<exit>", "<result>"  # no variable can have these names

# A loop of a constant length is unrolled if that gives no more statements than this. It lets small
# local arrays live in registers, and a vectorized function fuse.
MAX_UNROLLED = 192
MAX_NESTED_CALLS = 16


class Exit(IntEnum):
    NONE = 0
    CONTINUE = 1
    BREAK = 2
    RETURN = 3


def translate(source: Source, writer: Writer, names: Names, depth: int = 0) -> Any:
    """Write the function's steps for these arguments, and give its result."""
    function = Statements(source, writer, names | {EXIT: Exit.NONE}, depth)
    function.block(source.body)
    if not _never_ends(source.body):
        function.unless_exited(lambda: function.names.update({RESULT: None}))
    return function.names.get(RESULT)


class Statements(Expressions):
    def __init__(self, source: Source, writer: Writer, names: Names, depth: int) -> None:
        super().__init__(source, writer, names)
        self._depth = depth

    def inline(self, source: Source, arguments: Sequence[Any], keywords: Names) -> Any:
        if self._depth >= MAX_NESTED_CALLS:
            raise Refusal(f"{source.name} can't be recursive, unless constants end that soon")
        bound = inspect.signature(source.function).bind(*arguments, **keywords)
        bound.apply_defaults()
        try:
            result = translate(source, self.writer, dict(bound.arguments), self._depth + 1)
        except UnsupportedError as error:
            call = self.source.quote(self.writer.places[-1])
            raise UnsupportedError(
                f"{error}\n{call}" if call not in str(error) else error
            ) from None
        if isinstance(result, Conflict):
            raise Refusal(f"the result of {source.name} {result.reason}")
        return result

    def block(self, statements: Sequence[ast.stmt]) -> None:
        for position, statement in enumerate(statements):
            rest = statements[position + 1 :]
            if isinstance(statement, ast.If) and _never_ends(statement.body):
                with self.at(statement):
                    return self._if(statement.test, statement.body, [*statement.orelse, *rest])
            self.writer.work += 1
            with self.at(statement):
                self._statement(statement)
            if self.names[EXIT] is not Exit.NONE and rest:
                return self.unless_exited(lambda: self.block(rest))  # noqa: B023
        return None

    def unless_exited(self, write: Callable[[], None]) -> None:
        def go_on() -> None:
            self.names[EXIT] = Exit.NONE
            write()

        self.branch(equal(self.names[EXIT], Exit.NONE), go_on, lambda: None)

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Assign(targets, value):
                result = self.value(value)
                for target in targets:
                    self._assign(target, result)
            case ast.AnnAssign(target, _, value):
                if value:
                    self._assign(target, self.value(value))
            case ast.AugAssign(ast.Subscript(container, key), op, value):
                element = self._array(container).at(self.key(key))
                element.write(self.operate(op, element.read(()), self.value(value)))
            case ast.AugAssign(target, op, value):
                self._assign(target, self.operate(op, self.value(target), self.value(value)))
            case ast.Expr(value):
                self.value(value)
            case ast.If(test, body, otherwise):
                self._if(test, body, otherwise)
            case ast.While(test, body):
                self._repeat(node, lambda: self.condition(test), lambda: self.block(body))
                self._after_loop(node)
            case ast.For(_, sequence):
                self._for(node, items_of(self.value(sequence)))
                self._after_loop(node)
            case ast.Continue():
                self.names[EXIT] = Exit.CONTINUE
            case ast.Break():
                self.names[EXIT] = Exit.BREAK
            case ast.Return(value):
                result = value and self.value(value)
                if self._depth == 0 and self.writer.group:
                    if result is not None:
                        raise Refusal("a kernel can't return a value. Write it into an array")
                    self.writer.emit("return")
                self.names |= {RESULT: result, EXIT: Exit.RETURN}
            case ast.Assert(test):
                if (holds := self.condition(test)) is not True:
                    raise Refusal("only constants can be asserted" if holds else "this is false")
            case ast.Pass():
                pass
            case _:
                raise unsupported(node)

    def _array(self, node: ast.expr) -> View:
        if not isinstance(array := self.value(node), View):
            raise Refusal(f"{describe(array)} can't be written. Use an argument or lang.local")
        return array

    def _assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(name):
                self.names[name] = value
            case ast.Subscript(container, key):
                self._array(container).at(self.key(key)).write(value)
            case ast.Tuple(parts) | ast.List(parts):
                if len(values := unpacked(value)) != len(parts):
                    raise Refusal(f"{len(values)} values can't be unpacked into {len(parts)}")
                for part, each in zip(parts, values, strict=True):
                    self._assign(part, each)
            case _:
                raise Refusal("only variables and the elements of arrays can be assigned")

    def _if(self, test: ast.expr, body: Sequence[ast.stmt], otherwise: Sequence[ast.stmt]) -> None:
        self.branch(self.condition(test), lambda: self.block(body), lambda: self.block(otherwise))

    def _for(self, node: ast.For, items: Items) -> None:
        def trip(number: object) -> None:
            self._assign(node.target, items.item(number))
            self.block(node.body)

        if not isinstance(items.count, Scalar) and self._unroll(node, items, trip):
            return
        if items.must_unroll:
            raise Refusal("a tuple can't be zipped with what has a run-time length")
        counter = f"<trips at {node.lineno}:{node.col_offset}>"

        def counted_trip() -> None:
            number = self.names[counter]
            self.names[counter] = numbers.add(number, 1)
            trip(number)

        self.names[counter] = 0
        self._repeat(node, lambda: items.has(self.names[counter]), counted_trip)
        del self.names[counter]

    def _unroll(self, node: ast.For, items: Items, trip: Callable[[object], None]) -> bool:
        """Gives up, and leaves no trace, as soon as the code looks to become too long."""
        writer = self.writer
        names, length, work = dict(self.names), len(writer.steps), writer.work
        for number in range(items.count):
            self.unless_exited(lambda: trip(number))  # noqa: B023
            self._end_trip(node)
            expected = (writer.work - work) * items.count / (number + 1)
            if expected > MAX_UNROLLED and items.count > 1 and not items.must_unroll:
                self.names, writer.work = names, work
                del writer.steps[length:]
                return False
        return True

    def _repeat(
        self, node: ast.For | ast.While, test: Callable[[], Any], body: Callable[[], None]
    ) -> None:
        flag = f"<goes on at {node.lineno}:{node.col_offset}>"

        def trip(names: Names) -> Names:
            self.names = names | {EXIT: Exit.NONE}
            body()
            self._end_trip(node)
            goes_on = self.branch(equal(self.names[EXIT], Exit.NONE), test, lambda: False)
            return self.names | {flag: goes_on}

        if (starts := test()) is not False:
            self.names = self.writer.loop(self.names | {flag: starts}, flag, trip)
            del self.names[flag]

    def _end_trip(self, loop: ast.For | ast.While) -> None:
        if not _has(loop.body, ast.Break, ast.Return):
            self.names[EXIT] = Exit.NONE
        elif _has(loop.body, ast.Continue):
            self._forget(Exit.CONTINUE)

    def _after_loop(self, loop: ast.For | ast.While) -> None:
        was_finished = equal(self.names[EXIT], Exit.NONE)
        if _has(loop.body, ast.Return):
            self._forget(Exit.BREAK)
        else:
            self.names[EXIT] = Exit.NONE
        if loop.orelse:
            self.branch(was_finished, lambda: self.block(loop.orelse), lambda: None)

    def _forget(self, kind: Exit) -> None:
        self.names[EXIT] = numbers.choose(
            equal(self.names[EXIT], kind), Exit.NONE, self.names[EXIT]
        )


def _has(statements: Sequence[ast.stmt], *kinds: type[ast.stmt]) -> bool:
    """Whether there is such a way out. An inner loop's `break` and `continue` are its own."""
    for node in statements:
        if isinstance(node, kinds):
            return True
        if isinstance(node, ast.If | ast.For | ast.While):
            inner = kinds if isinstance(node, ast.If) else {ast.Return}.intersection(kinds)
            if _has(node.body, *inner) or _has(node.orelse, *kinds):
                return True
    return False


def _never_ends(statements: Sequence[ast.stmt]) -> bool:
    """Whether every path leaves before the end of the block."""
    match statements[-1:]:
        case [ast.Return() | ast.Break() | ast.Continue()]:
            return True
        case [ast.If(_, body, otherwise)]:
            return _never_ends(body) and _never_ends(otherwise)
        case [ast.While(ast.Constant(True), body)]:
            return not _has(body, ast.Break)
    return False
