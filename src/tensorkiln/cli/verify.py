"""`kiln verify`: compare compiled code with a reference, and find where they part."""

import math
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Annotated, Any

import typer

import tensorkiln as kiln
from tensorkiln.cli import options, peers
from tensorkiln.cli.blaming import Culprit, first_difference
from tensorkiln.cli.comparing import Difference, difference
from tensorkiln.cli.job import Job, prepare
from tensorkiln.cli.printing import print_json, print_table, say
from tensorkiln.runtime.interface import decode_outputs

RESULTS_DIFFER = 1


class Reference(StrEnum):
    INTERPRETER = "interpreter"
    ONNXRUNTIME = "onnxruntime"


_TITLES = {Reference.INTERPRETER: "the NumPy interpreter", Reference.ONNXRUNTIME: "ONNX Runtime"}

Against = Annotated[Reference, typer.Option("--against", help="What to compare with.")]
Tolerance = Annotated[
    float,
    typer.Option(
        "--tolerance",
        metavar="X",
        help="The largest difference allowed, as a share of an output's largest magnitude.",
    ),
]


def verify(
    model: options.Model,
    against: Against = Reference.INTERPRETER,
    tolerance: Tolerance = 1e-3,
    inputs: options.Inputs = None,
    dims: options.Dims = None,
    shapes: options.Shapes = None,
    target: options.Target = "cpu",
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Check a model's results, and name the first node that differs."""
    if not 0 <= tolerance < math.inf:
        raise typer.BadParameter("it must be finite, and not negative.", param_hint="--tolerance")
    if against is Reference.ONNXRUNTIME:
        peers.import_onnxruntime()  # if it is missing, say so before a long compile
    job = prepare(options.choose_model(model, dims, shapes), inputs, target, threads)
    check = _Check(job, against, tolerance)
    differences = check.compare(job.program, job.executable)
    wrong = list(check.too_large(differences))
    can_blame = wrong and not job.model.is_saved  # only an ONNX file has values to probe by name
    culprit = first_difference(job.model.path, wrong, check.probe) if can_blame else None

    if as_json:
        print_json(job.report() | check.report(differences, culprit))
    else:
        job.print_heading()
        check.print_report(differences, culprit)
    if wrong:
        raise typer.Exit(RESULTS_DIFFER)


@dataclass(frozen=True)
class _Check:
    job: Job
    against: Reference
    tolerance: float

    def compare(self, program: kiln.Program, executable: kiln.Executable) -> dict[str, Difference]:
        ours = executable.run(self.job.feeds)
        expected = self._expected(program)
        return {name: difference(value, expected[name]) for name, value in ours.items()}

    def too_large(self, differences: dict[str, Difference]) -> dict[str, Difference]:
        return {name: found for name, found in differences.items() if found.error > self.tolerance}

    def probe(self, values: list[str]) -> dict[str, Difference]:
        program, original = self.job.model.parse(values), self.job.executable
        executable = kiln.compile(program, target=original.target, threads=original.threads)
        return self.too_large(self.compare(program, executable))

    def _expected(self, program: kiln.Program) -> dict[str, Any]:
        from tensorkiln import ops

        job = self.job
        if self.against is Reference.INTERPRETER:
            interface = program._graph.interface
            results = ops.interpret(program._graph, job.feeds_by_port(program._graph))
            return (
                results if interface is None else dict(decode_outputs(interface, results).items())
            )
        names = [spec.name for spec in program.outputs]
        extra = () if program is job.program else names
        session = peers.onnxruntime_session(job.model.path, job.executable.threads, extra)
        with peers.blaming_onnxruntime():
            return dict(zip(names, session.run(names, job.feeds), strict=True))

    def report(self, differences: dict[str, Difference], culprit: Culprit | None) -> dict[str, Any]:
        wrong = self.too_large(differences)
        return {
            "against": self.against,
            "tolerance": self.tolerance,
            "matches": not wrong,
            "outputs": [
                {"name": name, "matches": name not in wrong} | asdict(found)
                for name, found in differences.items()
            ],
            "first_difference": culprit and asdict(culprit),
        }

    def print_report(self, differences: dict[str, Difference], culprit: Culprit | None) -> None:
        wrong, title = self.too_large(differences), _TITLES[self.against]
        rows = (
            (name, f"{found.error:.1e}", f"differs: {found.detail}" if name in wrong else "matches")
            for name, found in differences.items()
        )
        print_table(("output", "error", "result"), rows, numeric=["error"])
        if wrong:
            say(f"The results differ from those of {title} by more than {self.tolerance:g}.")
        else:
            say(f"Every output matches {title} within {self.tolerance:g}.")
        if culprit:
            say(f"The first to differ is {culprit.node}.")
            say(f"  Its output '{culprit.value}' has {culprit.difference.detail}.")
            if culprit.only_when_fused:
                say("  It differs only when it is fused with the nodes before it.")
