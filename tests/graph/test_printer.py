from harness import HOST, graph_of, weight

from tensorkiln import ops
from tensorkiln.compiler import fused_graph
from tensorkiln.graph import format_fused, format_graph


def test_a_graph_shows_its_interface_requirements_and_nodes():
    graph = graph_of(lambda x: -ops.matmul(x, weight(3, 4)), x=("n", "k"))
    assert format_graph(graph).splitlines() == [
        "input x: float32 (n, k)",
        "require k == 3",
        "%0: float32[n, k] = input(name='x')",
        "%1: float32[3, 4] = constant(value=...)",
        "%2: float32[n, 4] = matmul(%0, %1)",
        "%3: float32[n, 4] = neg(%2)",
        "output y = %3",
    ]


def test_a_fused_graph_shows_its_groups_and_regions():
    graph = graph_of(lambda x: -ops.matmul(ops.softmax(-ops.matmul(x, x), 1), x), x=(3, 3))
    assert format_fused(fused_graph(graph, HOST)).splitlines() == [
        "%0: float32[3, 3] = input(name='x')",
        "g0: float32[3, 3], stored as axes (0, 1) = {",
        "    t0: float32[3, 3] = attention(%0, %0, %0,"
        " score={%1: float32[] = neg($0); return %1}, weight={return $0})",
        "    t1: float32[3, 3] = neg(t0)",
        "}",
        "output y = g0",
    ]
