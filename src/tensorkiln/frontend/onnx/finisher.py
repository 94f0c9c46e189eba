"""Finishes the nodes that converters make: names their origin, and folds what can be folded."""

from collections.abc import Sequence

from tensorkiln import ops
from tensorkiln.graph import Node, requirements_of, topological
from tensorkiln.symbolic import Condition


class Finisher:
    """Folding straight after each converter lets the next one read its shapes and axes."""

    def __init__(self) -> None:
        # Every finished node, with the names of the inputs whose data it depends on.
        self._sources: dict[Node, frozenset[str]] = {}
        self._demanding: list[Node] = []

    @property
    def requirements(self) -> tuple[Condition, ...]:
        """What any node needs, even one that was folded away or that no output reads."""
        return requirements_of(self._demanding)

    def finish(self, results: Sequence[Node], origin: str) -> list[Node]:
        """The results, with each new node behind them folded."""
        folded: dict[Node, Node] = {}
        for made in topological(results, self._sources):
            node = made.with_inputs([folded.get(x, x) for x in made.inputs])
            node.origin = self._blame_indices(node, origin) if node.op is ops.GATHER else origin
            if node.requires:
                self._demanding.append(node)
            result = folded[made] = ops.fold(node)
            if result not in self._sources:
                result.origin = node.origin
                self._sources[result] = self._sources_of(result)
        return [folded.get(result, result) for result in results]

    def _sources_of(self, node: Node) -> frozenset[str]:
        if node.op is ops.INPUT:
            return frozenset([node.attrs["name"]])
        return frozenset().union(*(self._sources[operand] for operand in node.inputs))

    def _blame_indices(self, gather: Node, origin: str) -> str:
        """An index that is out of range is reported with the inputs that it came from."""
        names = sorted({name for index in gather.inputs[1:] for name in self._sources[index]})
        if not 0 < len(names) <= 3:
            return origin
        return f"{origin}, indexed by " + " and ".join(f"'{name}'" for name in names)
