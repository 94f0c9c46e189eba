"""What can't be compiled for a GPU is an error that says why, and the process lives on."""

import pytest
from gpu_kernels import start
from gpu_tools import GFX1100, SM_90, each

from tensorkiln import UnsupportedError, codegen, dtypes
from tensorkiln.codegen.gpu import device_binary, device_module, tools
from tensorkiln.loops import Builder

FAULTS = {
    "49168 bytes of shared memory": lambda b, x: [b.shared(dtypes.int8, n) for n in (49152, 1)],
    "4000000 bytes of local arrays": lambda b, x: b.local(dtypes.float32, 10**6),
    "4112 bytes of arguments": lambda b, x: [b.parameter("n") for _ in range(512)],
    "only a CPU has the instruction 'call'": lambda b, x: b.call(Builder("other").function),
    "a float's remainder": lambda b, x: b.apply("rem", b.load(x), 2),
    "an atomic xor needs integers": lambda b, x: b.atomic_update("xor", x, 0, 1),
    "an atomic replace needs integers": lambda b, x: b.atomic_replace(x, 0, 1, 2),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_what_a_gpu_lacks_is_named(fault):
    b, x, _, _ = start("greedy")
    FAULTS[fault](b, x)
    with pytest.raises(UnsupportedError, match=f"gfx1100 can't run the kernel 'greedy': .*{fault}"):
        device_module([b.function], GFX1100)


@pytest.mark.parametrize(
    ("name", "group", "fault"),
    [
        ("k", (32, 33, 1), "1056 threads in a group"),
        ("k", (1, 1, 65), "65 threads along"),
        ("k", (4, 0, 1), "no threads"),
        *((name, (1, 1, 1), "ASCII letters") for name in ("größe", "_", "a.b")),
        ("WARP_SZ", (1, 1, 1), "PTX reserves"),
    ],
)
def test_a_bad_heading_is_refused(name, group, fault):
    with pytest.raises(UnsupportedError, match=fault):
        device_module([Builder(name, group).function], SM_90)


@each(GFX1100, SM_90)
def test_a_fatal_error_in_llvm_is_only_an_exception(target):
    """Each back end aborts at the other's instructions."""
    foreign = "amdgcn.s.barrier" if target.kind == "cuda" else "nvvm.membar.gl"
    module = device_module([Builder("k", (1, 1, 1)).function], target)
    module = module.replace("  ret void", f"  call void @llvm.{foreign}()\n  ret void")
    with pytest.raises(UnsupportedError, match=f"for {target.name}:\nLLVM ERROR: Cannot select"):
        codegen.assembly(module, target)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Leaves the machine with only the programs that a test writes."""
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "rocm"))

    def write(name, script=""):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        return path

    return write


def link_something():
    return device_binary(device_module([Builder("k", (1, 1, 1)).function], GFX1100), GFX1100)


def test_a_missing_linker_is_explained(install):
    with pytest.raises(UnsupportedError, match=r"needs the linker ld\.lld.*apt install lld-19"):
        link_something()


def test_a_failing_linker_is_quoted(install):
    install("bin/ld.lld", "echo unknown ABI version >&2; exit 1")
    with pytest.raises(UnsupportedError, match=r"ld\.lld failed:\nunknown ABI version"):
        link_something()


def test_rocms_linker_comes_first_and_then_the_newest(install):
    for name in ("bin/ld.lld", "bin/ld.lld-9", "bin/ld.lld-19", "rocm/llvm/bin/ld.lld"):
        assert install(name) == tools.llvm_tool("ld.lld")
