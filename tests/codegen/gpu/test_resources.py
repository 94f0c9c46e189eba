import itertools

import pytest
from gpu_kernels import GROUP, start
from gpu_tools import GFX942, GFX1100, SM_90, each, need, need_compiler

from tensorkiln import dtypes
from tensorkiln.codegen.gpu import device_binary, device_module, kernel_resources, resources
from tensorkiln.loops import Builder, ValueType, pointer_to


def resources_of(b, target):
    need_compiler(target)
    return kernel_resources(device_binary(device_module([b.function], target), target), target)[0]


def reversal():
    b, x, y, thread = start("reversal")
    ours = b.shared(dtypes.float32, GROUP)
    b.store(ours, thread, b.load(x, thread))
    b.barrier()
    b.store(y, thread, b.load(ours, GROUP - 1 - thread))
    return b


@each(GFX942, GFX1100, SM_90)
def test_each_argument_is_aligned_to_its_size(target):
    b = Builder("mixed", (8, 4, 2))
    scalars = (dtypes.bool_, dtypes.float16, dtypes.int8, dtypes.float32, dtypes.int16)
    values = [b.parameter(str(dtype), ValueType(dtype)) for dtype in scalars]
    out = b.parameter("out", pointer_to(dtypes.float64))
    for index, value in enumerate([*values, b.parameter("count")]):
        b.store(out, index, b.convert(value, dtypes.float64))
    kernel = resources_of(b, target)
    places = [(x.offset, x.size) for x in kernel.arguments]
    assert places == [(0, 1), (2, 2), (4, 1), (8, 4), (12, 2), (16, 8), (24, 8)]
    assert (kernel.kernel, kernel.group, kernel.argument_bytes) == ("mixed", (8, 4, 2), 32)


def test_a_code_object_names_its_arguments():
    arguments = resources_of(reversal(), GFX1100).arguments
    assert [(x.name, x.type) for x in arguments] == [("x", "float32*"), ("y", "float32*")]


def test_the_group_counts_are_hidden_arguments_on_amd():
    b, _, y, _ = start("counting", dtypes.int64)
    b.store(y, 0, b.group_count(1))
    hidden = [(x.name, x.offset) for x in resources_of(b, GFX1100).arguments if x.hidden]
    assert hidden[:3] == [(f"hidden_block_count_{x}", 16 + 4 * n) for n, x in enumerate("xyz")]


@each(GFX942, GFX1100, SM_90)
def test_a_small_kernel_uses_little(target):
    if target.kind == "cuda":
        need("ptxas")
    kernel = resources_of(reversal(), target)
    assert (kernel.shared_bytes, kernel.spills, kernel.stack_bytes) == (4 * GROUP, 0, 0)
    assert 0 < kernel.registers < 32


@each(GFX1100, SM_90)
def test_spills_are_counted(target):
    """In a group this large, a thread has fewer registers than these sums."""
    if target.kind == "cuda":
        need("ptxas")
    b, x, y, thread = start("crowded", group=(1024, 1, 1))
    sums = [b.variable(b.load(x, thread + n)) for n in range(260)]
    with b.range(b.size_parameter("count")):
        for total, other in itertools.pairwise([*sums, sums[0]]):
            total.set(total.get() * other.get())
    for n, total in enumerate(sums):
        b.store(y, thread + 1024 * n, total.get())
    kernel = resources_of(b, target)
    assert kernel.spills > 0
    assert kernel.stack_bytes > 0


@pytest.mark.parametrize("length", [8, 40])
def test_a_local_array_takes_no_shared_memory(length):
    b, x, y, thread = start("private")
    mine = b.local(dtypes.float32, length)
    with b.range(b.size_parameter("count")) as i:
        b.store(b.pointer(mine, dtypes.uint8), i, b.convert(b.load(x, i), dtypes.uint8))
    b.store(y, thread, b.load(mine, thread))
    assert resources_of(b, GFX942).shared_bytes == 0


@each(GFX942, GFX1100, SM_90)
def test_a_local_array_in_short_loops_stays_in_registers(target):
    if target.kind == "cuda":
        need("ptxas")
    b, x, y, thread = start("unrolled")
    mine = b.local(dtypes.float32, 8)
    with b.range(8) as i:
        b.store(mine, i, b.load(x, i * GROUP + thread))
    with b.range(8) as i:
        b.store(y, i * GROUP + thread, b.load(mine, 7 - i))
    assert resources_of(b, target).stack_bytes == 0


def test_without_ptxas_only_the_registers_are_unknown(monkeypatch):
    monkeypatch.setattr(resources, "find_ptxas", lambda: None)
    kernel = resources_of(reversal(), SM_90)
    assert (kernel.shared_bytes, kernel.argument_bytes) == (4 * GROUP, 16)
    assert kernel.registers is kernel.spills is kernel.stack_bytes is None
