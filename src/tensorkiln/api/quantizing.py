"""Trading precision for size and speed, and measuring what that cost."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, get_args

import numpy as np

from tensorkiln.api.compilation import ModelSource, compile, parse_onnx
from tensorkiln.api.deviation import Deviation, OutputError
from tensorkiln.api.program import Program
from tensorkiln.errors import InputError

if TYPE_CHECKING:
    from tensorkiln.api.executable import Executable
    from tensorkiln.graph import Graph, Node
    from tensorkiln.runtime.outputs import Outputs

Mode: TypeAlias = Literal[
    "float16", "bfloat16", "int8-weights", "int4-weights", "int8", "w8a8", "w4a8"
]
Batch: TypeAlias = Mapping[str, Any]

MODES: tuple[Mode, ...] = get_args(Mode)


@dataclass(frozen=True)
class QuantizationReport:
    """The error of each output, by name, and the size of the weights."""

    errors: dict[str, OutputError]
    bytes_before: int
    bytes_after: int
    batches: int


def quantize(
    program: Program | ModelSource, mode: Mode, *, calibration: Iterable[Batch] | None = None
) -> Program:
    """A new program whose large weights take fewer bits. Its inputs and outputs are the same.

    With "float16", "bfloat16", "int8-weights" and "int4-weights", arithmetic stays float32, and
    `calibration` is not read. With "int8", products are done in integers, and the ranges of their
    operands are measured on `calibration`: typical inputs, each a dict as `run` takes it.
    With "w8a8" and "w4a8", they are done in integers too, but each row's scales come from that row
    as the model runs, so nothing is calibrated.
    """
    from tensorkiln.formats.mapped_arrays import forget_source
    from tensorkiln.passes import quantization

    if mode not in MODES:
        raise InputError(f"There is no mode {mode!r}. Choose from {', '.join(MODES)}.")
    if mode == "int8" and calibration is None:
        raise InputError(
            "'int8' needs typical inputs, to measure the ranges of the activations on.\n"
            "  Give calibration=[{name: array, ...}, ...], or use 'int8-weights', which needs none."
        )
    graph = quantization.fold_weights(_as_program(program)._graph)
    peaks = _calibrate(graph, calibration) if mode == "int8" else {}
    return Program(quantization.quantize(graph, mode, peaks, forget_source))


def quantization_report(
    original: Program | ModelSource, quantized: Program, batches: Iterable[Batch]
) -> QuantizationReport:
    """Run both programs on this machine, on each dict of inputs, and compare their results."""
    from tensorkiln.passes.quantization import weight_bytes

    programs = _as_program(original), quantized
    names, others = ([spec.name for spec in program.outputs] for program in programs)
    if names != others:
        raise InputError(f"The original's outputs are {names}, but the other's are {others}.")
    executables = [compile(program) for program in programs]
    deviations = {name: Deviation() for name in names}
    count = 0
    for label, batch in _labelled(batches, "batches"):
        expected, actual = (_run(executable, batch, label) for executable in executables)
        for name, deviation in deviations.items():
            deviation.add(actual[name], expected[name])
        count += 1
    errors = {name: deviation.total() for name, deviation in deviations.items()}
    before, after = (weight_bytes(program._graph) for program in programs)
    return QuantizationReport(errors, before, after, count)


def _as_program(model: Program | ModelSource) -> Program:
    return model if isinstance(model, Program) else parse_onnx(model)


def _calibrate(graph: Graph, batches: object) -> dict[Node, float]:
    """The largest magnitude that each quantizable activation reaches."""
    from tensorkiln.passes import quantization

    activations = quantization.quantizable_activations(graph)
    if not activations:
        return {}
    probe = compile(Program(quantization.peak_probe(graph, activations)))
    peaks = np.zeros(len(activations))
    for label, batch in _labelled(batches, "calibration"):
        peaks = np.maximum(peaks, list(_run(probe, batch, label)))
        for x, peak in zip(activations, peaks, strict=True):
            if not math.isfinite(peak):
                place = x.origin or f"'{x.attrs.get('name', x.op)}'"
                raise InputError(f"{label} gives {peak} at {place}, so it has no range to measure.")
    return dict(zip(activations, peaks.tolist(), strict=True))


def _labelled(batches: object, argument: str) -> Iterator[tuple[str, Batch]]:
    """Each batch, with what messages call it. They are read once, and one at a time."""
    if isinstance(batches, Mapping | str) or not isinstance(batches, Iterable):
        raise InputError(
            f"{argument} must be an iterable of dicts of inputs, not {type(batches).__name__}.\n"
            "  For a single batch, write [{name: array, ...}]."
        )
    number = None
    for number, batch in enumerate(batches):
        label = f"{argument}[{number}]"
        if not isinstance(batch, Mapping):
            raise InputError(f"{label} must be a dict of inputs, not {type(batch).__name__}.")
        yield label, batch
    if number is None:
        raise InputError(f"{argument} is empty. Give at least one dict of inputs.")


def _run(executable: Executable, batch: Batch, label: str) -> Outputs:
    try:
        return executable.run(batch)
    except InputError as error:
        raise InputError(f"{label}: {error}") from None
