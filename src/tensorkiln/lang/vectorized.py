"""The decorator for functions of scalars, and their calls on arrays, tensors and operands."""

import inspect
from collections.abc import Callable, Hashable, Mapping
from functools import update_wrapper
from typing import Any

import numpy as np

from tensorkiln import api, dtypes, ops
from tensorkiln.errors import InputError
from tensorkiln.graph import Graph, Node, requirements_of, topological
from tensorkiln.lang import launching, tracing
from tensorkiln.lang.numbers import Kind, Known
from tensorkiln.lang.source import Source
from tensorkiln.lang.specializing import ArrayType, Constant, is_constant, type_of
from tensorkiln.lang.vectorizing import Formula
from tensorkiln.runtime.gpu.arguments import common_device
from tensorkiln.signature import Port
from tensorkiln.symbolic import Expr, Symbol
from tensorkiln.tensor.core import Core
from tensorkiln.tensor.variables import Variable


class Vectorized:
    """A function of scalars that applies to each element. Its arguments broadcast."""

    def __init__(self, function: Any) -> None:
        self._inlined, self._signature = Source(function), inspect.signature(function)
        for parameter in self._signature.parameters.values():
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise TypeError(f"vectorize needs a name for each parameter, unlike {parameter}.")
        self._formulas: dict[Hashable, Formula] = {}
        self._executables: dict[Hashable, api.Executable] = {}
        update_wrapper(self, function)

    def __call__(self, *arguments: Any, target: str | None = None, **keywords: Any) -> Any:
        """Tensors give a Tensor. Arrays give an array, made on the `target` or where they are."""
        bound = self._signature.bind(*arguments, **keywords)
        bound.apply_defaults()
        given = dict(bound.arguments)
        is_lazy = any(isinstance(x, Core | tracing.Operand) for x in given.values())
        if is_lazy and target is not None:
            raise InputError("Inside a graph, a vectorized function runs on that graph's target.")
        given = {name: _as_operand(name, value) for name, value in given.items()}
        formula = self._formula({name: _type_of(name, x) for name, x in given.items()})
        operands = {name: x for name, x in given.items() if not is_constant(x)}
        results: list[Any]
        if tensor := next((type(x) for x in operands.values() if isinstance(x, Core)), None):
            tensors = [
                x if isinstance(x, Core) else _as_tensor(tensor, x) for x in operands.values()
            ]
            results = tensor._apply_many(formula, *tensors)
        elif is_lazy:
            results = list(map(tracing.Operand, formula(*map(tracing.node_of, operands.values()))))
        else:
            results = self._run(formula, operands, target)
        return tuple(results) if formula.gives_tuple else results[0]

    def __repr__(self) -> str:
        return f"<tensorkiln.lang.Vectorized {self._inlined.name}{self._signature}>"

    def _formula(self, types: Mapping[str, Kind | Constant]) -> Formula:
        if (key := tuple(types.values())) not in self._formulas:
            self._formulas[key] = Formula(self._inlined, types)
        return self._formulas[key]

    def _run(self, formula: Formula, operands: Mapping[str, Any], target: str | None) -> list[Any]:
        """The code serves all shapes that broadcast in the same way."""
        arrays = {
            n: np.asarray(launching.as_argument(n, x)) if isinstance(x, Known | Variable) else x
            for n, x in operands.items()
        }
        try:
            np.broadcast_shapes(*(x.shape for x in arrays.values()))
        except ValueError:
            shapes = " and ".join(f"'{name}' of shape {x.shape}" for name, x in arrays.items())
            raise InputError(f"{shapes} can't be broadcast together.") from None
        resident = common_device(arrays.items())
        target = target or (resident.properties.kind if resident else "cpu")
        ports = tuple(
            Port(
                name,
                x.dtype.newbyteorder("="),
                tuple(
                    1 if n == 1 else Symbol(f"axis{i}")
                    for i, n in enumerate(x.shape, -len(x.shape))
                ),
            )
            for name, x in arrays.items()
        )
        if (key := (formula, ports, target)) not in self._executables:
            self._executables[key] = api.compile(_program(formula, ports), target=target)
        outputs = self._executables[key].run(arrays)
        return [x[()] if isinstance(x, np.ndarray) and not x.ndim else x for x in outputs]


def _as_operand(name: str, value: Any) -> Any:
    if isinstance(value, Core | tracing.Operand | Expr | Variable):
        return value
    return launching.as_argument(name, np.asarray(value) if isinstance(value, list) else value)


def _as_tensor(tensor: type[Core], value: Any) -> Core:
    if isinstance(value, Variable):
        return tensor(value, dtypes.int64)
    return tensor(np.asarray(value), requires_grad=False)


def _type_of(name: str, value: Any) -> Kind | Constant:
    type = type_of(name, 0 if isinstance(value, Expr | Variable) else value)
    if isinstance(type, ArrayType) or isinstance(value, np.generic):
        return Kind(value.dtype.newbyteorder("="), False)
    return type


def _program(formula: Formula, ports: tuple[Port, ...]) -> api.Program:
    results: list[Node] = formula(*(ops.graph_input(x.name, x.dtype, x.shape) for x in ports))
    outputs = {f"result {number}": x for number, x in enumerate(results)}
    return api.Program(Graph(ports, outputs, requirements_of(topological(results))))


def vectorize(function: Callable[..., Any]) -> Vectorized:
    """Make an elementwise operator of a function of scalars."""
    return Vectorized(function)
