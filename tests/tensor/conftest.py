import numpy as np
import pytest

from tensorkiln import compiler, ops
from tensorkiln.binding import bind_sizes
from tensorkiln.tensor import lowering, realization, sizes


@pytest.fixture
def compiles(monkeypatch):
    """The graphs that are compiled, starting from nothing."""
    graphs, compile_graph = [], compiler.compile_graph

    def counting(graph, *args, **options):
        graphs.append(graph)
        return compile_graph(graph, *args, **options)

    monkeypatch.setattr(compiler, "compile_graph", counting)
    monkeypatch.setattr(realization, "_compiled", type(realization._compiled)())
    sizes._lengths.clear()
    return graphs


class Interpreted:
    """An engine that needs no compile, and overwrites its inputs as the real one does."""

    def __init__(self, image, threads):
        self.graph, self.overwrites = image

    def run(self, given):
        graph = self.graph
        bind_sizes(graph.inputs, [x.shape for x in given.values()], graph.input_requirements)
        results = {name: np.array(x, order="C") for name, x in ops.interpret(graph, given).items()}
        for output, name in self.overwrites.items():
            given[name][...] = results[output]
            results[output] = given[name]
        return results.values()


@pytest.fixture
def interpreted(monkeypatch):
    """For tests of the bookkeeping, which is the same whatever runs the graphs."""
    monkeypatch.setattr(compiler, "compile_graph", lambda graph, _, overwrites: (graph, overwrites))
    monkeypatch.setattr(lowering, "Engine", Interpreted)
    monkeypatch.setattr(realization, "_compiled", type(realization._compiled)())
