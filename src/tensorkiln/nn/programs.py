"""A program as a module, whose weights can be trained and put back."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from tensorkiln import dtypes, ops
from tensorkiln.api import Program, compilation
from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError
from tensorkiln.graph import Graph, Node, rebuild
from tensorkiln.nn.modules import Module, listed
from tensorkiln.signature import Interface, Port, Slot, input_slots
from tensorkiln.tensor import Tensor

Chooser = Callable[[Mapping[str, Sequence[str]]], list[str]]  # from each weight's other names

_INITIALIZER = "initializer '{}'"  # the origin of a weight


class ProgramModule(Module):
    """Calls a program, with some of its weights as parameters. The others stay compiled in.

    `model` is a `Program`, or anything that `parse_onnx` takes. `trainable` has patterns such as
    "*layer.5*", each of which picks weights by their own names or by those of nodes that read them.
    """

    def __init__(self, model: Any, trainable: str | Iterable[str] = "*") -> None:
        patterns = [trainable] if isinstance(trainable, str) else list(trainable)

        def choose(weights: Mapping[str, Sequence[str]]) -> list[str]:
            found: set[str] = set()
            for pattern in patterns:
                matches = [n for n, others in weights.items() if _matches(pattern, [n, *others])]
                if not matches:
                    names = listed(list(weights)) or "none"
                    raise InputError(f"No weight matches {pattern!r}. The model has {names}.")
                found.update(matches)
            return [name for name in weights if name in found]

        reread = compilation.with_weights_as_inputs(model, choose)
        graph, names = reread or _with_constants_as_inputs(model._graph, choose)
        slots = {slot.name: slot for slot in input_slots(graph.inputs, graph.interface)}
        self._weights = {name: Tensor(slots[name].default, requires_grad=True) for name in names}
        self._inputs = [name for name in slots if name not in self._weights]
        self._program = Program(_without_defaults(graph, names))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """It takes and gives what the program does."""
        if len(args) == 1 and isinstance(args[0], Mapping):
            return self._program({**args[0], **kwargs, **self._weights})
        given = dict(zip(self._inputs, args, strict=False))
        if len(args) > len(self._inputs) or not given.keys().isdisjoint(kwargs):
            raise InputError(f"The program takes each of these once: {', '.join(self._inputs)}.")
        outputs = self._program({**given, **kwargs, **self._weights})
        return outputs[0] if len(outputs) == 1 else outputs

    def to_program(self) -> Program:
        """The model with its own inputs and outputs, and the weights as they are now."""
        graph = self._program._graph
        new = {
            node: _weight(name, self._weights[name].numpy())
            for node in graph.nodes
            if node.op is ops.INPUT and (name := node.attrs["name"]) in self._weights
        }
        graph = graph.with_nodes(rebuild(graph.nodes, new=new))
        ports = [port for port in graph.inputs if port.name not in self._weights]
        slots = input_slots(graph.inputs, graph.interface)
        return Program(_with_inputs(graph, ports, [x for x in slots if x.name in self._inputs]))

    def _members(self) -> Mapping[str, object]:
        others = {name: member for name, member in vars(self).items() if name != "_weights"}
        return others | self._weights


def _matches(pattern: str, names: Iterable[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for name in names)


def _weight(name: str, value: Array) -> Node:
    node = ops.constant(value)
    node.origin = _INITIALIZER.format(name)
    return node


def _with_constants_as_inputs(graph: Graph, choose: Chooser) -> tuple[Graph, list[str]]:
    """For a program without its ONNX file. A constant that had no name there gets a number."""
    before, after = _INITIALIZER.split("{}")
    taken = {port.name for port in graph.inputs}
    constants: dict[str, Node] = {}
    for node in graph.nodes:
        if node.op is ops.CONSTANT and dtypes.is_float(node.dtype) and node.rank:
            name = node.origin.removeprefix(before).removesuffix(after)
            is_named = node.origin.startswith(before) and name not in taken
            if is_named or node.size != 1:
                taken.add(name)
                constants[name if is_named else f"constant.{len(constants)}"] = node
    names = choose({name: node.origins for name, node in constants.items()})
    new = {constants[name]: ops.graph_input(name, *constants[name].type) for name in names}
    ports = [Port(name, *constants[name].type) for name in names]
    slots = [
        Slot(x.name, "tensor", (x.name,), x.dtype, default=constants[x.name].attrs["value"])
        for x in ports
    ]
    opened = graph.with_nodes(rebuild(graph.nodes, new=new))
    own = input_slots(graph.inputs, graph.interface)
    return _with_inputs(opened, [*graph.inputs, *ports], [*own, *slots]), names


def _without_defaults(graph: Graph, names: Sequence[str]) -> Graph:
    slots = input_slots(graph.inputs, graph.interface)
    required = [replace(slot, default=None) if slot.name in names else slot for slot in slots]
    return _with_inputs(graph, graph.inputs, required)


def _with_inputs(graph: Graph, ports: Sequence[Port], slots: Sequence[Slot]) -> Graph:
    outputs = graph.interface.outputs if graph.interface else input_slots(graph.output_ports, None)
    is_plain = all(slot.is_tensor and slot.default is None for slot in (*slots, *outputs))
    interface = None if is_plain else Interface(tuple(slots), outputs)
    return replace(graph, inputs=tuple(ports), interface=interface)
