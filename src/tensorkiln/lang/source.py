"""Finds a function's syntax tree and the names around it, and points at its lines."""

import ast
import builtins
import inspect
import linecache
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from types import CodeType, FunctionType
from typing import Any

from tensorkiln.errors import UnsupportedError


class Refusal(Exception):
    """Says what can't be compiled. Whoever knows the line makes an `UnsupportedError` of it."""


class FunctionSource:
    """A function's text. It is read at once, in case the file changes before the first launch."""

    def __init__(self, function: FunctionType) -> None:
        if not isinstance(function, FunctionType):
            raise TypeError(f"Only a Python function can be compiled, not {function!r}.")
        self.function, self.file = function, function.__code__.co_filename
        self.name = function.__name__.strip("<>")
        linecache.checkcache(self.file)
        self._lines = linecache.getlines(self.file, function.__globals__)

    @cached_property
    def body(self) -> list[ast.stmt]:
        code = self.function.__code__
        found = [x for x in _definitions("".join(self._lines)) if _is_source_of(x, code)]
        if not found:
            raise UnsupportedError(
                f"The source of {self.name} can't be found in {self.file}.\n"
                "  Define it in a file or a notebook."
            )
        tree = found[-1]
        if isinstance(tree, ast.Lambda):
            return [ast.copy_location(ast.Return(tree.body), tree.body)]
        return tree.body

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @cached_property
    def _positional(self) -> list[str]:
        parameters = self.signature.parameters.values()
        return [x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD]

    def refuse_variadics(self, rule: str) -> None:
        for parameter in self.signature.parameters.values():
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise TypeError(f"{rule}, unlike {parameter}.")

    def bind(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
        """Each parameter's value in a call."""
        if not keywords and len(arguments) == len(self._positional) == len(
            self.signature.parameters
        ):
            return dict(zip(self._positional, arguments, strict=True))
        bound = self.signature.bind(*arguments, **keywords)
        bound.apply_defaults()
        return dict(bound.arguments)

    def captured(self, name: str) -> object:
        """What a name means that the function hasn't assigned."""
        code = self.function.__code__
        if name in code.co_varnames:
            raise Refusal(f"'{name}' has no value yet")
        cells = dict(zip(code.co_freevars, self.function.__closure__ or (), strict=True))
        if name in cells:
            try:
                return cells[name].cell_contents
            except ValueError:
                raise Refusal(f"'{name}' has no value yet") from None
        for names in (self.function.__globals__, vars(builtins)):
            if name in names:
                return names[name]
        raise Refusal(f"'{name}' is not defined")

    def quote(self, node: ast.stmt | ast.expr) -> str:
        """The node's line with carets under it, as in a traceback."""
        line = self._lines[node.lineno - 1].rstrip()
        end = node.end_col_offset if node.end_lineno == node.lineno else None
        before, marked = (line.encode()[:n].decode().lstrip() for n in (node.col_offset, end))
        carets = " " * len(before) + "^" * (len(marked) - len(before))
        return f"  {self.file}:{node.lineno}, in {self.name}\n    {line.lstrip()}\n    {carets}"


def assigned_name(path: Sequence[Any]) -> str:
    """The variable, if any, that gets the last node's value. Each node is inside the one before."""
    match path[-3:]:
        case [*_, ast.Assign([ast.Name(name), *_]), _]:
            return name
        case [ast.Assign([ast.Tuple(targets)]), ast.Tuple(values), node]:
            return getattr(dict(zip(values, targets, strict=False)).get(node), "id", "")
    return ""


@lru_cache(maxsize=16)
def _definitions(text: str) -> list[ast.FunctionDef | ast.Lambda]:
    """The functions and lambdas of a file, outer ones first."""
    try:
        tree = ast.parse(text)
    except SyntaxError:
        return []
    return [x for x in ast.walk(tree) if isinstance(x, ast.FunctionDef | ast.Lambda)]


def _is_source_of(tree: ast.FunctionDef | ast.Lambda, code: CodeType) -> bool:
    if isinstance(tree, ast.FunctionDef):
        first = min([tree.lineno, *(x.lineno for x in tree.decorator_list)])
        return (tree.name, first) == (code.co_name, code.co_firstlineno)
    if (code.co_name, code.co_firstlineno) != ("<lambda>", tree.lineno):
        return False
    # A line may have several lambdas. Instructions that come from no text have empty spans.
    spans = [(line, start) for line, _, start, end in code.co_positions() if line and end]
    first_place, last_place = (tree.lineno, tree.col_offset), (tree.end_lineno, tree.end_col_offset)
    return all(first_place <= span <= last_place for span in spans)
