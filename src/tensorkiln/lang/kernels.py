"""The decorators for kernels, and for the functions that they call."""

import inspect
from collections.abc import Callable, Hashable, Mapping
from functools import partial, update_wrapper
from typing import Any, TypeVar

from tensorkiln.errors import InputError
from tensorkiln.graph.procedures import Procedure
from tensorkiln.lang import launching, tracing
from tensorkiln.lang.compiled import CompiledKernel
from tensorkiln.lang.source import Source
from tensorkiln.lang.specializing import (
    ArgumentType,
    Constant,
    Triple,
    group_sizes,
    specialize,
    three_sizes,
    type_of,
)
from tensorkiln.lang.statements import translate
from tensorkiln.ops.procedure_rules import WAVE
from tensorkiln.targets import Target

Function = TypeVar("Function", bound=Callable[..., Any])


class Kernel:
    """A function that every thread of a grid runs: `kernel[grid, group](*arguments)`.

    It is compiled for each new target, size of group, and dtype or rank of an argument.
    """

    def __init__(self, function: Any) -> None:
        self._source, self._signature = Source(function), inspect.signature(function)
        for parameter in self._signature.parameters.values():
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise TypeError(f"A kernel must name each of its parameters, unlike {parameter}.")
        self._procedures: dict[Hashable, Procedure] = {}
        self._compiled: dict[Hashable, CompiledKernel] = {}
        update_wrapper(self, function)

    def __getitem__(self, sizes: tuple[Any, Any]) -> Callable[..., None]:
        """A launch of a grid of groups. Each size is a count, or a tuple of up to three."""
        if not (isinstance(sizes, tuple) and len(sizes) == 2):
            raise self._usage()
        return partial(self._launch, sizes[0], group_sizes(sizes[1]))

    def __call__(self, *_: Any, **__: Any) -> None:
        raise self._usage()

    def compile(
        self, *arguments: Any, group: int | tuple[int, ...], target: str = "cpu", **keywords: Any
    ) -> CompiledKernel:
        """The code for arguments like these. Of an array, only its dtype and its rank count."""
        given = {n: launching.as_argument(n, x) for n, x in self._bind(arguments, keywords).items()}
        types = {name: type_of(name, value) for name, value in given.items()}
        return self._code(types, group_sizes(group), launching.target_named(target))

    def __repr__(self) -> str:
        return f"<tensorkiln.lang.Kernel {self._source.name}{self._signature}>"

    def _usage(self) -> TypeError:
        return TypeError(f"Launch a kernel as {self._source.name}[groups, threads_in_each](...).")

    def _bind(self, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> dict[str, Any]:
        try:
            bound = self._signature.bind(*arguments, **keywords)
        except TypeError as error:
            raise TypeError(f"{self._source.name}{self._signature}: {error}") from None
        bound.apply_defaults()
        return dict(bound.arguments)

    def _procedure(self, types: Mapping[str, ArgumentType], group: Triple, wave: int) -> Procedure:
        if (key := (*types.values(), group, wave)) not in self._procedures:
            write = partial(translate, self._source)
            self._procedures[key] = specialize(self._source.name, types, group, wave, write)
        return self._procedures[key]

    def _code(
        self, types: Mapping[str, ArgumentType], group: Triple, target: Target
    ) -> CompiledKernel:
        if (key := (*types.values(), group, target)) not in self._compiled:
            procedure = self._procedure(types, group, target.wave or WAVE)
            names = [name for name, type in types.items() if not isinstance(type, Constant)]
            self._compiled[key] = CompiledKernel(procedure, names, target)
        return self._compiled[key]

    def _launch(
        self, grid: Any, group: Triple, /, *arguments: Any, target: str | None = None, **named: Any
    ) -> None:
        given = self._bind(arguments, named)
        if tracing.is_traced(given.values()):
            if target is not None:
                raise InputError("Inside a graph, a kernel runs on that graph's target.")
            return tracing.launch(partial(self._procedure, group=group, wave=WAVE), grid, given)
        given = {name: launching.as_argument(name, value) for name, value in given.items()}
        types = {name: type_of(name, value) for name, value in given.items()}
        described, device = launching.find_place(target, given)
        passed = {name: x for name, x in given.items() if not isinstance(types[name], Constant)}
        compiled = self._code(types, group, described)
        return launching.launch(compiled, device, three_sizes(grid, "grid"), passed)


def kernel(function: Callable[..., None]) -> Kernel:
    """Make a kernel of a function that is written for one thread."""
    return Kernel(function)


def device(function: Function) -> Function:
    """Mark a function for kernels to call. Python can still call it too.

    The mark is optional. It only reads the source now, in case the file changes later.
    """
    function._inlined = Source(function)  # type: ignore[attr-defined, arg-type]
    return function
