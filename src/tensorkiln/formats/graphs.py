"""The portable graph as plain data.

A node is stored as its operator, operands and attributes. Its type is inferred again when it is
read, so a file can't claim a wrong one.
"""

import operator
from typing import Any

from tensorkiln.errors import UnsupportedError
from tensorkiln.formats import plain_data
from tensorkiln.formats.array_blobs import ArrayWriter
from tensorkiln.formats.document import decoding
from tensorkiln.formats.migrations import migrated
from tensorkiln.formats.soundness import check_soundness
from tensorkiln.formats.vocabulary import ATTRIBUTES, FIELDS, OPERATORS, RECORDS
from tensorkiln.graph import Graph, Measured, Node, topological, verify
from tensorkiln.runtime.image import Encoded
from tensorkiln.signature import input_specs, output_specs
from tensorkiln.symbolic import Atom


def encode_graph(graph: Graph, arrays: ArrayWriter | None = None) -> Encoded:
    return _Writer(RECORDS, arrays).encode(graph)


def decode_graph(encoded: Encoded, name: str) -> Graph:
    with decoding(name):
        graph = _Reader(RECORDS, encoded).decode()
        if not isinstance(graph, Graph):
            raise ValueError("it holds no graph")
        verify(graph)
        check_soundness(graph)
        # These fail if the interface names a port that isn't there.
        input_specs(graph.inputs, graph.interface)
        output_specs(graph.output_ports, graph.interface)
        return graph


class _Writer(plain_data.Writer):
    def write_other(self, value: Any) -> Any:
        if not isinstance(value, Node):
            return super().write_other(value)
        for node in topological([value], known=self.numbers):
            if node not in self.numbers:  # a body may have had it too
                self.share(node, {"apply": self._describe(node)})
        return {"node": self.numbers[value]}

    def _describe(self, node: Node) -> dict[str, Any]:
        if OPERATORS.get(node.op.name) is not node.op:
            raise UnsupportedError(f"the operator '{node.op.name}' is internal, and can't be saved")
        return {
            "op": node.op.name,
            "inputs": [self.numbers[operand] for operand in node.inputs],
            "attrs": [[name, self.write(value)] for name, value in node.attrs.items()],
            "origin": self.write(node.origins),
        }

    def describe_atom(self, atom: Atom) -> dict[str, Any]:
        if isinstance(atom, Measured):
            return {"measured": self.write((atom.name, atom.bounds[0]))}
        return super().describe_atom(atom)


class _Reader(plain_data.Reader):
    def read(self, data: Any) -> Any:
        value = super().read(data)
        for name, test in FIELDS.get(type(value), {}).items():
            if not test(getattr(value, name)):
                raise ValueError(f"the {name} of a {type(value).__name__} is of the wrong kind")
        return value

    def read_other(self, tag: str, body: Any) -> Any:
        match tag:
            case "node":
                return self.shared(body, Node)
            case "apply":
                return self._node(body)
            case "measured":
                name, low = self.read(body)
                return Measured.named(str(name), operator.index(low))
        return super().read_other(tag, body)

    def _node(self, fields: dict[str, Any]) -> Node:
        name, attrs = fields["op"], dict(self.read(fields["attrs"]))
        if name not in OPERATORS:
            raise ValueError(plain_data.from_a_later_release(f"operator {name!r}"))
        for key, value in attrs.items():
            if key in ATTRIBUTES and not ATTRIBUTES[key](value):
                raise ValueError(f"the {key} of a {name} node can't be {value!r}")
        node = OPERATORS[name](*(self.shared(n, Node) for n in fields["inputs"]), **attrs)
        origins = self.read(fields["origin"])  # in version 1, a single name
        origins = origins if isinstance(origins, tuple) else (origins,)
        node.origins = tuple(str(origin) for origin in origins if origin)
        return Measured.define(node) if node.defines else migrated(node)
