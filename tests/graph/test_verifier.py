from dataclasses import replace

import pytest
from harness import HOST, graph_of

from tensorkiln import ops
from tensorkiln.compiler import fused_graph
from tensorkiln.dtypes import float32, int32
from tensorkiln.graph import Graph, Layout, Region, verify, verify_fused
from tensorkiln.signature import Port
from tensorkiln.symbolic import Condition, Symbol

n, m = Symbol("n"), Symbol("m")
PORT = Port("x", float32, (n, n))
x = ops.graph_input("x", float32, (n, n))


def attention_scored_by(result):
    score = ops.parameter(float32)
    return ops.ATTENTION(x, x, x, score=Region((score,), result), weight=Region((score,), score))


@pytest.mark.parametrize(
    ("graph", "fault"),
    [
        (Graph((PORT, PORT), {"y": x}), "two inputs share a name"),
        (Graph((Port("x", float32, (n, n + 1)),), {}), "an input size is a formula"),
        (Graph((PORT,), {}, (Condition(n, "==", m, ""),)), "is unbound"),
        (Graph((PORT,), {"y": ops.iota(m)}), "m, which no input sets"),
        (Graph((PORT,), {"y": replace(-x, dtype=int32)}), "should have type"),
        (Graph((replace(PORT, dtype=int32),), {"y": x}), "matches no declared input"),
        (Graph((PORT,), {"y": ops.parameter(float32)}), "outside its region"),
        (Graph((PORT,), {"y": attention_scored_by(ops.parameter(float32))}), "from outside"),
    ],
)
def test_a_faulty_graph(graph, fault):
    with pytest.raises(AssertionError, match=fault):
        verify(graph)


def test_a_faulty_fused_graph():
    fused = fused_graph(graph_of(lambda x: (y := ops.exp(-x), y + 1), x=(2, 3)), HOST)
    first, second = fused.groups
    faults = {
        "isn't stored yet": {"groups": (second, first)},
        "lacks an operand": {"groups": (replace(first, nodes=first.nodes[1:]), second)},
        "bad layout": {"layouts": {**fused.layouts, first.root: Layout((0, 0))}},
        "no group writes": {"groups": (first,)},
        "share a buffer": {"outputs": {"a": first.root, "b": first.root}},
    }
    verify_fused(fused)
    for fault, changes in faults.items():
        with pytest.raises(AssertionError, match=fault):
            verify_fused(replace(fused, **changes))
