"""`kiln compile`: save a model, quantized if that is asked for, as an executable."""

import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

import tensorkiln as kiln
from tensorkiln.api.quantizing import Mode, QuantizationReport
from tensorkiln.cli import options
from tensorkiln.cli.console import format_bytes, format_seconds, print_json, print_table, say
from tensorkiln.cli.files.inputs import read_inputs
from tensorkiln.cli.synthetic_inputs import complete_feeds
from tensorkiln.signature import ANY_RANK, TensorSpec

SAMPLES_PER_BATCH = 8  # so that a long file needs no more workspace than a short one
MAX_OUTPUTS_SHOWN = 8

Quantize = Annotated[
    Mode | None, typer.Option("--quantize", help="Store the large weights in fewer bits.")
]
Calibration = Annotated[
    Path | None,
    typer.Option(
        "--calibration",
        metavar="FILE.npz",
        help="Typical inputs, by name. The error is measured on them, and int8 needs them.",
    ),
]


class FileFormat(StrEnum):
    MSGPACK = "msgpack"
    JSON = "json"


Output = Annotated[Path, typer.Option("--output", "-o", metavar="OUT.kiln", help="Where to save.")]
FormatOption = Annotated[FileFormat, typer.Option("--format", help="Only msgpack can be mapped.")]


def compile(
    model: options.Model,
    output: Output,
    dims: options.Dims = None,
    shapes: options.Shapes = None,
    target: options.Target = "cpu",
    mode: Quantize = None,
    calibration: Calibration = None,
    file_format: FormatOption = FileFormat.MSGPACK,
    as_json: options.Json = False,
) -> None:
    """Compile a model, and save it as one file."""
    from tensorkiln.compiler import find_target

    find_target(target)  # slips are reported before a download or a long compile
    if not output.parent.is_dir():
        raise typer.BadParameter(f"there is no folder '{output.parent}'.", param_hint="--output")
    check_options(mode, calibration)
    choice = options.choose_model(model, dims, shapes)
    start = time.perf_counter()
    program = choice.parse()
    quantized = quantize(program, mode, calibration) if mode else None
    executable = kiln.compile(quantized.program if quantized else program, target=target)
    seconds = time.perf_counter() - start
    kiln.save(executable, output, file_format)

    size = output.stat().st_size
    if as_json:
        saved = {"output": str(output), "target": target, "bytes": size, "compile_seconds": seconds}
        print_json(saved | ({"quantization": quantized.report()} if quantized else {}))
    else:
        if quantized:
            quantized.print_report()
        took = format_seconds(seconds)
        say(f"Compiled for {target} in {took}. Wrote {output} ({format_bytes(size)}).")


@dataclass(frozen=True)
class Quantized:
    """If no inputs could be made up to measure the error on, `outcome` says why."""

    program: kiln.Program
    mode: Mode
    source: str
    outcome: QuantizationReport | str

    def report(self) -> dict[str, Any]:
        if isinstance(self.outcome, str):
            return {"mode": self.mode, "unmeasured": self.outcome}
        return {"mode": self.mode, "measured_on": self.source, **asdict(self.outcome)}

    def print_report(self) -> None:
        found = self.outcome
        if isinstance(found, str):
            say(f"Quantized to {self.mode}. To measure the error, give --calibration. {found}\n")
            return
        sizes = f"{format_bytes(found.bytes_before)} to {format_bytes(found.bytes_after)}"
        say(f"Quantized to {self.mode}. The weights went from {sizes}.")
        say(f"The error, on {self.source}:\n")
        worst_first = sorted(found.errors.items(), key=lambda item: -item[1].relative)
        shown = dict([next(iter(found.errors.items())), *worst_first])
        rows: list[tuple[str, ...]] = [
            (name, f"{error.largest:.3g}", f"{error.relative:.3g}") for name, error in shown.items()
        ]
        if len(rows) > MAX_OUTPUTS_SHOWN + 1:
            rows[MAX_OUTPUTS_SHOWN:] = [(f"and {len(rows) - MAX_OUTPUTS_SHOWN} no worse",)]
        print_table(("output", "largest", "relative"), rows, numeric=("largest", "relative"))


def check_options(mode: Mode | None, calibration: Path | None) -> None:
    if mode == "int8" and calibration is None:
        message = "int8 needs --calibration FILE.npz. int8-weights needs none."
        raise typer.BadParameter(message, param_hint="--quantize")
    if mode is None and calibration is not None:
        raise typer.BadParameter("it is only used with --quantize.", param_hint="--calibration")


def quantize(program: kiln.Program, mode: Mode, calibration: Path | None) -> Quantized:
    if calibration is not None:
        batches = _read_batches(calibration, program)
        quantized = kiln.quantize(program, mode, calibration=batches)
        report = kiln.quantization_report(program, quantized, batches)
        return Quantized(quantized, mode, str(calibration), report)
    quantized = kiln.quantize(program, mode)
    try:
        feeds = complete_feeds(kiln.compile(program), {})
    except kiln.InputError as error:
        return Quantized(quantized, mode, "nothing", str(error).splitlines()[0])
    report = kiln.quantization_report(program, quantized, [feeds])
    return Quantized(quantized, mode, "made-up inputs", report)


def _read_batches(path: Path, program: kiln.Program) -> list[dict[str, Any]]:
    """The file is one batch, unless every input is a plain tensor with as many samples."""
    specs = {spec.name: spec for spec in program.inputs}
    arrays = read_inputs([str(path)], program._graph.inputs, program._graph.interface).values
    if missing := [name for name, x in specs.items() if name not in arrays and not x.optional]:
        raise kiln.InputError(f"'{path}' has no array for the input '{missing[0]}'.")
    are_plain = all(x.kind == "tensor" and x.shape != ANY_RANK for x in specs.values())
    if not are_plain or arrays.keys() != specs.keys():
        return [arrays]
    lengths = {len(x) if x.ndim else 0 for x in arrays.values()}
    if len(lengths) != 1 or 0 in lengths:
        return [arrays]
    (length,) = lengths
    if all(x.ndim == len(specs[name].shape) + 1 for name, x in arrays.items()):
        return [{name: x[n, ...] for name, x in arrays.items()} for n in range(length)]
    step = _batch_size(specs) or length
    return [{name: x[n : n + step] for name, x in arrays.items()} for n in range(0, length, step)]


def _batch_size(specs: Mapping[str, TensorSpec]) -> int | None:
    """How many samples to run at once, if the first axis of every input can be taken for them."""
    firsts = {spec.shape[0] if spec.shape else 0 for spec in specs.values()}
    if fixed := {size for size in firsts if isinstance(size, int)}:
        return fixed.pop() if len(fixed) == 1 else None
    others = {size for spec in specs.values() for size in spec.shape[1:]}
    return None if firsts & others else SAMPLES_PER_BATCH
