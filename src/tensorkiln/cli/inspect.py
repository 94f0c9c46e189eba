"""`kiln inspect`: what a model takes and gives, and what each stage of the compiler makes of it."""

from collections import Counter
from dataclasses import asdict
from enum import StrEnum
from typing import Annotated, Any

import typer

import tensorkiln as kiln
from tensorkiln.cli import options
from tensorkiln.cli.console import counted, format_bytes, print_json, print_table, say
from tensorkiln.signature import TensorSpec, input_slots, specs_of
from tensorkiln.symbolic import format_shape

_SIDES = {"inputs": "input", "defaults": "input with a default", "outputs": "output"}
_RESOURCES = (
    *("registers", "scalar_registers", "shared_bytes"),
    *("spills", "scalar_spills", "stack_bytes"),
)


class Stage(StrEnum):
    GRAPH = "graph"
    KERNELS = "kernels"
    LOOPS = "loops"
    LLVM = "llvm"
    ASM = "asm"


Show = Annotated[
    Stage | None, typer.Option("--show", help="Print the model as it is at this stage.")
]


def inspect(
    model: options.Model,
    show: Show = None,
    dims: options.Dims = None,
    shapes: options.Shapes = None,
    target: options.Target = "cpu",
    as_json: options.Json = False,
) -> None:
    """Show a model's inputs, outputs and size, or its code. For a GPU, also what kernels use."""
    from tensorkiln.compiler import find_target

    kind = find_target(target).kind  # a bad name is an error even where nothing is compiled
    choice = options.choose_model(model, dims, shapes)
    program = choice.parse()
    if show is None:
        summary = _summary(choice, program)
        if kind in ("amdgpu", "cuda"):
            summary["kernels"] = _gpu_kernels(program, target)
        (print_json if as_json else _print_summary)(summary)
    elif as_json:
        print_json({"stage": show, "target": target, "text": _listing(program, show, target)})
    else:
        say(_listing(program, show, target))


def _listing(program: kiln.Program, stage: Stage, target_name: str) -> str:
    from tensorkiln import compiler, graph, loops

    if stage is Stage.GRAPH:
        return str(program)
    if stage in (Stage.LLVM, Stage.ASM):
        executable = kiln.compile(program, target=target_name)
        return executable.llvm_ir() if stage is Stage.LLVM else executable.assembly()
    target = compiler.find_target(target_name)
    fused = compiler.fused_graph(program._graph, target)
    if stage is Stage.KERNELS:
        return graph.format_fused(fused)
    return "\n\n".join(map(loops.format_function, compiler.loop_functions(fused, target)))


def _summary(model: options.ModelChoice, program: kiln.Program) -> dict[str, Any]:
    from tensorkiln import ops
    from tensorkiln.frontend.onnx.files import open_model
    from tensorkiln.frontend.onnx.protos import text

    graph = program._graph
    nodes = list(graph.all_nodes())
    # Bodies that use one weight each have a node for it.
    weights = {id(x.attrs["value"]): x.attrs["value"] for x in nodes if x.op is ops.CONSTANT}
    slots = input_slots(graph.inputs, graph.interface)
    with_defaults = [slot for slot in slots if slot.default is not None]
    constants = [*weights.values(), *(slot.default for slot in slots if slot.default is not None)]
    calls = (node for node in nodes if node.op is ops.HOST_CALL)
    if not model.is_onnx:
        operators = Counter(node.op.name for node in nodes if node.op.kind != "source")
    else:
        operators = Counter(text(x.op_type) for x in open_model(model.snapshot).model.graph.node)
    return {
        "inputs": list(map(_describe, program.inputs)),
        "defaults": list(map(_describe, specs_of(with_defaults, graph.inputs))),
        "outputs": list(map(_describe, program.outputs)),
        "host_calls": [{"function": x.attrs["function"], "origin": x.origin} for x in calls],
        "weights": sum(array.size for array in constants),
        "weight_bytes": sum(array.nbytes for array in constants),
        "operators": dict(operators.most_common()),
        "metadata": program.metadata,
    }


def _gpu_kernels(program: kiln.Program, target: str) -> list[dict[str, Any]]:
    from tensorkiln.codegen.gpu import kernel_resources

    image = kiln.compile(program, target=target)._image
    assert image.device_code
    launches = Counter(step.kernel for step in image.steps)
    kernels = kernel_resources(image.device_code.binary, image.target)
    return [asdict(kernel) | {"launches": launches[kernel.kernel]} for kernel in kernels]


def _print_kernels(kernels: list[dict[str, Any]]) -> None:
    known = {key: key.replace("_", " ") for key in _RESOURCES if kernels[0][key] is not None}
    headings = ("launches", *known.values())
    rows = ([kernel[key] for key in ("kernel", "launches", *known)] for kernel in kernels)
    print_table(("kernel", *headings), rows, numeric=headings)
    if "registers" not in known:
        say("Registers and spills are settled by ptxas: `pip install nvidia-cuda-nvcc`.\n")


def _describe(spec: TensorSpec) -> dict[str, Any]:
    return {"name": spec.name, "dtype": spec.type, "shape": spec.shape}


def _print_summary(summary: dict[str, Any]) -> None:
    for side, heading in _SIDES.items():
        rows = ((x["name"], x["dtype"], format_shape(x["shape"])) for x in summary[side])
        print_table((heading, "dtype", "shape"), rows)
    print_table(("call into Python", "made by"), (call.values() for call in summary["host_calls"]))
    print_table(("metadata", "value"), summary["metadata"].items())
    if summary.get("kernels"):
        _print_kernels(summary["kernels"])
    operators = summary["operators"]
    kinds = ", ".join(f"{count} {name}" for name, count in operators.items())
    say(f"{counted(summary['weights'], 'weight')} in {format_bytes(summary['weight_bytes'])}")
    say(f"{counted(sum(operators.values()), 'node')}: {kinds or 'none'}")
