"""A whole model, or the body of a branch or a loop: its interface, nodes and requirements."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from tensorkiln.graph.node import Measured, Node, symbols_in, topological
from tensorkiln.signature import Interface, Port
from tensorkiln.symbolic import Condition, Symbol


@dataclass(frozen=True, eq=False)
class Graph:
    """The nodes are whatever the outputs depend on, so there is never dead code to remove.

    `inputs` keeps the sizes as they were declared, each a number or a symbol. `definitions` are
    the nodes that set further symbols as the graph runs, in the order in which they must.
    `requirements` outlive the nodes that needed them, because later rewrites have relied on them.
    A body may also use the symbols of the graphs around it.
    """

    inputs: tuple[Port, ...]
    outputs: Mapping[str, Node]
    requirements: tuple[Condition, ...] = ()
    metadata: Mapping[str, str] = field(default_factory=dict)
    definitions: tuple[Node, ...] = ()
    interface: Interface | None = None

    @staticmethod
    def of(
        inputs: Iterable[Port],
        outputs: Mapping[str, Node],
        requirements: Sequence[Condition] = (),
        metadata: Mapping[str, str] | None = None,
    ) -> "Graph":
        """A new model's graph, with the definitions and requirements that its nodes imply."""
        mentioned = [symbol for condition in requirements for symbol in condition.symbols]
        definitions = tuple(definitions_behind(outputs.values(), also=mentioned))
        graph = Graph(tuple(inputs), outputs, tuple(requirements), metadata or {}, definitions)
        return graph.with_own_requirements()

    def with_own_requirements(self) -> "Graph":
        own = requirements_of(self.nodes)
        slices = {need for need in own if need.is_index}  # a saved file doesn't say which they are
        kept = (replace(x, is_index=True) if x in slices else x for x in self.requirements)
        return replace(self, requirements=tuple(dict.fromkeys((*kept, *own))))

    def with_nodes(self, new: Mapping[Node, Node]) -> "Graph":
        """The graph that results when each node has been replaced."""
        outputs = {name: new[node] for name, node in self.outputs.items()}
        definitions = tuple(dict.fromkeys(new[node] for node in self.definitions))
        return replace(self, outputs=outputs, definitions=definitions)

    @cached_property
    def nodes(self) -> list[Node]:
        """In an order that sets each symbol before its first use."""
        return topological([*self.definitions, *self.outputs.values()])

    @cached_property
    def users(self) -> dict[Node, list[Node]]:
        """The nodes that read each node, each listed once."""
        users: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for operand in dict.fromkeys(node.inputs):
                users[operand].append(node)
        return users

    @property
    def output_ports(self) -> tuple[Port, ...]:
        return tuple(Port(name, node.dtype, node.shape) for name, node in self.outputs.items())

    @cached_property
    def input_symbols(self) -> list[Symbol]:
        return symbols_in(tuple(port.shape for port in self.inputs))

    @property
    def input_requirements(self) -> tuple[Condition, ...]:
        """Those that can be checked before anything runs."""
        given = set(self.input_symbols)
        return tuple(condition for condition in self.requirements if condition.symbols <= given)

    @cached_property
    def free_symbols(self) -> frozenset[Symbol]:
        """The symbols that it uses and doesn't define."""
        used = {symbol for node in self.nodes for symbol in symbols_used_by(node)}
        used.update(self.input_symbols, *(condition.symbols for condition in self.requirements))
        return frozenset(used.difference(*(node.defines for node in self.definitions)))

    def all_nodes(self) -> Iterator[Node]:
        """Its own, and those of every body within."""
        for node in self.nodes:
            yield node
            for body in bodies_of(node):
                yield from body.all_nodes()


def bodies_of(node: Node) -> list[Graph]:
    return [value for value in node.attrs.values() if isinstance(value, Graph)]


def symbols_used_by(node: Node) -> set[Symbol]:
    used = set(symbols_in((node.shape, node.attrs)))
    return used.union(*(body.free_symbols for body in bodies_of(node))).difference(node.defines)


def definitions_behind(
    roots: Iterable[Node],
    *,
    also: Iterable[Symbol] = (),
    outside: Container[Node] = (),
    since: int = 0,
) -> list[Node]:
    """The nodes, made since a serial number, that define the symbols which the roots depend on."""
    seen: set[Node] = set()
    pending = [*roots, *_sources(also, since)]
    while pending:
        node = pending.pop()
        if node not in seen and node not in outside:
            seen.add(node)
            pending += [*node.inputs, *_sources(symbols_in(node.attrs), since)]
            for body in bodies_of(node):
                pending += _sources(body.free_symbols, since)
    return sorted((node for node in seen if node.defines), key=lambda node: node.serial)


def _sources(symbols: Iterable[Symbol], since: int) -> list[Node]:
    sources = (symbol.source for symbol in symbols if isinstance(symbol, Measured))
    return [source for source in sources if source and source.serial >= since]


def requirements_of(nodes: Iterable[Node]) -> tuple[Condition, ...]:
    """Each distinct requirement of the nodes, attributed to the first node that has it."""
    found: dict[Condition, Condition] = {}
    for node in nodes:
        for condition in node.requires:
            if condition not in found:
                reason = f"{node.origin or node.op.name}: {condition.reason}"
                found[condition] = replace(condition, reason=reason)
    return tuple(found.values())
