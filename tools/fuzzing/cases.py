"""Turns a seed into a model, inputs, expected results and a way to compile it, and checks them."""

from dataclasses import dataclass, replace

import numpy as np
import onnx

import tensorkiln as kiln
from fuzzing.operands import DTYPES, Operands
from fuzzing.recording import Unfit, Value
from fuzzing.steps import STEPS
from tensorkiln.collector import without_collections
from tensorkiln.compiler import compile_graph
from tensorkiln.runtime.host_target import host_target, why_not_runnable
from tensorkiln.targets import KIB, TARGETS, Target

MIN_NODES, MAX_NODES = 3, 13  # the last step may add a few more
ERROR_MARGIN = 4  # both engines round, and a perturbation only samples the worst case


@dataclass(frozen=True)
class Case:
    model: onnx.ModelProto
    runs: list[dict[str, np.ndarray]]
    outputs: list[Value]
    target: Target
    threads: int

    def check(self) -> None:
        graph = kiln.parse_onnx(self.model)._graph
        with without_collections():
            image = compile_graph(graph, self.target, verify=True)
        executable = kiln.Executable(image, self.threads)
        for binding, feeds in enumerate(self.runs):
            self.compare(binding, list(executable.run(feeds)))

    def compare(self, binding: int, results: list[np.ndarray]) -> None:
        for actual, y in zip(results, self.outputs, strict=True):
            expected, tolerance = y.arrays[binding], ERROR_MARGIN * y.errors[binding]
            what = f"{y.name} in run {binding}"
            if tolerance:
                np.testing.assert_allclose(
                    actual, expected, 0, tolerance, err_msg=what, strict=True
                )
            else:
                np.testing.assert_array_equal(actual, expected, what, strict=True)

    def __str__(self) -> str:
        target = self.target
        return (
            f"{target.name}, {target.vector_registers} vectors of {target.vector_bytes} bytes, "
            f"L1 {target.l1_bytes // KIB} KiB, L2 {target.l2_bytes // KIB} KiB, "
            f"{self.threads} threads"
        )


def case_of(seed: int) -> Case:
    g = Operands(seed)
    first = g.fresh(
        g.shape(g.pick((1, 2, 2, 2, 3, 3, 3, 4, 4, 4, 5))), g.pick(DTYPES), is_input=True
    )
    g.results.append(first)
    count = g.between(MIN_NODES, MAX_NODES)
    while len(g.nodes) < count:
        nodes, results = len(g.nodes), len(g.results)
        x = g.pick(g.results) if g.one_in(4) else g.results[-1]
        try:
            y = g.pick(STEPS)(g, x)
        except Unfit:
            del g.nodes[nodes:], g.results[results:]
        else:
            g.results.append(y)
    read = {name for node in g.nodes for name in node.input}
    made = {name for node in g.nodes for name in node.output}
    results = [y for y in dict.fromkeys(g.results) if y.name in made]
    outputs = [y for y in results if y.name not in read or g.one_in(6)]
    model = g.model(outputs)
    inputs = [g.values[x.name] for x in model.graph.input]
    runs = [{x.name: x.arrays[n] for x in inputs} for n in range(g.bindings)]
    return Case(model, runs, outputs, _target(g), g.pick((1, 1, 2, 2, 3, 4, 7)))


def _target(g: Operands) -> Target:
    """A seed draws the same numbers on any machine. One that lacks a target takes its schedules."""
    host = host_target()
    target = g.pick([host, host, *TARGETS.values()])
    if why_not_runnable(target):
        fields = ("vector_bytes", "vector_registers", "fused_multiply_add", "l1_bytes", "l2_bytes")
        target = replace(
            host, extensions=target.extensions, **{name: getattr(target, name) for name in fields}
        )
    if g.one_in(2):
        l1, l2 = g.pick((4, 8, 16, 24, 48, 64, 128)), g.pick((16, 64, 256, 1280, 2048))
        target = replace(target, l1_bytes=l1 * KIB, l2_bytes=max(l1, l2) * KIB)
    return target
