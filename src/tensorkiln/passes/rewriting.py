"""Applies rules to a graph, operands first, until none has more to say. Equal nodes are merged."""

import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import partial, update_wrapper

from tensorkiln.graph import Graph, Node, Op, attribute_key, topological

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Declined:
    """Why a rule left a node alone. Logging at the debug level shows these."""

    reason: str

    def report(self, rule: str, node: Node) -> None:
        """The record's `declined` is for `kiln view`."""
        if log.isEnabledFor(logging.DEBUG):
            extra = {"declined": (rule, node, self.reason)}
            log.debug("%s declined %s: %s", rule, node.origin or node, self.reason, extra=extra)


Rule = Callable[[Node], Node | Declined]


class Rules:
    """A set of rules. Calling it gives a decorator that adds one, for some operators or all."""

    def __init__(self) -> None:
        self._by_op: dict[Op | None, list[Rule]] = defaultdict(list)

    def __call__(
        self, *operators: Op, **settings: object
    ) -> Callable[[Callable[..., Node | Declined]], Rule]:
        """The rule is called with the `settings`, and keeps its name for reports."""

        def add(rule: Callable[..., Node | Declined]) -> Rule:
            bound = update_wrapper(partial(rule, **settings), rule) if settings else rule
            for op in operators or [None]:
                self._by_op[op].append(bound)
            return rule

        return add

    def led_by(self, rule: Rule) -> "Rules":
        """These rules, after one that is tried on every node."""
        rules = Rules()
        rules._by_op |= {**self._by_op, None: [rule, *self._by_op[None]]}
        return rules

    def first_result(self, node: Node) -> Node | None:
        for rule in (*self._by_op[None], *self._by_op[node.op]):
            result = rule(node)
            if isinstance(result, Node):
                return result
            result.report(rule.__name__, node)
        return None


def rewrite(
    graph: Graph, rules: Rules | None = None, replacements: Mapping[Node, Node] | None = None
) -> Graph:
    """`replacements` are made first. Each is written in terms of the graph's own nodes."""
    final: dict[Node, Node] = {}
    by_structure: dict[Hashable, Node] = {}
    merged: dict[Node, list[Node]] = defaultdict(list)
    keep_alive: list[Node] = []  # keys may hold the identity of a node's array

    def settle(result: Node, old: Node) -> Node:
        """Visit the new nodes that a rule made."""
        for node in topological([result], known=final):
            node.origins = node.origins or old.origins
            final[node] = visit(node)
        return final[result]

    def visit(old: Node) -> Node:
        node = old.with_inputs([final[operand] for operand in old.inputs])
        key = (node.op, node.inputs, attribute_key(node.attrs))
        if key not in by_structure:
            keep_alive.append(node)
            result = rules.first_result(node) if rules else None
            by_structure[key] = node if result is None else settle(result, node)
            final[by_structure[key]] = by_structure[key]
        else:
            merged[by_structure[key]].append(node)
        return by_structure[key]

    for node in graph.nodes:
        substitute = replacements.get(node) if replacements else None
        final[node] = visit(node) if substitute is None else settle(substitute, node)
    for node, duplicates in merged.items():  # all at once, since there may be thousands
        node.add_origins(duplicates)
    return graph.with_nodes(final)
