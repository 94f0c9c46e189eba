"""Runs ONNX's node tests through `onnx.backend.test`, at their own tolerances, and counts them.

    python tools/conformance.py [PATTERN] [--workers N] [--interpret] [--target TARGET]

A test may fail only if `conformance_failures.toml` lists it, and in the way that it says.
Tests run in worker processes, so one that crashes or hangs is reported and the rest go on.
"""

import argparse
import functools
import re
import sys
import tomllib
import unittest
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx.backend.test
from workers import Outcome, Tests, run_in_workers

from tensorkiln import ops, parse_onnx
from tensorkiln.compat import onnx_backend
from tensorkiln.graph import verify
from tensorkiln.runtime.interface import decode_outputs, encode_inputs

FAILURES = Path(__file__).with_name("conformance_failures.toml")


class Interpreted(onnx_backend.Backend):
    """Stands the interpreter in for generated code, which tests the importer alone, and quickly."""

    def __init__(self, model: onnx.ModelProto) -> None:
        program = parse_onnx(model)
        self._graph, self._names = program._graph, [spec.name for spec in program.inputs]
        verify(self._graph)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **_: Any) -> Any:
        return cls(model)

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        graph, interface = self._graph, self._graph.interface
        given = encode_inputs(interface, graph.inputs, dict(zip(self._names, inputs, strict=True)))
        feeds = {port.name: np.asarray(given[port.name], port.dtype) for port in graph.inputs}
        results = ops.interpret(graph, feeds)
        return list(decode_outputs(interface, results) if interface else results.values())


def node_tests(backend: Any) -> Tests:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some expected values overflow on purpose
        suite = onnx.backend.test.BackendTest(backend).test_cases["OnnxBackendNodeModelTest"]
    names = unittest.defaultTestLoader.getTestCaseNames(suite)
    return {n.removesuffix("_cpu"): getattr(suite(n), n) for n in names if n.endswith("_cpu")}


@functools.cache
def listed_failures() -> dict[str, str]:
    """How each test that is known to fail does so."""
    groups = tomllib.loads(FAILURES.read_text())["failure"]
    return {name: group["outcome"] for group in groups for name in group["tests"]}


def is_surprise(name: str, outcome: Outcome) -> bool:
    listed = listed_failures().get(name, "passes")
    return outcome.kind not in (("differs", "passes") if listed == "may differ" else (listed,))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pattern", nargs="?", default="", help="run the tests whose names match")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--interpret", action="store_true", help="compile nothing")
    parser.add_argument("--target", default="cpu", help="on a GPU, tests of text are refused")
    options = parser.parse_args()

    prepare = functools.partial(onnx_backend.prepare, target=options.target)
    compiled = SimpleNamespace(prepare=prepare, supports_device=onnx_backend.supports_device)
    tests = node_tests(Interpreted if options.interpret else compiled)
    tests = {name: test for name, test in tests.items() if re.search(options.pattern, name)}
    if not tests:
        parser.error(f"no test matches {options.pattern!r}")
    counts, surprises = Counter[str](), 0
    for name, outcome in run_in_workers(tests, max(options.workers, 1)):
        counts[outcome.kind] += 1
        is_host_work = f"can't run on {options.target}:" in outcome.detail
        if is_surprise(name, outcome) and not is_host_work:
            surprises += 1
            print(f"{name} {outcome.kind}: {outcome.detail or 'take it off the list'}", flush=True)
    passed = counts["passes"]
    print(
        f"{passed} of {len(tests)} pass ({passed / len(tests):.1%}). Refused: {counts['refused']}."
        f" Different: {counts['differs']}. Crashed: {counts['crashes']}."
        f" Not as {FAILURES.name} says: {surprises}."
    )
    return int(surprises > 0)


if __name__ == "__main__":
    sys.exit(main())
