"""Has the vendors' and LLVM's own tools judge a GPU binary. A test skips if its tool is missing."""

import re

import pytest

from tensorkiln.codegen.gpu import tools
from tensorkiln.targets import GPU_TARGETS

AMD = [target for target in GPU_TARGETS.values() if target.kind == "amdgpu"]
NVIDIA = [target for target in GPU_TARGETS.values() if target.kind == "cuda"]
GFX942, GFX1100, SM_90 = (GPU_TARGETS[x] for x in ("amdgpu:gfx942", "amdgpu:gfx1100", "cuda:sm_90"))

NEEDED_LLVM = 19  # the first that knows gfx1201


def each(*targets):
    return pytest.mark.parametrize("target", targets, ids=lambda target: target.cpu)


def need(name):
    """The path of a program."""
    path = tools.find_ptxas() if name == "ptxas" else tools.llvm_tool(name)
    if path is None:
        pytest.skip(f"{name} isn't installed: run `make gpu-tools`")
    if name.startswith("llvm-"):
        version = int(re.search(r"version (\d+)", tools.run(path, "--version"))[1])
        if version < NEEDED_LLVM:
            pytest.skip(f"{path} is older than LLVM {NEEDED_LLVM}: run `make gpu-tools`")
    return path


def need_compiler(target):
    if target.kind == "amdgpu":
        need("ld.lld")
