"""Finishes the nodes that converters make: names their origin, and folds what can be folded."""

from collections.abc import Sequence

from tensorkiln import ops
from tensorkiln.errors import UnsupportedError
from tensorkiln.graph import Node, requirements_of, topological
from tensorkiln.symbolic import Condition, Expr, hint

# A chain of nodes that each double a constant, or the formula for a size, would let a tiny file
# exhaust memory. Folding gets an allowance, and what doesn't fit in it is left for run time.
FOLDING_ALLOWANCE = 1 << 27  # bytes
ALLOWANCE_PER_STORED_BYTE = 32  # dequantizing takes an int8 weight through four 4-byte steps
ALWAYS_FOLDED = 1024  # bytes, enough for any shape
LONGEST_FORMULA = 20_000  # characters


class Finisher:
    """Folding straight after each converter lets the next one read its shapes and axes."""

    def __init__(self) -> None:
        # Every finished node, with the names of the inputs whose data it depends on.
        self._sources: dict[Node, frozenset[str]] = {}
        self._demanding: list[Node] = []
        self._allowance = FOLDING_ALLOWANCE

    @property
    def requirements(self) -> tuple[Condition, ...]:
        """What any node needs, even one that was folded away or that no output reads."""
        return requirements_of(self._demanding)

    def finish(self, results: Sequence[Node], origin: str) -> list[Node]:
        """The results, with each new node behind them folded."""
        folded: dict[Node, Node] = {}
        for made in topological(results, self._sources):
            # A symbol leads to the very node that sets it, so that node must stay.
            node = (
                made if made.defines else made.with_inputs([folded.get(x, x) for x in made.inputs])
            )
            node.origin = self._blame_indices(node, origin) if node.op is ops.GATHER else origin
            _check_formulas(node)
            if node.requires:
                self._demanding.append(node)
            result = folded[made] = self._fold(node)
            if result not in self._sources:
                result.origin = node.origin
                self._sources[result] = self._sources_of(result)
            # A node that had to stay still has this one as its operand.
            made.origin = node.origin
            self._sources.setdefault(made, self._sources[result])
        return [folded.get(result, result) for result in results]

    def _fold(self, node: Node) -> Node:
        if node.op is ops.CONSTANT:
            self._allowance += ALLOWANCE_PER_STORED_BYTE * _bytes(node)
        if not node.inputs or any(self._sources[operand] for operand in node.inputs):
            return node
        if _bytes(node) > max(self._allowance, ALWAYS_FOLDED):
            return node
        folded = ops.fold(node)
        if folded is not node:
            self._allowance -= _bytes(node)
        return folded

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


def _bytes(node: Node) -> int:
    return hint(node.size) * node.dtype.itemsize


def _check_formulas(node: Node) -> None:
    terms = (term for size in node.shape if isinstance(size, Expr) for term in size.terms)
    if sum(len(atom.text) for term in terms for atom in term) > LONGEST_FORMULA:
        raise UnsupportedError("a size too intricate to leave symbolic (pin it with dims=)")
