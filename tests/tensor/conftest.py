from collections import OrderedDict

import numpy as np
import pytest

from tensorkiln import compiler, ops
from tensorkiln.binding import bind_sizes
from tensorkiln.tensor import dynamic_shapes, realization


def forget_code(monkeypatch):
    monkeypatch.setattr(realization, "_compiled", OrderedDict())
    monkeypatch.setattr(dynamic_shapes, "_families", OrderedDict())


@pytest.fixture
def compiles(monkeypatch):
    """The graphs that are compiled, starting from nothing."""
    graphs, compile_graph = [], compiler.compile_graph

    def counting(graph, *args, **options):
        graphs.append(graph)
        return compile_graph(graph, *args, **options)

    monkeypatch.setattr(compiler, "compile_graph", counting)
    forget_code(monkeypatch)
    return graphs


class Interpreted:
    """An engine that needs no compile, and overwrites its inputs as the real one does."""

    def __init__(self, image, threads):
        self.graph, self.overwrites = image

    def run_in_order(self, arrays):
        graph = self.graph
        given = {port.name: x for port, x in zip(graph.inputs, arrays, strict=True)}
        bind_sizes(graph.inputs, [x.shape for x in given.values()], graph.input_requirements)
        results = {name: np.array(x, order="C") for name, x in ops.interpret(graph, given).items()}
        for output, name in self.overwrites.items():
            given[name][...] = results[output]
            results[output] = given[name]
        return list(results.values())


@pytest.fixture
def interpreted(monkeypatch):
    """For tests of the bookkeeping, which is the same whatever runs the graphs."""
    monkeypatch.setattr(compiler, "compile_graph", lambda graph, _, overwrites: (graph, overwrites))
    monkeypatch.setattr(dynamic_shapes, "Engine", Interpreted)
    forget_code(monkeypatch)
