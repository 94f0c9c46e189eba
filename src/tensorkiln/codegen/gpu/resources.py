"""Reads from a binary what each of its kernels takes, and what it uses up."""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from tensorkiln.codegen.gpu.tools import assemble, find_ptxas
from tensorkiln.errors import FormatError
from tensorkiln.targets import Target

REGISTER_BYTES = 4
NOTE_SEGMENT, METADATA_NOTE = 4, 32  # ELF's PT_NOTE, and NT_AMDGPU_METADATA


@dataclass(frozen=True)
class Argument:
    """Where an argument lies in the block that a launch passes. The runtime fills hidden ones."""

    name: str
    type: str
    offset: int
    size: int
    hidden: bool = False


@dataclass(frozen=True)
class Resources:
    """Shared memory is for a group, and the rest for a thread. Spills count 32-bit registers.

    PTX has no registers yet, so what only `ptxas` can tell is None where that isn't installed.
    Scalar registers are AMD's: a wave has one copy of each, and spills them to vector registers.
    """

    kernel: str
    group: tuple[int, ...]
    arguments: tuple[Argument, ...]
    argument_bytes: int
    shared_bytes: int
    registers: int | None = None
    spills: int | None = None
    stack_bytes: int | None = None
    scalar_registers: int | None = None
    scalar_spills: int | None = None


def kernel_resources(binary: bytes, target: Target) -> list[Resources]:
    if target.kind == "amdgpu":
        return list(map(_from_metadata, code_object_metadata(binary)["amdhsa.kernels"]))
    entries = binary.decode().split(".entry ")[1:]
    kernels = list(map(_from_ptx, entries))
    if not (ptxas := find_ptxas()):
        return kernels
    sections = assemble(ptxas, binary, target.cpu).split("Compiling entry function '")[1:]
    reports = {section.partition("'")[0]: section for section in sections}
    return [_assembled(kernel, reports[kernel.kernel]) for kernel in kernels]


def code_object_metadata(binary: bytes) -> Any:
    for kind, content in _notes(binary):
        if kind == METADATA_NOTE:
            return msgspec.msgpack.decode(content)
    raise FormatError("the code object has no metadata.")


def _notes(elf: bytes) -> Iterator[tuple[int, bytes]]:
    table, entry_bytes, entries = struct.unpack_from("<32xQ14xHH", elf)
    for entry in range(entries):
        kind, at, size = struct.unpack_from("<I4xQ16xQ", elf, table + entry * entry_bytes)
        end = at + size
        while kind == NOTE_SEGMENT and at < end:
            name_bytes, content_bytes, note = struct.unpack_from("<III", elf, at)
            at += 12 + _rounded_up(name_bytes, 4)
            yield note, elf[at : at + content_bytes]
            at += _rounded_up(content_bytes, 4)


def _rounded_up(offset: int, alignment: int) -> int:
    return offset + -offset % alignment


def _from_metadata(kernel: dict[str, Any]) -> Resources:
    arguments = (
        Argument(
            name=x.get(".name", x[".value_kind"]),
            type=x.get(".type_name", ""),
            offset=x[".offset"],
            size=x[".size"],
            hidden=x[".value_kind"].startswith("hidden_"),
        )
        for x in kernel.get(".args", ())
    )
    return Resources(
        kernel=kernel[".name"],
        group=tuple(kernel[".reqd_workgroup_size"]),
        arguments=tuple(arguments),
        argument_bytes=kernel[".kernarg_segment_size"],
        shared_bytes=kernel[".group_segment_fixed_size"],
        registers=kernel[".vgpr_count"],
        spills=kernel[".vgpr_spill_count"],
        stack_bytes=kernel[".private_segment_fixed_size"],
        scalar_registers=kernel[".sgpr_count"],
        scalar_spills=kernel[".sgpr_spill_count"],
    )


def _from_ptx(entry: str) -> Resources:
    """A parameter reads `.param .u32 k_param_0`, or `.param .align 2 .b8 k_param_0[2]`."""
    heading, _, body = entry.partition("{")
    arguments, end = [], 0
    pattern = r"\.param (?:\.align \d+ )?\.([a-z](\d+))( \.ptr)?.*? (\w+_param_\d+)(?:\[(\d+)\])?"
    for type, bits, is_pointer, name, count in re.findall(pattern, heading):
        size = int(bits) // 8 * int(count or 1)
        arguments.append(
            Argument(name, "pointer" if is_pointer else type, _rounded_up(end, size), size)
        )
        end = arguments[-1].offset + size
    # An array that LLVM has shrunk to one value is declared without a length.
    arrays = re.findall(r"\.shared \.align \d+ \.[a-z](\d+) [\w$]+(?:\[(\d+)\])?", body)
    return Resources(
        kernel=heading.partition("(")[0],
        group=tuple(map(int, heading.partition(".reqntid")[2].splitlines()[0].split(","))),
        arguments=tuple(arguments),
        argument_bytes=end,
        shared_bytes=sum(int(bits) // 8 * int(count or 1) for bits, count in arrays),
    )


def _assembled(kernel: Resources, report: str) -> Resources:
    def number(unit: str) -> int:
        match = re.search(rf"(\d+) {unit}", report)
        return int(match[1]) if match else 0

    return replace(
        kernel,
        shared_bytes=number("bytes smem"),
        registers=number("registers"),
        spills=number("bytes spill stores") // REGISTER_BYTES,
        stack_bytes=number("bytes stack frame"),
    )
