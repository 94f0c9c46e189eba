"""Finds code for a graph. One that comes again with other sizes is compiled with symbols for them.

A graph is taken apart into its *skeleton* and its sizes. From graphs with one skeleton, a *general*
one is guessed, in which each size that differed is a symbol or a formula. It serves another graph
only if its formulas give exactly that one's sizes, so a bad guess costs a compile and no more.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import numpy as np

from tensorkiln import ops
from tensorkiln.api.compilation import thread_count
from tensorkiln.collector import without_collections
from tensorkiln.dtypes import Array, bool_
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.graph import Graph, Measured, Node, attribute_key, map_dims, symbols_in
from tensorkiln.graph.node import SMALL_CONSTANT_BYTES
from tensorkiln.runtime.engine import BaseEngine, Engine
from tensorkiln.runtime.gpu.discovery import open_device, target_for
from tensorkiln.runtime.gpu.engine import GpuEngine
from tensorkiln.signature import Port
from tensorkiln.symbolic import Atom, Condition, Dim, Expr, Symbol, evaluate, substitute, symbols_of
from tensorkiln.tensor import sizes
from tensorkiln.tensor.placement import Gpu
from tensorkiln.tensor.recipes import renamed

MAX_SKELETONS = 512
MAX_KEPT = 4  # of each skeleton's exact graphs, and of its general ones
MAX_SYMBOLS = 8  # graphs that differ in more than this are alike only by chance

# The attributes that may be symbolic. Any other number is part of the skeleton.
SIZES = {
    ops.RESHAPE: ("shape",),
    ops.BROADCAST: ("shape",),
    ops.IOTA: ("shape",),
    ops.SLICE: ("starts", "shape"),
    ops.PAD: ("pads",),
    ops.ARGSORT: ("count",),
    ops.LAUNCH: ("grid", "shapes"),
}

Samples = tuple[int, ...]  # one size, in each of several graphs


class Code(NamedTuple):
    """An engine, and what it takes after the graph's own inputs."""

    engine: BaseEngine
    extras: Sequence[Array] = ()
    is_general: bool = False


def _map_integers(thing: Any, function: Any) -> Any:
    if isinstance(thing, tuple):
        return tuple([_map_integers(item, function) for item in thing])
    return thing if isinstance(thing, Expr) else function(thing)


def _is_small_constant(node: Node) -> bool:
    """Such a one may come from a size, as the divisor of a mean does."""
    return node.op is ops.CONSTANT and node.attrs["value"].nbytes <= SMALL_CONSTANT_BYTES


class Instance:
    """A graph, with what it requires beyond its nodes' own needs, taken apart."""

    def __init__(
        self, graph: Graph, needs: Sequence[Condition], overwrites: Mapping[str, str], gpu: Gpu
    ) -> None:
        self.graph, self.needs, self.overwrites, self.gpu = graph, needs, overwrites, gpu
        self.sizes: list[int] = []
        self.constants = [x.attrs["value"] for x in graph.nodes if _is_small_constant(x)]
        self.symbols: dict[Atom, Dim] = {}
        numbers = {node: number for number, node in enumerate(graph.nodes)}
        self.skeleton: Hashable = (
            *((port.dtype, self._blanked(port.shape)) for port in graph.inputs),
            *((x.op, self._attributes(x), *map(numbers.get, x.inputs)) for x in graph.nodes),
            *((x.relation, self._blanked((x.left, x.right))) for x in needs),
            *map(numbers.get, graph.outputs.values()),
            *overwrites.items(),
            gpu,
        )

    def _anonymous(self, size: Expr) -> Dim:
        for symbol in symbols_in(size):
            low = symbol.bounds[0] if isinstance(symbol, Measured) else 0
            self.symbols.setdefault(symbol, sizes.numbered(len(self.symbols), low, np.inf))
        return substitute(size, self.symbols)

    def _blanked(self, thing: Any) -> Any:
        return map_dims(_map_integers(thing, self.sizes.append), self._anonymous)

    def _attributes(self, node: Node) -> Hashable:
        if node.op is ops.INPUT:
            return str(node.attrs["name"])
        if _is_small_constant(node):
            return node.type
        blanked = {name: self._blanked(node.attrs[name]) for name in SIZES.get(node.op, ())}
        if node.op is ops.REQUIRE:  # its reasons quote shapes
            return tuple((self._blanked((a, b)), how) for a, how, b, _ in node.attrs["needs"])
        others = {name: x for name, x in node.attrs.items() if name not in blanked}
        return attribute_key(map_dims(others, self._anonymous) | blanked)

    @property
    def details(self) -> Hashable:
        """All that tells it from others with its skeleton."""
        bounds = (symbol.bounds for symbol in self.symbols)
        return *self.sizes, *bounds, *(x.tobytes() for x in self.constants)

    def compile(self, graph: Graph | None = None) -> BaseEngine:
        from tensorkiln.compiler import compile_graph, find_target

        device = open_device(self.gpu) if self.gpu else None
        with without_collections():
            machine = find_target(target_for(device) if device else "cpu")
            image = compile_graph(graph or self.graph, machine, overwrites=self.overwrites)
        if device:
            return GpuEngine(image).on_device(device, keeps_outputs=True)
        return Engine(image, thread_count(None))


class General:
    """The code for some instances of a skeleton, and for others that vary as those do."""

    def __init__(self, instances: Sequence[Instance]) -> None:
        self.instances, last = instances, instances[-1]
        self._columns = zip(*(x.sizes for x in instances), strict=True)
        self._formulas: list[Dim] = []  # one for each size
        self._positions: dict[Symbol, int] = {}  # of the size that gives each symbol its value
        self._values: list[dict[Atom, int]] = [{} for _ in instances]
        self._known: dict[Samples, Dim] = {}
        self._lifted = [
            n
            for n, each in enumerate(zip(*(x.constants for x in instances), strict=True))
            if len({x.tobytes() for x in each}) > 1
        ]
        self._engine = last.compile(self._generalized(last))

    def _generalized(self, last: Instance) -> Graph:
        # An offset's bounds come from the sizes of the tensor that it points into.
        renaming: dict[Atom, Dim] = {
            x: Measured.fresh(x.bounds[0]) if isinstance(x, Measured) else Symbol(str(x))
            for x in last.symbols
        }

        def general(thing: Any) -> Any:
            return _map_integers(renamed(thing, renaming), self._next_formula)

        ports, inputs = [], {}
        for port in last.graph.inputs:
            shape = general(port.shape)
            plain, inputs[port.name] = input_of(port.name, port.dtype, shape)
            ports.append(plain)
        constants = [node for node in last.graph.nodes if _is_small_constant(node)]
        lifted = [input_of(f"constant{n}", *constants[n].type) for n in self._lifted]
        new = {constants[n]: node for n, (_, node) in zip(self._lifted, lifted, strict=True)}
        for node in (node for node in last.graph.nodes if node not in new):
            if node.op is ops.INPUT:
                new[node] = inputs[node.attrs["name"]]
                continue
            attrs = renamed(dict(node.attrs), renaming)
            attrs |= {name: general(node.attrs[name]) for name in SIZES.get(node.op, ())}
            if node.op is ops.REQUIRE:
                needs = node.attrs["needs"]
                attrs["needs"] = tuple((general(a), r, general(b), why) for a, r, b, why in needs)
            made = new[node] = node.op(*(new[x] for x in node.inputs), **attrs)
            made.origins = node.origins
            if made.defines:
                Measured.define(made)
            if made.op is ops.CONV and symbols_of(*ops.with_size(made.inputs[1].shape, 2, 0)):
                raise UnsupportedError("a convolution's outputs and kernel must be fixed")
            self._learn(made)
        needs = [replace(x, left=general(x.left), right=general(x.right)) for x in last.needs]
        outputs = {name: new[node] for name, node in last.graph.outputs.items()}
        for port in ports:
            for name in (y for y, x in last.overwrites.items() if x == port.name):
                outputs[name] = ops.reshape(outputs[name], port.shape)
        ports += [port for port, _ in lifted]
        ports += [Port(str(symbol), bool_, (symbol, 0)) for symbol in self._positions]
        return Graph.of(ports, outputs, needs)

    def _learn(self, node: Node) -> None:
        """A later size that varies as one of this node's does is most likely that size."""
        for size in (*node.shape, node.size):
            if isinstance(size, Expr) and symbols_of(size) <= self._positions.keys():
                self._known.setdefault(tuple(evaluate(size, x) for x in self._values), size)

    def _next_formula(self, _: int) -> Dim:
        samples = next(self._columns)
        if len(set(samples)) > 1 and samples not in self._known:
            guess = next(self._guesses(samples), None)
            self._known[samples] = self._new_symbol(samples) if guess is None else guess
        self._formulas.append(samples[0] if len(set(samples)) == 1 else self._known[samples])
        return self._formulas[-1]

    def _guesses(self, samples: Samples) -> Iterator[Dim]:
        """Formulas in earlier sizes that give the samples."""
        known = [(values, size) for values, size in self._known.items() if len(set(values)) > 1]
        for values, size in known:
            if len({a - b for a, b in zip(samples, values, strict=True)}) == 1:
                yield size + (samples[0] - values[0])
        products = (
            (tuple(a * b for a, b in zip(x, y, strict=True)), m * n)
            for (x, m), (y, n) in combinations_with_replacement(known[:MAX_SYMBOLS], 2)
        )
        for values, size in (*known, *products):
            factor = samples[-1] // (values[-1] or 1)
            if all(a == factor * b for a, b in zip(samples, values, strict=True)):
                yield factor * size

    def _new_symbol(self, samples: Samples) -> Symbol:
        if len(self._positions) == MAX_SYMBOLS or min(samples) < 0:
            raise UnsupportedError("these graphs have too little in common")
        symbol = Symbol(f"length#{len(self._positions)}", min(*samples, 1), sizes.MAX_LENGTH)
        self._positions[symbol] = len(self._formulas)
        for values, sample in zip(self._values, samples, strict=True):
            values[symbol] = sample
        return symbol

    def code_for(self, instance: Instance) -> Code | None:
        values: dict[Atom, int] = {x: instance.sizes[at] for x, at in self._positions.items()}
        constants = zip(instance.constants, self.instances[0].constants, strict=True)
        fits = (
            all(value >= symbol.bounds[0] for symbol, value in values.items())
            and [evaluate(formula, values) for formula in self._formulas] == instance.sizes
            and all(
                n in self._lifted or a.tobytes() == b.tobytes()
                for n, (a, b) in enumerate(constants)
            )
        )
        if not fits:
            return None
        lifted = [np.array(instance.constants[n], order="C") for n in self._lifted]
        carriers = [carrier(instance.sizes[at]) for at in self._positions.values()]
        return Code(self._engine, [*lifted, *carriers], is_general=True)


def carrier(size: int) -> Array:
    """A size travels as the length of an array without elements, so it can't be negative."""
    return np.empty((size, 0), bool_)


def input_of(name: str, dtype: Any, shape: Sequence[Dim]) -> tuple[Port, Node]:
    """A port's sizes are numbers and symbols, so one that is a formula gets a symbol of its own."""
    plain = [
        x if isinstance(x, int | Symbol) else Symbol(f"{name}.{n}") for n, x in enumerate(shape)
    ]
    return Port(name, dtype, tuple(plain)), ops.reshape(ops.graph_input(name, dtype, plain), shape)


@dataclass
class Family:
    """What has been compiled for one skeleton, the latest first."""

    exact: list[tuple[Instance, Code]] = field(default_factory=list)
    general: list[General] = field(default_factory=list)

    def code_for(self, instance: Instance) -> Code:
        for earlier, code in self.exact:
            if earlier.details == instance.details:
                return code
        for general in self.general:
            if found := general.code_for(instance):
                return found
        others = [[x] for x, _ in self.exact if x.sizes != instance.sizes]
        for instances in [*(x.instances for x in self.general[:1]), *others[:1]]:
            with suppress(ModelError, UnsupportedError):
                general = General([*instances[-MAX_KEPT:], instance])
                self.general = [general, *self.general][:MAX_KEPT]
                if found := general.code_for(instance):
                    return found
        return self.specialize(instance)

    def specialize(self, instance: Instance) -> Code:
        code = Code(instance.compile())
        self.exact = [(instance, code), *self.exact][:MAX_KEPT]
        return code


_families: OrderedDict[Hashable, Family] = OrderedDict()


def family_of(instance: Instance) -> Family:
    family = _families.setdefault(instance.skeleton, Family())
    _families.move_to_end(instance.skeleton)
    if len(_families) > MAX_SKELETONS:
        _families.popitem(last=False)
    return family
