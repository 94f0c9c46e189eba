"""Puts a graph's nodes in an order that can run, and finds the faults in how they are wired."""

from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence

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
    """The positions of inputs that only one SequenceInsert reads, and of the outputs it makes."""
    inputs = {value.name: n for n, value in enumerate(graph.input)}
    outputs = {value.name: n for n, value in enumerate(graph.output)}
    inserts = [
        (node.input[0], node.output[0])
        for node in graph.node
        if (node.op_type, node.domain) == ("SequenceInsert", "")
        and (len(node.input), len(node.output)) == (2, 1)
    ]
    uses = Counter(value.name for value in graph.output)
    uses.update(name for node in graph.node if inserts for name in reads(node))
    return {
        inputs[before]: outputs[after]
        for before, after in inserts
        if before in inputs and after in outputs and uses[before] == uses[after] == 1
    }


def reads(node: NodeProto) -> Iterator[str]:
    """The node's operands, and the values that its subgraphs take from around them."""
    yield from filter(None, node.input)
    for graph in subgraphs(node):
        own = {value.name for value in graph.input} | weight_names(graph)
        own.update(name for inner in graph.node for name in inner.output)
        read = [name for inner in graph.node for name in reads(inner)]
        read += [output.name for output in graph.output]
        yield from (name for name in read if name not in own)
