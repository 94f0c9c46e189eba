"""`kiln compile`: save a model as an executable that starts at once."""

import time
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

import tensorkiln as kiln
from tensorkiln.cli import options, quantizing
from tensorkiln.cli.printing import format_bytes, format_seconds, print_json, say


class Format(StrEnum):
    MSGPACK = "msgpack"
    JSON = "json"


Output = Annotated[Path, typer.Option("--output", "-o", metavar="OUT.kiln", help="Where to save.")]
FileFormat = Annotated[Format, typer.Option("--format", help="Only msgpack can be mapped.")]


def compile(
    model: options.Model,
    output: Output,
    dims: options.Dims = None,
    shapes: options.Shapes = None,
    target: options.Target = "cpu",
    mode: quantizing.Quantize = None,
    calibration: quantizing.Calibration = None,
    file_format: FileFormat = Format.MSGPACK,
    as_json: options.Json = False,
) -> None:
    """Compile a model, and save it as one file."""
    from tensorkiln.compiler import find_target

    find_target(target)  # slips are reported before a download or a long compile
    if not output.parent.is_dir():
        raise typer.BadParameter(f"there is no folder '{output.parent}'.", param_hint="--output")
    quantizing.check_options(mode, calibration)
    choice = options.choose_model(model, dims, shapes)
    start = time.perf_counter()
    program = choice.parse()
    quantized = quantizing.quantize(program, mode, calibration) if mode else None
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
