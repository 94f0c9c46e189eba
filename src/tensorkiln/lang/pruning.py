"""Drops the values that branches and loops pass on for no one.

On a CPU, each would have to be kept for every thread of a group that meets at a barrier.
"""

from dataclasses import replace

from tensorkiln.graph import Node
from tensorkiln.graph.procedures import Block, Step


def prune(body: Block) -> Block:
    sources: dict[Node, list[Node]] = {}
    pending: list[Node] = []
    for step in body.walk():
        for position, result in enumerate(step.results):
            sources[result] = [block.results[position] for block in step.blocks]
            sources[result] += step.operands[position : position + 1] * (step.action == "while")
        pending += step.results[:1] if step.action == "while" else step.operands
    needed: set[Node] = set()
    while pending:
        if (node := pending.pop()) not in needed:
            needed.add(node)
            pending += sources.get(node, node.inputs)
    has_barriers = any(step.action == "barrier" for step in body.walk())
    return _pruned(body if has_barriers else _without_returns(body), body.results, needed)


def _without_returns(block: Block) -> Block:
    """Only a barrier can tell a thread that has returned from one that skips all the rest."""
    steps = (x for x in block.steps if x.action != "return")
    return replace(
        block, steps=tuple(replace(x, blocks=tuple(map(_without_returns, x.blocks))) for x in steps)
    )


def _pruned(block: Block, results: tuple[Node, ...], needed: set[Node]) -> Block:
    return Block(tuple(_narrowed(x, needed) if x.blocks else x for x in block.steps), results)


def _narrowed(step: Step, needed: set[Node]) -> Step:
    def kept(nodes: tuple[Node, ...]) -> tuple[Node, ...]:
        return tuple(x for x, result in zip(nodes, step.results, strict=True) if result in needed)

    return replace(
        step,
        operands=kept(step.operands) if step.action == "while" else step.operands,
        results=kept(step.results),
        blocks=tuple(_pruned(block, kept(block.results), needed) for block in step.blocks),
    )
