"""Compile the big models for GPUs, and have ptxas and LLVM's tools check the code. Needs no GPU.

It fails if a model doesn't compile, if a tool objects, or if a matmul, convolution or attention
kernel spills a register.
"""

import argparse
import re
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import tensorkiln as kiln
from benchmarks import zoo
from tensorkiln import dtypes
from tensorkiln.codegen.gpu import Resources, kernel_resources, tools

TARGETS = ("amdgpu:gfx942", "amdgpu:gfx1100", "cuda:sm_90")
MUST_NOT_SPILL = ("matmul", "conv", "depthwise", "attention")


def spills(kernel: Resources) -> int:
    return kernel.spills + (kernel.scalar_spills or 0)


def objections(code_object: bytes, kernels: Sequence[Resources]) -> Iterator[str]:
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(code_object)
        listing = tools.run(tools.llvm_tool("llvm-objdump"), "--disassemble", file.name)
        notes = tools.run(tools.llvm_tool("llvm-readelf"), "--notes", file.name)
    names = [kernel.kernel for kernel in kernels]
    if re.findall(r"<(\w+)>:", listing) != names or re.search(r"unknown|invalid|\.long", listing):
        yield "llvm-objdump can't disassemble all of it"
    if re.findall(r"\.symbol: +(\w+)\.kd", notes) != names:
        yield "llvm-readelf can't read the metadata"


def check(model: str, program: kiln.Program, target: str) -> list[str]:
    """Prints the model's row, and gives what is wrong."""
    start = time.perf_counter()
    image = kiln.compile(program, target=target)._image
    seconds = time.perf_counter() - start
    binary = image.device_code.binary
    kernels = kernel_resources(binary, image.target)  # for PTX, this runs ptxas
    faults = list(objections(binary, kernels)) if image.target.kind == "amdgpu" else []
    spilling = [kernel for kernel in kernels if spills(kernel)]
    most = max((kernel.registers for kernel in kernels), default=0)
    print(f"{model:17}{target:16}{seconds:8.1f}{len(kernels):9}{most:11}{len(spilling):10}")
    for kernel in spilling:
        if kernel.kernel.startswith(MUST_NOT_SPILL):
            scalars = f" and {kernel.scalar_spills} scalar ones" if kernel.scalar_spills else ""
            faults.append(f"{kernel.kernel} spills {kernel.spills} registers{scalars}")
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL")
    parser.add_argument("--target", action="append", help=f"by default, {', '.join(TARGETS)}")
    arguments = parser.parse_args()
    models = zoo.chosen_models(parser, arguments.models)
    if not all([tools.find_ptxas(), *map(tools.llvm_tool, ("llvm-objdump", "llvm-readelf"))]):
        sys.exit("This needs ptxas, llvm-objdump and llvm-readelf: run `make gpu-tools`.")
    failures = 0
    print(f"{'model':17}{'target':16}{'seconds':>8}{'kernels':>9}{'registers':>11}{'spilling':>10}")
    for model in models:
        program = kiln.parse_onnx(zoo.path_of(model))
        if any(spec.dtype == dtypes.string for spec in program.inputs):
            print(f"{model:17}takes strings, which no GPU target does")
            continue
        for target in arguments.target or TARGETS:
            try:
                faults = check(model, program, target)
            except kiln.UnsupportedError as error:
                print(f"{model:17}{target}")
                faults = [str(error)]
            print("".join(f"  FAILED: {fault}\n" for fault in faults), end="", flush=True)
            failures += bool(faults)
    sys.exit(f"{failures} of the compiles failed their checks" if failures else None)


if __name__ == "__main__":
    main()
