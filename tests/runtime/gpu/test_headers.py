"""Has a C++ compiler read the vendors' headers, and compares them with what we call."""

import ctypes
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tensorkiln.runtime.gpu import hip
from tensorkiln.runtime.gpu.device import LaunchFunction

# Prints each type as `code_of` spells it.
PRELUDE = r"""
#include <cstdio>
#include <cstddef>
#include <type_traits>
template <class T> void show() {
    if constexpr (std::is_pointer_v<T>) {
        printf("*");
        show<std::remove_cv_t<std::remove_pointer_t<T>>>();
    } else if constexpr (std::is_same_v<T, char>) printf("char");
    else if constexpr (std::is_enum_v<T>) printf("i%zu", sizeof(T));
    else if constexpr (std::is_integral_v<T>) printf("%c%zu", "ui"[std::is_signed_v<T>], sizeof(T));
    else printf("other");
}
template <class R, class... P> void describe(R (*)(P...)) {
    show<R>();
    ((printf(" "), show<P>()), ...);
    puts("");
}
"""


def code_of(kind):
    if kind in (ctypes.c_void_p, ctypes.c_char_p):
        return "*" if kind is ctypes.c_void_p else "*char"
    if issubclass(kind, ctypes._Pointer):
        return "*" + code_of(kind._type_)
    return f"{'i' if kind(-1).value < 0 else 'u'}{ctypes.sizeof(kind)}"


def read_header(header, folders, tmp_path, functions, expressions=()):
    """The types of each function, and the value of each expression."""
    folder = next((x for x in map(Path, folders) if (x / header).exists()), None)
    if folder is None or not shutil.which("c++"):
        pytest.skip(f"it needs {header} and a C++ compiler: run `make gpu-tools`")
    lines = [f"describe(decltype(&{name})());" for name in functions]
    lines += [f'printf("%ld\\n", long({expression}));' for expression in expressions]
    source = f"#include <{header}>\n{PRELUDE}\nint main() {{ {' '.join(lines)} }}"
    flags = ["-std=c++17", "-w", "-D__HIP_PLATFORM_AMD__", "-D__HIP_DISABLE_CPP_FUNCTIONS__"]
    command = ["c++", *flags, f"-I{folder}", "-xc++", "-", "-o", tmp_path / "describe"]
    subprocess.run(command, input=source, text=True, check=True)
    printed = subprocess.check_output([tmp_path / "describe"], text=True).splitlines()
    signatures = dict(zip(functions, map(str.split, printed), strict=False))
    return signatures, dict(zip(expressions, map(int, printed[len(functions) :]), strict=True))


def assert_same_types(name, ours, theirs):
    """A `void *` of ours stands for any pointer."""
    ours = list(map(code_of, ours))
    assert len(ours) == len(theirs), name
    for mine, real in zip(ours, theirs, strict=True):
        assert real.startswith(mine) if mine.endswith("*") else real == mine, (name, ours, theirs)


LAUNCH = (LaunchFunction._restype_, *LaunchFunction._argtypes_)


def test_hips_signatures_and_constants(tmp_path):
    roots = [os.environ.get("ROCM_PATH", "/opt/rocm"), Path(sys.prefix, "hip/usr"), "/usr"]
    folders = [Path(root, "include") for root in roots]
    layout = [
        "sizeof(hipDeviceProp_t)",
        "offsetof(hipDeviceProp_t, name) + sizeof(hipDeviceProp_t::name)",
        "offsetof(hipDeviceProp_t, gcnArchName)",
    ]
    expressions = [*hip.CONSTANTS, *layout]
    signatures, values = read_header(
        "hip/hip_runtime_api.h", folders, tmp_path, list(hip.SIGNATURES), expressions
    )
    for name, signature in hip.SIGNATURES.items():
        assert_same_types(name, signature, signatures[name])
    assert_same_types("the launcher", LAUNCH, signatures["hipModuleLaunchKernel"])
    size, end_of_name, architecture = map(values.pop, layout)
    assert values == hip.CONSTANTS
    assert end_of_name == hip.NAME_BYTES <= architecture
    assert size <= hip.MAX_PROPERTY_BYTES


def test_cudas_launch_function(tmp_path):
    """It is the only one that isn't called through NVIDIA's own bindings."""
    wheels = Path(sysconfig.get_path("purelib"), "nvidia").glob("*/include")
    folders = [Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include"), *wheels]
    signatures, _ = read_header("cuda.h", [*folders, "/usr/include"], tmp_path, ["cuLaunchKernel"])
    assert_same_types("the launcher", LAUNCH, signatures["cuLaunchKernel"])
