"""Puts a graph's nodes in an order that can run, and finds the faults in how they are wired."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

from tensorkiln.errors import ModelError
from tensorkiln.frontend.onnx.protos import (
    GraphProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    text,
)


def describe(node: NodeProto) -> str:
    """How messages name a node. Many have no name of their own, but each output has."""
    name = node.name or next(filter(None, node.output), "")
    return f"node '{text(name)}' ({text(node.op_type)})"


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def weights_of(graph: GraphProto) -> dict[str, TensorProto | SparseTensorProto]:
    dense = {tensor.name: tensor for tensor in graph.initializer}
    return {**dense, **{sparse.values.name: sparse for sparse in graph.sparse_initializer}}


def weight_names(graph: GraphProto) -> set[str]:
    return set(weights_of(graph))


def in_order(
    nodes: Sequence[NodeProto], given: Container[str], wanted: Iterable[str] | None = None
) -> list[NodeProto]:
    """The nodes that the `wanted` values need, or else all, each after those that it reads.

    `given` holds the names that have values already. Nodes that are in order stay as they are.
    """
    nodes = list(nodes)
    producers = _producers(nodes)
    if wanted is None:
        roots: Iterable[int] = range(len(nodes))
    else:
        roots = sorted({producers[name] for name in wanted if name in producers})

    order: list[NodeProto] = []
    finished: dict[int, bool] = {}  # False while a node waits on the stack
    for root in roots:
        if root in finished:
            continue
        finished[root] = False
        stack = [(root, reads(nodes[root]))]
        while stack:
            index, names = stack[-1]
            for name in names:
                producer = producers.get(name)
                if producer is None:
                    if name not in given:
                        raise _bad_read(nodes[index], name, "which nothing defines")
                elif producer not in finished:
                    finished[producer] = False
                    stack.append((producer, reads(nodes[producer])))
                    break
                elif not finished[producer]:
                    raise _bad_read(nodes[index], name, "which depends on it: there is a cycle")
            else:
                stack.pop()
                finished[index] = True
                order.append(nodes[index])
    return order


def _bad_read(node: NodeProto, name: str, fault: str) -> ModelError:
    return ModelError(f"{describe(node)} reads '{text(name)}', {fault}")


def _producers(nodes: Sequence[NodeProto]) -> dict[str, int]:
    producers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in producers:
                other = describe(nodes[producers[name]])
                raise ModelError(f"{describe(node)} defines '{text(name)}', and so does {other}")
            producers[name] = index
    return producers


def appends(graph: GraphProto) -> dict[int, int]:
    """The positions of sequences that a graph only adds to, among its inputs and its outputs."""
    if not _inserts(graph):
        return {}
    ends = {n: _appended(graph, value.name) for n, value in enumerate(graph.input)}
    return {n: end.position for n, end in ends.items() if end and end.grows}


def _inserts(graph: GraphProto) -> bool:
    return any(
        node.op_type == "SequenceInsert" or any(map(_inserts, subgraphs(node)))
        for node in graph.node
    )


class _Passage(NamedTuple):
    """Which output a sequence comes out of, and whether anything may have been appended to it."""

    position: int
    grows: bool


def _appended(graph: GraphProto, name: str) -> _Passage | None:
    """Where a sequence leaves the graph, or None if anything looks at it on its way."""
    if any(name in node.output for node in graph.node):  # the graph reuses the name
        return None
    readers = defaultdict(list)
    for node in graph.node:
        for read in set(reads(node)):
            readers[read].append(node)
    outputs, grows = [value.name for value in graph.output], False
    for _ in range(len(graph.node) + 1):  # a cycle is reported later
        if len(readers[name]) + outputs.count(name) != 1:
            return None
        if name in outputs:
            return _Passage(outputs.index(name), grows)
        [node] = readers[name]
        passage = _passed_on(node, name)
        if passage is None or not 0 <= passage.position < len(node.output):
            return None
        name, grows = node.output[passage.position], grows or passage.grows
    return None


def _passed_on(node: NodeProto, name: str) -> _Passage | None:
    operands, bodies = list(node.input), subgraphs(node)
    uses = list(reads(node)).count(name)
    match node.op_type if node.domain in ("", "ai.onnx") else None:
        case "Identity":
            return _Passage(0, grows=False)
        case "SequenceInsert" if operands[0] == name and uses == 1 and not any(operands[2:]):
            return _Passage(0, grows=True)
        case "If" if name not in operands and not any(name in _own_names(x) for x in bodies):
            sides = [_appended(body, name) for body in bodies]
            if len(sides) == 2 and sides[0] and sides[1] and sides[0].position == sides[1].position:
                return _Passage(sides[0].position, sides[0].grows or sides[1].grows)
        case "Loop" if uses == 1 and name in operands[2:] and len(bodies) == 1:
            # Before the state, the body takes two values and gives one.
            number, inputs = operands.index(name), bodies[0].input
            inner = _appended(bodies[0], inputs[number].name) if number < len(inputs) else None
            if inner and inner.position == number - 1:
                return _Passage(number - 2, inner.grows)
    return None


def _own_names(graph: GraphProto) -> set[str]:
    own = {value.name for value in graph.input} | weight_names(graph)
    return own | {name for node in graph.node for name in node.output}


def reads(node: NodeProto) -> Iterator[str]:
    """The node's operands, and the values that its subgraphs take from around them."""
    yield from filter(None, node.input)
    for graph in subgraphs(node):
        own = _own_names(graph)
        read = [name for inner in graph.node for name in reads(inner)]
        read += [output.name for output in graph.output]
        yield from (name for name in read if name not in own)
