"""The walk from the outputs back to the inputs, and the table of rules that it applies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tensorkiln import dtypes, ops
from tensorkiln.errors import UnsupportedError
from tensorkiln.graph import Node, Op, topological

Rule = Callable[[Node, Node, int], Node]
"""Given a node, its gradient and the position of an operand, gives that operand's gradient."""

RULES: dict[Op, Rule] = {}


def differentiates(*operators: Op) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(operators, rule))
        return rule

    return register


def gradients(
    outputs: Sequence[Node], seeds: Sequence[Node], wrt: Sequence[Node]
) -> list[Node | None]:
    """The gradient of the sum of `output * seed`, with respect to each node of `wrt`.

    Those may be any nodes, and may depend on one another. One that no output depends on through
    floats gets None. A seed broadcasts to its output's shape.
    """
    varying = _varying(outputs, wrt)
    totals: dict[Node, Node] = {}

    def accumulate(node: Node, part: Node) -> None:
        # Narrow floats are only moved and cast, so their gradients are added in a wider dtype.
        part = ops.reshape(ops.cast(part, dtypes.widened(node.dtype)), node.shape)
        totals[node] = totals[node] + part if node in totals else part

    for output, seed in zip(outputs, seeds, strict=True):
        if output in varying:
            accumulate(output, ops.broadcast_to(seed, output.shape))
    for node in reversed(varying):
        for position in _passing(node) if node in totals else ():
            if node.inputs[position] in varying:
                accumulate(node.inputs[position], _rule_for(node)(node, totals[node], position))
    return [ops.cast(totals[node], node.dtype) if node in totals else None for node in wrt]


@dataclass(frozen=True)
class _OlderThan:
    serial: int

    def __contains__(self, node: object) -> bool:
        return isinstance(node, Node) and node.serial < self.serial


def _varying(outputs: Sequence[Node], wrt: Sequence[Node]) -> dict[Node, None]:
    """The floats behind the outputs that depend on `wrt`, operands first. None is older than it."""
    wanted = set(wrt)
    found: dict[Node, None] = {}
    for node in topological(outputs, _OlderThan(min((x.serial for x in wrt), default=0))):
        follows = node in wanted or any(node.inputs[n] in found for n in _passing(node))
        if follows and (dtypes.is_float(node.dtype) or node.op in (ops.IF, ops.LOOP)):
            found[node] = None
    return found


def _passing(node: Node) -> range:
    """The positions of the operands that a gradient may reach."""
    return range(1 if node.op is ops.DETACH else 0, len(node.inputs))


def _rule_for(node: Node) -> Rule:
    if node.op not in RULES:
        culprit = node.inputs[0] if node.op is ops.RESULT else node
        where = f"{culprit.origin}: " if culprit.origin else ""
        raise UnsupportedError(
            f"{where}'{culprit.op.name}' has no gradient. Detach its operands, or its result."
        )
    return RULES[node.op]
