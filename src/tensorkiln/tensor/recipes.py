"""A recipe is the small graph behind one tensor operation. Equal ones are one object.

That makes it cheap to recognise a computation that has been compiled before.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple, cast
from weakref import WeakValueDictionary

import numpy as np

from tensorkiln import ops
from tensorkiln.errors import ModelError
from tensorkiln.graph import (
    Graph,
    Measured,
    Node,
    Op,
    Type,
    attribute_key,
    definitions_behind,
    map_dims,
    next_serial,
    topological,
)
from tensorkiln.symbolic import Atom, Condition, Dim, Expr, substitute, symbols_of
from tensorkiln.tensor import modes, sizes
from tensorkiln.tensor.errors import ArgumentError
from tensorkiln.tensor.sizes import KnownSize

MAX_PATTERNS = 4096

Renaming = Mapping[Atom, Dim]


@dataclass(frozen=True, eq=False)
class Recipe:
    """`ports` stand for the operands, and `sizes` for whichever known sizes it is used with."""

    ports: tuple[Node, ...]
    nodes: tuple[Node, ...]
    results: tuple[Node, ...]
    sizes: tuple[KnownSize, ...]

    def expand(self, operands: Sequence[Node], given: Sequence[Dim]) -> list[Node]:
        new = dict(zip(self.ports, operands, strict=True))
        splice(self.nodes, new, dict(zip(self.sizes, given, strict=True)))
        return [new[result] for result in self.results]


class BoundRecipe(NamedTuple):
    """A recipe, and how it is used this time. `used` says which operands it has ports for."""

    recipe: Recipe
    used: list[int]
    sizes: tuple[KnownSize, ...]
    types: list[Type]
    defines_sizes: bool


_recipes: WeakValueDictionary[Hashable, Recipe] = WeakValueDictionary()


def write_recipe(
    function: Callable[..., Sequence[Node]], types: Sequence[Type], *, keep_first: bool = False
) -> BoundRecipe:
    """Call the function on placeholders. Operands that it ignores are dropped."""
    start = next_serial()
    ports = [Node(ops.INPUT, (), {}, dtype, shape) for dtype, shape in types]
    try:
        with modes.setting(modes.describing, modes.recording.get()):
            results = tuple(function(*ports))
    except ModelError as error:
        raise ArgumentError(str(error)) from None
    roots = [*ports[:keep_first], *results]
    nodes = topological(roots)
    key, known, is_measured = _describe(nodes, results)
    definitions = definitions_behind(results, since=start) if is_measured else []
    if definitions:
        nodes = topological([*definitions, *roots])
        key, known, _ = _describe(nodes, results)
    if known:
        sizes.check(need for node in nodes for need in node.requires)
    used = [node for node in nodes if node.op is ops.INPUT]
    recipe = _recipes.get(key)
    if recipe is None:
        inner = tuple(node for node in nodes if node.op is not ops.INPUT)
        recipe = _recipes[key] = Recipe(tuple(used), inner, results, known)
    types = [node.type for node in results]
    return BoundRecipe(recipe, list(map(ports.index, used)), known, types, bool(definitions))


class Pattern(NamedTuple):
    """Functions with equal keys build the same nodes from the same types, but for their offsets.

    With `shares_sizes`, uses also share the symbols of sizes that come from data, so no two of them
    may be in one graph.
    """

    key: Hashable
    offsets: Sequence[KnownSize] = ()
    shares_sizes: bool = False


def pattern_of(function: Callable[..., Any]) -> Pattern | None:
    """A pure function is known by its code and what it closes over, if all of that is plain."""
    try:
        return Pattern(_identity(function))
    except _Opaque:
        return None


class _Opaque(Exception):
    pass


_PLAIN = frozenset([int, str, bool, type(None), range, Op])


def _identity(thing: Any) -> Hashable:
    kind = type(thing)
    if kind is FunctionType:
        if thing.__closure__ is None and thing.__defaults__ is None:
            return thing.__code__, id(thing.__globals__)
        try:
            cells = [cell.cell_contents for cell in thing.__closure__ or ()]
        except ValueError:  # a cell is empty
            raise _Opaque from None
        return thing.__code__, *map(_identity, (*cells, *(thing.__defaults__ or ())))
    if kind in _PLAIN or isinstance(thing, np.dtype | Expr):
        return cast(Hashable, (kind, thing))
    if kind is float:
        return str(thing.hex())
    if kind is tuple or kind is list:
        return kind, *map(_identity, thing)
    if kind is partial:
        return _identity((thing.func, thing.args, list(thing.keywords.items())))
    raise _Opaque


written_recipes: dict[Hashable, tuple[BoundRecipe, Sequence[KnownSize]]] = {}


def recall_recipe(
    pattern: Pattern, types: Sequence[Type], write: Callable[[], BoundRecipe]
) -> BoundRecipe:
    """Building nodes costs more than running most small operations, so the usual ones skip it."""
    key = pattern.key, *types
    if (found := written_recipes.get(key)) is None:
        if len(written_recipes) >= MAX_PATTERNS:
            written_recipes.clear()
        found = write(), pattern.offsets
        if pattern.shares_sizes or not found[0].defines_sizes:
            written_recipes[key] = found
    written, offsets = found
    if not offsets:
        return written
    now = dict(zip(offsets, pattern.offsets, strict=True))
    return written._replace(sizes=tuple([now.get(size, size) for size in written.sizes]))


def _describe(
    nodes: Sequence[Node], results: Sequence[Node]
) -> tuple[Hashable, tuple[KnownSize, ...], bool]:
    """A key that the values of known sizes don't affect, those sizes, and if any is measured."""
    names: dict[Atom, Dim] = {}
    is_measured = False

    def anonymous(size: Expr) -> Dim:
        nonlocal is_measured
        for symbol in sorted(symbols_of(size), key=str):
            is_measured = is_measured or isinstance(symbol, Measured)
            if isinstance(symbol, KnownSize) and symbol not in names:
                names[symbol] = sizes.numbered(len(names), *symbol.bounds)
        return names[size] if size in names else substitute(size, names)  # type: ignore[index]

    numbers = {node: number for number, node in enumerate(nodes)}
    key = [
        (node.op, attribute_key(map_dims(node.attrs, anonymous)), *map(numbers.get, node.inputs))
        if node.op is not ops.INPUT
        else (node.dtype, map_dims(node.shape, anonymous))
        for node in nodes
    ]
    known = tuple(symbol for symbol in names if isinstance(symbol, KnownSize))
    return (*key, *map(numbers.get, results)), known, is_measured


def splice(nodes: Iterable[Node], new: dict[Node, Node], renaming: Renaming) -> None:
    """Add to `new` a copy of each node, built on the copies of its operands, with other sizes."""
    for node in nodes:
        if node not in new:
            attrs = _renamed_attributes(node.attrs, renaming) if renaming else node.attrs
            copy = new[node] = node.op(*(new[operand] for operand in node.inputs), **attrs)
            copy.origins = node.origins
            if copy.defines:
                Measured.define(copy)


def renamed(value: Any, renaming: Renaming) -> Any:
    return map_dims(value, lambda size: substitute(size, renaming))


def renamed_conditions(needs: Iterable[Condition], renaming: Renaming) -> tuple[Condition, ...]:
    return tuple(
        replace(need, left=renamed(need.left, renaming), right=renamed(need.right, renaming))
        for need in needs
    )


def _renamed_attributes(attrs: Mapping[str, Any], renaming: Renaming) -> dict[str, Any]:
    return {
        name: _renamed_body(x, renaming) if isinstance(x, Graph) else renamed(x, renaming)
        for name, x in attrs.items()
    }


def _renamed_body(body: Graph, renaming: Renaming) -> Graph:
    new: dict[Node, Node] = {}
    splice(body.nodes, new, renaming)
    return replace(
        body.with_nodes(new),
        inputs=tuple(replace(port, shape=renamed(port.shape, renaming)) for port in body.inputs),
        requirements=renamed_conditions(body.requirements, renaming),
    )
