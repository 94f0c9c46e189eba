"""Kernels with every instruction and dtype make binaries that other people's tools accept."""

import re
from functools import cache

import gpu_kernels
import pytest
from gpu_tools import AMD, GFX1100, NVIDIA, SM_90, each, need, need_compiler

from tensorkiln import dtypes, loops
from tensorkiln.codegen.gpu import device_binary, device_module, kernel_resources, tools
from tensorkiln.codegen.gpu.limits import HOST_ONLY
from tensorkiln.loops.ir import EFFECTS, PURE

KERNELS = gpu_kernels.every_kernel()
NAMES = [kernel.name for kernel in KERNELS]
OLDEST, NEWEST = NVIDIA[0], NVIDIA[-1]


@cache
def binary_for(target):
    need_compiler(target)
    return device_binary(device_module(KERNELS, target), target)


@pytest.fixture
def read(target, tmp_path):
    """What one of LLVM's tools prints about the code object."""
    path = tmp_path / "kernels.hsaco"
    path.write_bytes(binary_for(target))
    return lambda tool, *options: tools.run(need(tool), *options, path)


def test_the_kernels_leave_out_only_what_a_gpu_lacks():
    for kernel in KERNELS:
        loops.verify(kernel)
    used = {value.op for kernel in KERNELS for value in kernel.instructions()}
    assert (PURE | EFFECTS) - used == HOST_ONLY


@each(OLDEST, SM_90, NEWEST)
def test_ptxas_assembles_every_kernel(target):
    report = tools.assemble(need("ptxas"), binary_for(target), target.cpu)
    assert sorted(re.findall(r"Compiling entry function '(\w+)'", report)) == sorted(NAMES)
    assert "warning" not in report
    assert b".extern" not in binary_for(target)


@each(*AMD)
def test_every_instruction_disassembles(read):
    text = read("llvm-objdump", "--disassemble")
    assert re.findall(r"<(\w+)>:", text) == NAMES
    assert text.count("s_endpgm") >= len(NAMES)
    assert not re.search(r"unknown|invalid|\.long|warning", text, re.IGNORECASE)


@each(*AMD)
def test_a_code_object_is_a_library_that_needs_nothing(target, read):
    header = read("llvm-readelf", "--file-header")
    for field in (r"Type:\s+DYN", r"OS/ABI:\s+(AMDGPU - HSA|40)", r"ABI Version:\s+3", target.cpu):
        assert re.search(field, header)
    symbols = re.findall(r"(\S) (\S+)\n", read("llvm-nm", "--dynamic"))
    assert set(symbols) == {pair for x in NAMES for pair in (("T", x), ("R", f"{x}.kd"))}
    assert "no relocations" in read("llvm-readelf", "--relocations")


@each(*AMD)
def test_llvm_reads_the_same_metadata_as_we_do(target, read):
    notes = read("llvm-readelf", "--notes")
    ours = kernel_resources(binary_for(target), target)
    assert re.findall(r"\.symbol: +(\w+)\.kd", notes) == [x.kernel for x in ours] == NAMES
    assert re.findall(r"\.vgpr_count: +(\d+)", notes) == [str(x.registers) for x in ours]
    assert set(re.findall(r"\.wavefront_size: +(\d+)", notes)) == {str(target.wave)}


@each(GFX1100)
def test_a_descriptor_asks_only_for_what_its_kernel_needs(target, read):
    text = read("llvm-objdump", "--disassemble-all", "--section=.rodata")
    descriptors = dict(
        re.findall(r"\.amdhsa_kernel (\w+)(.*?)\.end_amdhsa_kernel", text, re.DOTALL)
    )
    for kernel in kernel_resources(binary_for(target), target):
        fields = {
            k: int(v) for k, v in re.findall(r"\.amdhsa_(\w+) (\d+)", descriptors[kernel.kernel])
        }
        assert {x for x in fields if x.startswith("user_sgpr_") and fields[x]} <= {
            "user_sgpr_kernarg_segment_ptr",
            "user_sgpr_count",
        }
        assert fields["kernarg_size"] == kernel.argument_bytes
        assert fields["group_segment_fixed_size"] == kernel.shared_bytes
        assert fields["next_free_vgpr"] >= kernel.registers
        assert not fields["enable_private_segment"] or kernel.kernel.startswith("cooperation")
        assert any(x.hidden for x in kernel.arguments) == (kernel.kernel == "miscellany")


@each(GFX1100, SM_90)
def test_the_same_kernels_give_the_same_bytes(target):
    need_compiler(target)
    modules = (device_module([gpu_kernels.cooperation(dtypes.int8)], target) for _ in range(2))
    assert len({device_binary(module, target) for module in modules}) == 1
