"""However a model is damaged, importing it gives a sound graph or one of our own errors."""

import os
import random
import re
import warnings

import numpy as np
import onnx
import pytest
from frontend.flows import parse
from onnx import helper, numpy_helper
from onnx.backend.test.loader import load_model_tests

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontend.onnx import import_model
from tensorkiln.frontend.onnx.operators import all_converters
from tensorkiln.frontend.onnx.toposort import subgraphs
from tensorkiln.graph import verify

ROUNDS = int(os.environ.get("KILN_TEST_DAMAGE_ROUNDS", 600))  # `make fuzz` takes more
NUMBERS = [0, 1, -1, 2, 3, -2, 5, 64, 2**31, 2**63 - 1, -(2**63)]


@pytest.fixture(scope="module")
def seeds():
    """The small node tests, with all but the first input held in the file."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = load_model_tests(kind="node")
    models = []
    for case in cases:
        proto = onnx.ModelProto.FromString(case.model.SerializeToString())
        for port, value in zip(proto.graph.input[1:], case.data_sets[0][0][1:], strict=True):
            if isinstance(value, np.ndarray | np.generic):
                proto.graph.initializer.append(
                    numpy_helper.from_array(np.asarray(value), port.name)
                )
        held = {tensor.name for tensor in proto.graph.initializer}
        for position in reversed(range(len(proto.graph.input))):
            if proto.graph.input[position].name in held:  # or else it is only a default
                del proto.graph.input[position]
        if proto.ByteSize() < 6000 and len(proto.graph.node) < 20:
            models.append(proto.SerializeToString())
    return models


def damage_bytes(serialized, rng):
    data = bytearray(serialized)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data))
        data[at] = rng.choice([rng.randrange(256), rng.randrange(8), data[at] ^ 1])
    return bytes(data)


def damage_meaning(serialized, rng):
    """Random bytes seldom get past protobuf, so also make well-formed nonsense."""
    proto = onnx.ModelProto.FromString(serialized)
    for _ in range(rng.randint(1, 2)):
        rng.choice([damage_node, damage_attribute, damage_input, damage_weights])(proto.graph, rng)
    return proto


def damage_node(graph, rng):
    node = rng.choice(graph.node)
    if rng.random() < 0.5:
        node.domain, _, node.op_type = rng.choice(sorted(all_converters())).rpartition(".")
        del node.attribute[:]
    else:
        node.input[:] = rng.choices([*node.input, ""], k=len(node.input) + rng.randint(0, 1))


def damage_attribute(graph, rng):
    node = rng.choice(graph.node)
    has_schema = not node.domain and onnx.defs.has(node.op_type)
    names = sorted(onnx.defs.get_schema(node.op_type).attributes) if has_schema else []
    numbers = rng.choices(NUMBERS, k=rng.randint(1, 4))
    value = rng.choice([numbers[0], numbers[0], numbers, float(numbers[0]), np.nan, "text"])
    node.attribute.append(helper.make_attribute(rng.choice(names or ["axis"]), value))


def damage_input(graph, rng):
    for port in graph.input[:1]:
        tensor = port.type.tensor_type
        if rng.random() < 0.3:
            tensor.elem_type = rng.randrange(14)
        elif rng.random() < 0.4 or not tensor.shape.dim:
            del tensor.shape.dim[rng.randint(0, 3) :]
        else:
            rng.choice(tensor.shape.dim).dim_value = rng.choice(NUMBERS)


def damage_weights(graph, rng):
    if graph.initializer:
        tensor = rng.choice(graph.initializer)
        shape = rng.choice([tuple(tensor.dims), tuple(tensor.dims), (), (0,), (1,), (2, 2)])
        values = np.reshape(rng.choices(NUMBERS, k=int(np.prod(shape))), shape)
        dtype = rng.choice([np.int64, np.int64, np.float32, np.bool_])
        tensor.CopyFrom(numpy_helper.from_array(values.astype(dtype), tensor.name))


def damage_ports(graph, rng):
    ports = rng.choice([graph.input, graph.output])
    if ports and rng.random() < 0.4:
        del ports[rng.randrange(len(ports))]
    elif ports:
        names = [value.name for value in graph.input] + [node.output[0] for node in graph.node]
        rng.choice([ports.add, lambda: rng.choice(ports)])().name = rng.choice(names)


def damage_wiring(graph, rng):
    names = [value.name for value in graph.input] + [node.output[0] for node in graph.node]
    if inputs := rng.choice(graph.node).input:
        inputs[rng.randrange(len(inputs))] = rng.choice(names)


def damage_any_subgraph(serialized, rng):
    proto = onnx.ModelProto.FromString(serialized)
    graphs = [proto.graph]
    for graph in graphs:
        graphs += [inner for node in graph.node for inner in subgraphs(node)]
    damages = [damage_node, damage_attribute, damage_input, damage_ports, damage_wiring]
    for _ in range(rng.randint(1, 2)):
        rng.choice(damages)(rng.choice(graphs), rng)
    return proto


TANGLED = """(int64 n, bool c, float[k, m] x, seq(float[?]) s, optional(float[2]) o)
        => (float[] y, seq(float[]) t, float[] z) <int64[1] one = {1}> {
    h, t, stack = Loop(n, c, x, s) <body = b (int64 i, bool go, float[] p, seq(float[]) q)
            => (bool on, float[] wider, seq(float[]) longer, float total) {
        on = OptionalHasElement(o)
        wider = Concat<axis = 0>(p, x)
        total = ReduceSum<keepdims = 0>(wider)
        longer = SequenceInsert(q, total)
    }>
    either = If(c) <then_branch = t () => (float[] a) { a = Squeeze(h, one) },
                    else_branch = e () => (float[] d) { d = Identity(h) }>
    y = Relu(either)
    pieces = SplitToSequence(x, n)
    z = ConcatFromSequence<axis = 0>(pieces)
}"""


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("damage", [damage_bytes, damage_meaning])
def test_damage_gives_only_our_errors(seeds, damage):
    assert_sound_or_refused(seeds, damage, ROUNDS)


@pytest.mark.filterwarnings("ignore")
def test_damage_to_control_flow_gives_only_our_errors(seeds):
    flows = [model for model in seeds if re.search(b"body|branch|Sequence|Optional", model)]
    flows += [parse(TANGLED).SerializeToString()] * 10
    assert_sound_or_refused(flows, damage_any_subgraph, ROUNDS // 10)


def assert_sound_or_refused(seeds, damage, rounds):
    for seed in range(rounds):
        rng = random.Random(seed)
        try:
            graph = import_model(damage(rng.choice(seeds), rng))
        except (ModelError, UnsupportedError):
            continue
        verify(graph)
