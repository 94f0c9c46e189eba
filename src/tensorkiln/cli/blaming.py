"""Finds the ONNX node at which two ways of running a model part."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tensorkiln.cli.comparing import Difference

# A value that is looked at is kept in memory twice, and gets a kernel of its own.
VALUES_PER_PROBE = 256

Probe = Callable[[list[str]], dict[str, Difference]]  # of some values, those that differ


@dataclass(frozen=True)
class Culprit:
    node: str
    value: str
    difference: Difference
    only_when_fused: bool


def first_difference(path: Path, wrong_outputs: Sequence[str], probe: Probe) -> Culprit | None:
    """None if no node is behind the outputs, or if none of them differs when it is run again."""
    producers = _values_behind(path, wrong_outputs)
    names = list(producers)
    for start in range(0, len(names), VALUES_PER_PROBE):
        for name, difference in probe(names[start : start + VALUES_PER_PROBE]).items():
            return Culprit(producers[name], name, difference, only_when_fused=False)

    # Looking at every value kept the nodes from fusing, and that hid the fault. Looking at one
    # leaves the nodes before it as they were.
    first = bisect_left(names, True, key=lambda name: bool(probe([name])))
    for name in names[first : first + 1]:
        return Culprit(producers[name], name, probe([name])[name], only_when_fused=True)
    return None


def _values_behind(path: Path, outputs: Sequence[str]) -> dict[str, str]:
    """The values that the outputs depend on, in the order of computing, each with its node."""
    from tensorkiln.frontend.onnx.files import open_model
    from tensorkiln.frontend.onnx.toposort import describe, in_order, reads, weight_names

    graph = open_model(path).model.graph
    given = weight_names(graph) | {value.name for value in graph.input}
    ordered = in_order(graph.node, given)
    needed = set(outputs)
    for node in reversed(ordered):
        if needed.intersection(node.output):
            needed.update(reads(node))
    return {name: describe(node) for node in ordered for name in node.output if name in needed}
