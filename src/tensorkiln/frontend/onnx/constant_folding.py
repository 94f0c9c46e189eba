"""Finishes the nodes that converters make: names their origin, and folds what can be folded."""

from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from tensorkiln import ops
from tensorkiln.frontend.onnx.values import Value, map_nodes, nodes_in
from tensorkiln.graph import Node, bodies_of, definitions_behind, requirements_of, topological
from tensorkiln.graph.node import attribute_key
from tensorkiln.ops.folding import ALWAYS_FOLDED, FoldingBudget, bytes_of
from tensorkiln.symbolic import Condition


class ConstantFolder:
    """Folding straight after each converter lets the next one read its shapes and axes."""

    def __init__(self) -> None:
        # Every finished node, with the names of the inputs whose data it depends on.
        self._sources: dict[Node, frozenset[str]] = {}
        self._demanding: list[Node] = []
        self._budget = FoldingBudget()
        # Each way to make a large constant gets a number, and these have the result at hand.
        self._recipes: dict[Hashable, int] = {}
        self._large_folds: dict[int, Node] = {}
        self._depth = 0

    @property
    def requirements(self) -> tuple[Condition, ...]:
        """What any node needs, even one that was folded away or that no output reads."""
        return requirements_of(self._demanding)

    @contextmanager
    def in_body(self) -> Iterator[None]:
        """What a body needs only counts if it runs, so its own graph keeps its requirements."""
        outer, self._demanding = self._demanding, []
        self._depth += 1
        try:
            yield
        finally:
            self._demanding = outer
            self._depth -= 1

    def discount(self, unstored: int) -> None:
        """A constant earns an allowance for folding, but not by bytes that the file lacks."""
        self._budget.earn(-unstored)

    def finish_values(self, values: Sequence[Value], origin: str) -> list[Value]:
        nodes = nodes_in(values)
        finished = dict(zip(nodes, self.finish(nodes, origin), strict=True))
        return [map_nodes(value, finished.__getitem__) for value in values]

    def finish(self, results: Sequence[Node], origin: str) -> list[Node]:
        """The results, with each new node behind them folded."""
        folded: dict[Node, Node] = {}
        steps: dict[Node, int] = {}  # the large constants that this call makes, and their recipes
        definitions = definitions_behind(results, outside=self._sources)
        for made in topological([*definitions, *results], self._sources):
            # A symbol leads to the very node that sets it, so that node must stay.
            node = (
                made if made.defines else made.with_inputs([folded.get(x, x) for x in made.inputs])
            )
            self._name(node, origin)
            if node.requires:
                self._demanding.append(node)
            result = folded[made] = self._fold(node, steps)
            if result not in self._sources:
                result.origin = node.origin
                self._sources |= dict.fromkeys(
                    result.inputs if result.op is ops.DECODE else (), frozenset()
                )
                self._sources[result] = self._sources_of(result)
            # A node that had to stay still has this one as its operand.
            made.origin = node.origin
            self._sources.setdefault(made, self._sources[result])
        finished = [folded.get(result, result) for result in results]
        self._release(steps, {*finished, *(x for node in folded.values() for x in node.inputs)})
        return finished

    def _release(self, steps: Mapping[Node, int], needed: Container[Node]) -> None:
        """Let go of the steps that led to a constant: they can be several times its size."""
        kept = [step.attrs["value"] for step in steps if step in needed]
        for step, recipe in steps.items():
            if step not in needed:
                del self._large_folds[recipe], self._sources[step]
                if not any(np.may_share_memory(step.attrs["value"], array) for array in kept):
                    self._budget.refund(step)

    def _name(self, node: Node, origin: str) -> None:
        if node.op is ops.GATHER:
            origin = self._blame_indices(node, origin)
        elif node.op is ops.MEASURE and node.origin:  # it says what was measured
            origin = f"{origin}, {node.origin}"
        node.origin = origin
        for body in bodies_of(node):
            for inner in body.all_nodes():
                inner.origin = inner.origin or origin

    def _fold(self, node: Node, steps: dict[Node, int]) -> Node:
        if node.op is ops.CONSTANT:
            self._budget.earn(bytes_of(node))
        if not node.inputs or any(self._sources[operand] for operand in node.inputs):
            return node
        if bytes_of(node) <= ALWAYS_FOLDED:
            return self._budget.fold(node)
        # Both sides of a branch may transpose one weight, and a loop's body is converted again.
        key = self._recipes.setdefault(_meaning(node, steps), len(self._recipes))
        if key in self._large_folds:
            return self._large_folds[key]
        folded = self._budget.fold(node)
        if folded.op is ops.CONSTANT:
            self._large_folds[key], steps[folded] = folded, key
        return folded

    def _sources_of(self, node: Node) -> frozenset[str]:
        if node.op is ops.INPUT:
            # In a body it is a loop's state, which has no name that users know.
            return frozenset([] if self._depth else [node.attrs["name"]])
        return frozenset().union(*(self._sources[operand] for operand in node.inputs))

    def _blame_indices(self, gather: Node, origin: str) -> str:
        """An index that is out of range is reported with the inputs that it came from."""
        names = sorted({name for index in gather.inputs[1:] for name in self._sources[index]})
        if not 0 < len(names) <= 3:
            return origin
        return f"{origin}, indexed by " + " and ".join(f"'{name}'" for name in names)


def _meaning(node: Node, steps: Mapping[Node, int]) -> Hashable:
    """A step is known by its recipe, since its array may be let go."""
    if node in steps:
        return steps[node]
    if node.op is ops.CONSTANT:
        return attribute_key(node.attrs)
    operands = (
        _meaning(x, steps) if x.op in (ops.CONSTANT, ops.BROADCAST) else x for x in node.inputs
    )
    return node.op, attribute_key(node.attrs), *operands
