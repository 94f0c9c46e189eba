import inspect

import numpy as np
import pytest
from fake_gpus import ARGUMENT_COUNTS, MARK, faking
from gpu_tools import GFX942, GFX1100, SM_90, each, need, need_compiler
from lang.test_kernels import atomics, axpy, reverse

import tensorkiln as kiln
from tensorkiln import lang
from tensorkiln.codegen.gpu import kernel_resources, tools
from tensorkiln.runtime.gpu.arrays import DeviceArray
from tensorkiln.targets import GPU_TARGETS

EXPORTS = {
    **dict.fromkeys(["kernel", "device", "vectorize"], "function"),
    **dict.fromkeys(["Kernel", "Vectorized"], "function"),
    **dict.fromkeys(["local_id", "group_id", "global_id"], "axis"),
    **dict.fromkeys(["group_size", "group_count", "global_size"], "axis"),
    **dict.fromkeys(["lane_id", "wave_size", "barrier"], ""),
    **dict.fromkeys(["shared", "local", "zeros"], "shape dtype"),
    **dict.fromkeys(["shuffle_up", "shuffle_down"], "value distance"),
    **{
        f"atomic_{x}": "array index value"
        for x in ("add", "min", "max", "and", "or", "xor", "swap")
    },
    "atomic_compare_swap": "array index old new",
    "shuffle": "value lane",
    "shuffle_xor": "value mask",
    "operator": "name",
    "bitcast": "value dtype source",
}


def test_what_is_exported():
    assert sorted(lang.__all__) == sorted([*EXPORTS, "CompiledKernel"])
    for name, parameters in EXPORTS.items():
        assert list(inspect.signature(getattr(lang, name)).parameters) == parameters.split()
    members = [name for name in dir(lang.CompiledKernel) if not name.startswith("_")]
    assert members == ["arguments", "assembly", "binary", "group", "llvm_ir", "name", "target"]


@lang.kernel
def scale(x, flag, factor, count, mode=None):
    if flag and lang.global_id(0) < count:
        x[lang.global_id(0), -1] *= factor * lang.group_count(1)


@each(GFX942, GFX1100, SM_90)
def test_the_layout_is_the_binarys_own(target):
    need_compiler(target)
    arguments = np.zeros((2, 2), "f"), True, np.float32(2), 7
    compiled = scale.compile(*arguments, group=64, target=target.name)
    assert [(x.name, str(x.dtype), x.is_pointer, x.offset, x.size) for x in compiled.arguments] == [
        ("x", "float32", True, 0, 8),
        ("flag", "bool", False, 8, 1),
        ("factor", "float32", False, 12, 4),
        ("count", "int64", False, 16, 8),
        *((f"x.shape[{n}]", "int64", False, 24 + 8 * n, 8) for n in range(2)),
        *((f"group_count({n})", "int64", False, 40 + 8 * n, 8) for n in range(3)),
    ]
    (found,) = kernel_resources(compiled.binary(), target)
    assert (found.kernel, found.group) == (compiled.name, compiled.group) == ("scale", (64, 1, 1))
    assert [(x.offset, x.size) for x in found.arguments] == [x[3:] for x in compiled.arguments]


@pytest.mark.parametrize(
    ("target", "start", "barrier"),
    [("amdgpu:gfx1100", b"\x7fELF", "s_barrier"), ("cuda:sm_90", b"//", "bar")],
)
def test_code_for_a_gpu_that_is_not_here(target, start, barrier):
    need_compiler(GFX1100 if "amd" in target else SM_90)
    compiled = reverse.compile(*[np.zeros(1, "f")] * 2, group=64, target=target)
    assert compiled.binary().startswith(start) and compiled.target == target
    assert barrier in compiled.assembly() and "@reverse(" in compiled.llvm_ir()
    binary = atomics.compile(*[np.zeros(1, "i")] * 3, group=32, target=target).binary()
    assert not kernel_resources(binary, GPU_TARGETS[target])[0].spills


@pytest.mark.parametrize("target", ["cpu", "cpu:aarch64", "sim"])
def test_code_for_a_processor(target):
    compiled = reverse.compile(*[np.zeros(1, "f")] * 2, group=64, target=target)
    assert compiled.binary().startswith(b"\x7fELF") and "reverse:" in compiled.assembly()


@pytest.mark.parametrize(
    "name", ["function_name", "inlined_at", "WARP_SZ", "A7", "__cuda_sm20_div_s64", "add", "entry"]
)
def test_any_name_gives_valid_ptx(name):
    def function(x):
        x[0] = x[1] // x[2]

    function.__name__ = name
    compiled = lang.kernel(function).compile(np.ones(3, np.int64), group=1, target=SM_90.name)
    assert compiled.name in (name, f"kernel_{name}")
    assert f"'{compiled.name}'" in tools.assemble(need("ptxas"), compiled.binary(), SM_90.cpu)


@pytest.mark.parametrize(
    ("kind", "generation"), [("cuda", (9, 0)), ("cuda", (10, 1)), ("amdgpu", None)]
)
def test_launches_through_a_vendors_driver(kind, generation, tmp_path_factory, monkeypatch):
    """The stand-in driver runs a processor's code, which takes the same arguments."""
    x, y = np.arange(10.0), np.ones(20)
    on_host = axpy.compile(2, x, y, group=4)
    binary = on_host.binary()
    monkeypatch.setitem(ARGUMENT_COUNTS, (binary, "axpy"), len(on_host.arguments))
    monkeypatch.setattr(lang.CompiledKernel, "binary", lambda _: MARK + binary.hex().encode())
    with faking(kind, tmp_path_factory) as gpus:
        gpus.generation = generation
        kernel = lang.kernel(axpy.__wrapped__)
        kernel[2, 4](2, x, y[::2], target=kind)
        np.testing.assert_array_equal([y[::2], y[1::2]], [1 + 2 * x, [1] * 10])
        kernel[2, 4](1, x, x, target=kind)
        kernel[2, 4](3, x, resident := DeviceArray(np.zeros(10), f"{kind}:1"))
        np.testing.assert_array_equal(resident.numpy(), 6 * np.arange(10))
        with pytest.raises(kiln.InputError, match=f"on {kind}:1"):
            kernel[2, 4](3, x, resident, target=f"{kind}:0")
        del kernel, resident
