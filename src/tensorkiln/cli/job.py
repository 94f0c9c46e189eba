"""What `run`, `bench` and `verify` all start with: a compiled model, and inputs for it."""

import time
from dataclasses import dataclass
from typing import Any

import tensorkiln as kiln
from tensorkiln.cli.arrays import read_inputs
from tensorkiln.cli.feeds import complete_feeds
from tensorkiln.cli.options import ModelChoice
from tensorkiln.cli.printing import counted, format_seconds, print_table, say
from tensorkiln.dtypes import Array

MOST_INPUTS_SHOWN = 8


@dataclass(frozen=True)
class Job:
    model: ModelChoice
    program: kiln.Program
    executable: kiln.Executable
    feeds: dict[str, Array]
    given: frozenset[str]
    compile_seconds: float

    def report(self) -> dict[str, Any]:
        """The part of a JSON report that says what was run."""
        return {
            "target": self.executable.target,
            "threads": self.executable.threads,
            "compile_seconds": self.compile_seconds,
            "inputs": [
                {"name": name, "dtype": str(x.dtype), "shape": x.shape, "given": name in self.given}
                for name, x in self.feeds.items()
            ],
        }

    def print_heading(self) -> None:
        took = format_seconds(self.compile_seconds)
        threads = counted(self.executable.threads, "thread")
        say(f"Compiled for {self.executable.target} in {took}. Running on {threads}.\n")
        rows: list[tuple[object, ...]] = [
            (name, x.dtype, x.shape, "given" if name in self.given else "made up")
            for name, x in self.feeds.items()
        ]
        if len(rows) > MOST_INPUTS_SHOWN + 1:
            rows[MOST_INPUTS_SHOWN:] = [(f"and {len(rows) - MOST_INPUTS_SHOWN} more",)]
        print_table(("input", "dtype", "shape", "values"), rows)


def prepare(model: ModelChoice, inputs: list[str] | None, target: str, threads: int | None) -> Job:
    start = time.perf_counter()
    program = model.parse()
    seconds = time.perf_counter() - start
    # Before compiling, so that a misspelt file is reported at once.
    given = read_inputs(inputs or (), [spec.name for spec in program.inputs])
    start = time.perf_counter()
    executable = model.compile(program, target, threads)
    seconds += time.perf_counter() - start
    feeds = complete_feeds(program, executable, given)
    in_order = {spec.name: feeds[spec.name] for spec in program.inputs}
    return Job(model, program, executable, in_order, frozenset(given), seconds)
